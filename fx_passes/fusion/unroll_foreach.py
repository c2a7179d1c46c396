"""Splits each `_foreach_*` operator into one operator a tensor, so that an optimizer step fuses."""

import functools
import operator

import torch
from torch.fx import Graph, Node

from ..._torch_private import OpOverload, OpOverloadPacket
from ..graph import Context, nodes
from ..graph.nodes import add_valued, argument, aten, is_tensor, traced
from ..lowering import rules
from ..ops.optimizer_steps import FORMULAS, rows_of
from . import gain

_PREFIX = "aten._foreach_"
_RENAMED = {"norm": "linalg_vector_norm", "maximum": "clamp_min", "minimum": "clamp_max"}
_Plan = dict[Node, tuple[OpOverload, list[object], dict[str, object]]]
_INNER = {aten.addcmul.default: aten.mul.Tensor, aten.addcdiv.default: aten.div.Tensor}
_JOINED = (aten.copy_.default, *FORMULAS)
_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def run(graph: Graph, context: Context) -> Graph:
    plans = {node: calls for node in graph.nodes if (calls := _plan(node))}
    steps = [node for node in graph.nodes if node.target in FORMULAS and node.args[3] != 1]
    chosen = {*steps, *(node for node in plans if _pays(node, plans, context))}
    split = [node for node in graph.nodes if node in chosen]
    singles: dict[Node, Node] = {}
    for node in split:
        context.record(f"{nodes.op_name(node)} is split by tensor")
        if node.target in FORMULAS:
            singles |= _by_parameter(node)
        for item, (target, args, kwargs) in plans.get(node, {}).items():
            if target in _INNER and len({traced(x).device for x in args}) > 1:
                # Dynamo's optimizers pass numbers on the CPU, which torch_npu refuses here.
                inner = add_valued(traced(item), node, _INNER[target], *args[1:])
                target, args = aten.add.Tensor, [args[0], inner]
                kwargs = {"alpha": kwargs.get("value", 1)}
            singles[item] = add_valued(traced(item), node, target, *args, **kwargs)
    for node in split:
        node.args = ()
    nodes.replace_all(singles)
    for node in (*singles, *split):
        graph.erase_node(node)
    return graph


def _by_parameter(node: Node) -> dict[Node, Node]:
    """A step for each row, and from it what stands for each of the node's results."""
    updated, read, settings, rows, flags = (argument(node, n) for n in range(5))
    items = []
    for own, others, values in zip(*(rows_of(x, rows) for x in (updated, read, traced(node)))):
        step = add_valued(values, node, node.target, own, others, settings, 1, flags)
        items += [add_valued(x, node, operator.getitem, step, n) for n, x in enumerate(values)]
    return {item: items[argument(item, 1)] for item in node.users}


def _plan(node: Node) -> _Plan:
    """The call that gives each of the node's results; none, unless all of them can be lowered."""
    name = nodes.op_name(node)
    if not name.startswith(_PREFIX) or not nodes.is_pure(node):
        return {}
    name = name.removeprefix(_PREFIX)
    packet = getattr(aten, _RENAMED.get(name, name), None)
    calls: _Plan = {}
    for item in node.users:
        if item.target is not operator.getitem or not is_tensor(item) or packet is None:
            return {}
        position = argument(item, 1)
        args = [arg[position] if isinstance(arg, list | tuple) else arg for arg in node.args]
        kwargs = dict(node.kwargs)
        if name in ("addcmul", "addcdiv") and len(args) == 4:
            kwargs["value"] = args.pop()
        if name == "norm" and len(args) == 3:
            kwargs["dtype"] = args.pop()
        tensors = [item, *filter(is_tensor, args)]
        # Mixed types are traced with the first operand's type, which need not be eager's.
        if any(traced(x).dim() and traced(x).dtype != traced(item).dtype for x in tensors):
            return {}
        kind = ("Tensor" if is_tensor(x) else "bool" if type(x) is bool else "number" for x in args)
        target = _overload(packet, tuple(kind))
        if not target or traced(item).dtype not in _TYPES or any(map(is_tensor, kwargs.values())):
            return {}
        calls[item] = target, [*args], {**kwargs}
    return calls


@functools.cache
def _overload(packet: OpOverloadPacket, given: tuple[str, ...]) -> OpOverload | None:
    for overload in (getattr(packet, name) for name in packet.overloads()):
        formals = [formal for formal in overload._schema.arguments if not formal.kwarg_only]
        kinds = [str(formal.type) for formal in formals]
        fits = tuple(kinds[: len(given)]) == given
        complete = all(formal.has_default_value() for formal in formals[len(given) :])
        if fits and complete and not overload._schema.is_mutable and rules.rule_for(overload):
            return overload
    return None


def _pays(node: Node, plans: dict[Node, _Plan], context: Context) -> bool:
    if isinstance(target := context.target_for(traced(next(iter(node.users))).device), str):
        return False
    producers = [x.all_input_nodes[0] for x in node.all_input_nodes if x.target is operator.getitem]
    neighbours = [*producers, *(reader for item in node.users for reader in item.users)]
    is_chained = any(other in plans or other.target in _JOINED for other in neighbours)
    norms = len(node.users) * (nodes.packet_of(node) is aten._foreach_norm)
    return gain.split_pays(target, is_chained, norms)
