"""Lets a checkpoint's second run stop before the work that no saved tensor needs.

A checkpoint runs its function again only until the last tensor has been saved. Eager saves an
operator's inputs before it computes, so it never repeats a block's last matmul. A compiled forward
saves everything at its end, and would. So such work is moved behind a pause:

    gated = kernel_0(gate, up)                  # Saved.
    yield [placeholder, gated, ...]             # Autograd saves now, and a second run stops here.
    result = kernel_1(x, mm(gated, down))
    return [result, gated, ...]

`_runtime/early_stop.py` resumes the function, and puts each result in its placeholder.
"""

import operator
from collections import Counter

from torch.fx import Graph, Node

from ..._torch_private import checkpoints, returned_count
from ..graph import Context, kind, nodes
from ..graph.nodes import aten, fake_value, is_tensor, storage_root
from ..graph.symbols import measurable_in, symbols_of
from .groups import FusedCall, written_by

_MATMULS = ("mm", "addmm", "bmm", "baddbmm", "matmul", "linear", "convolution")


def pause(outputs: list[object]) -> None:
    """Marks where the generated function yields."""
    raise NotImplementedError("a pause runs only as part of a generated function")


def run(graph: Graph, context: Context) -> Graph:
    if context.phase != "forward" or context.options.replay or not checkpoints.is_inside_one():
        return graph
    if any(map(written_by, graph.nodes)) or graph.find_nodes(op="call_function", target=pause):
        return graph
    output = graph.output_node()
    outputs: list[Node] = list(nodes.argument(output, 0))
    returned = outputs[: returned_count(len(outputs))]
    if len(returned) == len(outputs):  # Nothing is saved.
        return graph

    late = _late_nodes(graph, _may_come_late(graph, returned, outputs))
    matmuls = [node for node in late if kind(node) in _MATMULS]
    if not matmuls:
        return graph

    early_outputs = [_placeholder_for(x, output) if x in late else x for x in outputs]
    nodes.add_valued(None, output, pause, early_outputs)
    for node in [node for node in graph.nodes if node in late]:
        output.prepend(node)
    context.record(f"a checkpoint's second run leaves out {len(matmuls)} matmul(s)")
    return graph


def _may_come_late(graph: Graph, returned: list[Node], outputs: list[Node]) -> set[Node]:
    """The results that share memory with no input or other output, and whose sizes are known."""
    if any(node.meta.get("unbacked_bindings") for node in graph.nodes):
        return set()
    outputs_by_storage = Counter(storage_root(x) for x in outputs if is_tensor(x))
    known_symbols = measurable_in(graph)
    found = set()
    for result in filter(is_tensor, returned):
        root = storage_root(result)
        has_own_memory = root.op == "call_function" and outputs_by_storage[root] == 1
        if has_own_memory and symbols_of(result) <= known_symbols:
            found.add(result)
    return found


def _late_nodes(graph: Graph, results: set[Node]) -> set[Node]:
    """The nodes that have no side effect, and that only `results` need."""
    needed_early = [node for node in graph.nodes if node.op != "output" and not _is_movable(node)]
    needed_early += [x for x in graph.output_node().all_input_nodes if x not in results]

    def goes_with(node: Node) -> list[Node]:
        items = [user for user in node.users if user.target is operator.getitem]
        return [*node.all_input_nodes, *items]

    early = nodes.reached(needed_early, goes_with)
    return {node for node in graph.nodes if node.op != "output" and node not in early}


def _is_movable(node: Node) -> bool:
    is_kernel = isinstance(node.target, FusedCall)
    return is_kernel or nodes.is_pure(node) or node.target is nodes.symbolic_size


def _placeholder_for(result: Node, before: Node) -> Node:
    """A tensor of the result's shape that takes one element of memory."""
    value = fake_value(result)
    sizes = nodes.add_sizes(before, value.shape)
    strides = [0] * value.dim()
    where = {"dtype": value.dtype, "device": value.device}
    return nodes.add_valued(value, before, aten.empty_strided.default, sizes, strides, **where)
