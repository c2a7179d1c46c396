"""Lists the work that a compiled graph leaves in eager, with the reasons, for `explain`."""

import operator

import torch
from torch.fx import Graph, Node

from .._common.notices import Cause
from ..fx_passes.fusion.groups import FusedCall
from ..fx_passes.graph import EAGER_REASON, Context, nodes
from ..fx_passes.graph.nodes import fake_value, is_tensor
from .program import EagerOp

# A checkpoint wraps each random operator in one of these, as the argument at this position.
_RNG_WRAPPERS = {"run_and_save_rng_state": 0, "run_with_rng_state": 1}


def eager_ops_of(graph: Graph, context: Context) -> list[EagerOp]:
    return [
        _described(node, context)
        for node in graph.nodes
        if _wrapped_random_operator(node) or _does_work_in_eager(node)
    ]


def _does_work_in_eager(node: Node) -> bool:
    """Views, allocations and arithmetic on numbers launch nothing, and so are not listed."""
    if not node.op.startswith("call") or isinstance(node.target, FusedCall):
        return False
    if node.target is operator.getitem:
        return False
    if nodes.is_alias(node) and not nodes.written_by(node):
        return False
    value = fake_value(node)
    is_host_double = is_tensor(node) and value.dtype == torch.float64 and value.is_cpu
    if is_host_double and not value.dim():
        # On single numbers, this is how Dynamo spells arithmetic on Python's floats.
        return any(is_tensor(x) and fake_value(x).dim() for x in node.all_input_nodes)
    name = nodes.op_name(node)
    if name == "aten._local_scalar_dense":  # `item()`, which gives no tensor but reads one.
        return True
    is_allocation = name.startswith(("aten.empty", "aten.new_empty"))
    return bool(nodes.tensors_of(node)) and not is_allocation


def _wrapped_random_operator(node: Node) -> str | None:
    """The name of the operator that a checkpoint's wrapper runs. The wrapper has no fake value."""
    position = _RNG_WRAPPERS.get(nodes.op_name(node))
    if position is None:
        return None
    name, _, _overload = str(node.args[position]).rpartition(".")
    return name


def _described(node: Node, context: Context) -> EagerOp:
    name = _wrapped_random_operator(node)
    if name:
        reason = Cause.RANDOM.because("a checkpoint saves the generator's state to run it again")
    else:
        name = nodes.op_name(node)
        reason = node.meta.get(EAGER_REASON, Cause.DISABLED.because("the fuse pass is disabled"))
    moved = nodes.bytes_of([node, *node.all_input_nodes], context.shapes)
    return EagerOp(name, context.phase, reason, nodes.source_line(node), moved)
