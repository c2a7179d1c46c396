"""Compiles one of Dynamo's graphs that is given deferred logits.

Dynamo has traced them as a plain input. That input is replaced by the operands of the head:

    def forward(logits, labels):            def forward(hidden, weight, labels):
        ...                                     logits = linear(hidden, weight)
                                                ...

Where that would not be exact, the logits are computed first and the graph is left as it is.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from .._codegen.program import Compiled
from .._torch_private import StorageWeakRef, add_input, layers, subclasses
from ..fx_passes.graph import modules
from ..fx_passes.graph.nodes import fake_value, tensors_of
from . import edits
from .edits import Edit
from .logits import DeferredLogits, defer

Compile = Callable[[GraphModule, Sequence[object]], Compiled]


def compile_with_heads(
    captured: GraphModule, inputs: Sequence[object], compile_graph: Compile
) -> Compiled:
    if not any(isinstance(value, DeferredLogits) for value in inputs):
        return compile_graph(captured, inputs)
    if only_edits := _as_edits(captured, inputs):
        return only_edits

    graph = modules.copy_of(captured.graph)
    examples: list[object] = []
    joined: dict[int, list[Edit]] = {}  # By position, what the graph does to them in place.
    for position, (node, value) in enumerate(zip(graph.find_nodes(op="placeholder"), inputs)):
        if isinstance(value, DeferredLogits) and _can_join(node, value):
            joined[position] = edits.made_in_place(node)
            examples += _put_head_in(graph, node, value)
        else:
            examples.append(value)
    compiled = compile_graph(
        modules.rebuilt(captured, graph, modules.attributes_of(captured)), examples
    )

    def run(*args: Any) -> Any:
        given: list[object] = []
        for position, value in enumerate(args):
            given += value.operands if position in joined else [_plain(value)]
        results = compiled(*given)
        for position, written in joined.items():
            args[position].edits.extend(written)
        return results

    return run


def _plain(value: object) -> object:
    """Kernels read no subclass. A view of one is a plain tensor."""
    if not isinstance(value, DeferredLogits):
        return value
    with torch.enable_grad():
        return value.view_as(value)


def _as_edits(captured: GraphModule, inputs: Sequence[object]) -> Compiled | None:
    """For a graph that does nothing but edit the logits: a function that defers that too."""
    graph = captured.graph
    results = graph.output_node().all_input_nodes
    position = next(at for at, value in enumerate(inputs) if isinstance(value, DeferredLogits))
    node = graph.find_nodes(op="placeholder")[position]
    if len(results) != 1 or not _can_wait(inputs[position]):
        return None
    added = edits.leading_to(results[0], node)
    calls = [x for x in graph.nodes if x.op.startswith("call")]
    if not added or len(added) != len(calls):
        return None
    if results[0] in _aliases_of(node):  # A cast to the type that they have already.
        return lambda *args: (args[position],)
    dtype = fake_value(results[0]).dtype

    def run(*args: Any) -> tuple[Tensor]:
        logits = args[position]
        return (defer(logits.operands, dtype, [*logits.edits, *added]),)

    return run


def _can_wait(logits: Any) -> bool:
    """Whether the head gives the same here as where it was called."""
    if logits.operands is None or subclasses.has_traced_a_hook():
        return False
    is_trained = any(operand.requires_grad for operand in logits.operands)
    return is_trained == logits.requires_grad and (torch.is_grad_enabled() or not is_trained)


def _can_join(node: Node, logits: DeferredLogits) -> bool:
    if not _can_wait(logits) or _would_be_cast(logits):
        return False
    aliases = _aliases_of(node)
    if any(user.op == "output" for alias in aliases for user in alias.users):
        return False  # Whoever writes to that result would write to the logits.
    writes = max(x._version for alias in aliases for x in tensors_of(alias))
    if writes and node.graph.find_nodes(op="call_function", target=layers.SET_GRAD):
        return False  # Autograd may not have seen them.
    return writes == len(edits.made_in_place(node))


def _would_be_cast(logits: Any) -> bool:
    """By an autocast that was off when the model called its head."""
    device = logits.device.type
    is_another_type = torch.get_autocast_dtype(device) != logits.operands[0].dtype
    return torch.is_autocast_enabled(device) and is_another_type


def _aliases_of(node: Node) -> list[Node]:
    """The nodes that share its memory, itself included."""

    def memory_of(x: Node) -> set[StorageWeakRef]:
        strided = (y for y in tensors_of(x) if y.layout == torch.strided)
        return {StorageWeakRef(y.untyped_storage()) for y in strided}

    memory = memory_of(node)
    return [other for other in node.graph.nodes if memory & memory_of(other)]


def _put_head_in(graph: Graph, node: Node, logits: Any) -> list[Tensor]:
    """Gives examples of the inputs that take the place of `node`."""
    fake = fake_value(node)
    hidden, *weights = logits.operands
    shapes = [(*fake.shape[:-1], hidden.size(-1)), *(weight.shape for weight in weights)]
    first_call = next(x for x in graph.nodes if x.op != "placeholder")
    operands = []
    with graph.inserting_before(node):
        for name, shape, like in zip(("hidden", "weight", "bias"), shapes, logits.operands):
            example = fake.detach().new_empty(shape, dtype=like.dtype)
            example.requires_grad_(like.requires_grad)
            operands.append(add_input(graph, f"{node.name}_{name}", example))

    before = set(graph.nodes)
    with graph.inserting_before(first_call):
        head = Proxy(graph.call_function(F.linear, tuple(operands)), GraphAppendingTracer(graph))
        result = edits.apply(logits.edits, head).node
    for added in graph.nodes:
        if added not in before:
            subclasses.work_out_example(added)
    node.replace_all_uses_with(result)
    graph.erase_node(node)
    return [layers.fresh_fake(fake_value(operand)) for operand in operands]
