"""Finds identical layers, so that one is compiled and called for each of them.

Layers are found by what they compute, not by their modules: the graph is cut into segments before
each matmul and around each checkpoint, and a layer is a run of segments that repeats. At such a
seam a kernel ends anyway, in the forward and in the backward.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from ..._torch_private import layers as marks
from ...kernels.ir.sizes import product
from ..graph import nodes
from ..graph.context import Context
from ..graph.match import kind
from . import repeated_pieces as pieces

_MATMULS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "conv1d", "conv2d", "conv3d")
_SMALLEST_LAYER = 16  # Nodes. Each call of a piece costs the host about as much as a few launches.
_SMALLEST_SAVING = 64  # Nodes.
_LONGEST_PERIOD = 400  # Segments.


def run(graph: Graph, context: Context) -> Graph:
    if not context.may_split or len(graph.nodes) < 4 or not pieces.can_cut(graph):
        return graph
    _merge_equal_sizes(graph)
    for call in graph.find_nodes(op="call_function", target=marks.CHECKPOINT):
        _order_sizes(call, context)
    work = [node for node in graph.nodes if pieces.is_work(node)]
    segments = _segments(work, context)
    numbers: dict[Hashable, int] = {}
    forms = [numbers.setdefault(pieces.form_of(own, context), len(numbers)) for own in segments]
    sizes = [sum(_size(node, context) for node in own) for own in segments]
    seams: set[int] = set()
    for start, period, count in _repeats(forms, sizes, segments, context, 0, len(forms)):
        seams.update(range(start, start + period * count + 1, period))
    edges = sorted({0, *seams, len(segments)})
    parts = [[*itertools.chain(*segments[a:b])] for a, b in itertools.pairwise(edges)]
    if not seams or (caller := pieces.cut(graph, parts, context)) is None:
        return graph
    calls = [node.target for node in caller.nodes if node.op == "call_module"]
    for piece in dict.fromkeys(calls):
        if (count := calls.count(piece)) > 1:
            context.record(f"one compiled graph serves {count} identical layers")
    return caller if len(set(calls)) < len(calls) else graph


def _merge_equal_sizes(graph: Graph) -> None:
    """Dynamo may learn only in the first layer that two sizes are one, and uses both until then."""
    first: dict[Hashable, Node] = {}
    for node in graph.find_nodes(op="placeholder"):
        if isinstance(nodes.traced(node), torch.SymInt):
            kept = first.setdefault(pieces.layout_of(node), node)
            if kept is not node:
                node.replace_all_uses_with(kept)


def _order_sizes(call: Node, context: Context) -> None:
    """Give a checkpoint's body only the sizes that it uses, before its tensors."""
    name = call.all_input_nodes[0]
    body = context.attributes[str(name.target)]
    if not isinstance(body, GraphModule) or len(name.users) > 1:
        return
    _merge_equal_sizes(body.graph)
    given = dict(zip(body.graph.find_nodes(op="placeholder"), call.args[1:], strict=True))
    sizes = [node for node in given if isinstance(nodes.traced(node), torch.SymInt)]
    for node in sorted(sizes, key=lambda size: str(pieces.layout_of(size)), reverse=True):
        if not node.users:
            body.graph.erase_node(node)
        elif (start := next(iter(body.graph.nodes))) is not node:
            start.prepend(node)
    call.args = (name, *(given[node] for node in body.graph.nodes if node.op == "placeholder"))


def _size(node: Node, context: Context) -> int:
    bodies = (context.attributes[str(n.target)] for n in node.all_input_nodes if n.op == "get_attr")
    return 1 + sum(len(body.graph.nodes) for body in bodies if isinstance(body, GraphModule))


def _segments(work: list[Node], context: Context) -> list[list[Node]]:
    segments: list[list[Node]] = []
    checkpoint: Node | None = None
    for node in work:
        if not (node.target is operator.getitem and node.args[0] is checkpoint):
            is_layer = _size(node, context) >= _SMALLEST_LAYER
            if not segments or checkpoint or is_layer or kind(node) in _MATMULS:
                segments.append([])
            checkpoint = node if is_layer else None
        segments[-1].append(node)
    return segments


def _repeats(
    forms: list[int],
    sizes: list[int],
    segments: list[list[Node]],
    context: Context,
    low: int,
    high: int,
) -> Iterator[tuple[int, int, int]]:
    """The start, period and count of the run that saves the most, and of those beside it."""
    best, most = None, _SMALLEST_SAVING - 1
    for period in range(1, min((high - low) // 2, _LONGEST_PERIOD) + 1):
        start = low
        for agrees, run in itertools.groupby(
            map(operator.eq, forms[low:high], forms[low + period : high])
        ):
            length = len(list(run))
            if agrees and length >= period:
                size = sum(sizes[start : start + period])
                if size >= _SMALLEST_LAYER and size * (length // period) > most:
                    best, most = (start, period, length + period), size * (length // period)
            start += length
    if best:
        first, period, length = best
        last_start = first + min(period - 1, length - 2 * period)
        start = min(
            range(first, last_start + 1),
            key=lambda at: _seam_cost(segments[at : at + period], context),
        )
        count = (first + length - start) // period
        yield start, period, count
        yield from _repeats(forms, sizes, segments, context, low, start)
        yield from _repeats(forms, sizes, segments, context, start + period * count, high)


def _seam_cost(layer: Sequence[list[Node]], context: Context) -> tuple[int, int]:
    """Of what a layer hands on: the gradients that a launch must add up, then the elements."""
    inside = set(itertools.chain(*layer))
    readers = {node: len(node.users.keys() - inside) for node in inside if nodes.is_tensor(node)}
    crossing = [node for node, count in readers.items() if count]
    elements = sum(context.shapes.hint(product(nodes.shape_of(node))) for node in crossing)
    return sum(readers[node] - 1 for node in crossing), elements
