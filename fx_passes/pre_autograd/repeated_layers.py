"""Finds identical layers, so that one is compiled and called for each of them.

Layers are found by what they compute, not by their modules. The graph is divided into *segments*,
before each matmul and around each checkpoint; at such a place a kernel ends anyway, in the forward
and in the backward. Segments of one form get one letter, and a layer is a run that repeats:

    e q k v o u d q k v o u d q k v o u d h      period 6, three times

It may start at any of its letters if the run is long enough, and starts where least is handed on.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from ..._torch_private import layers as marks
from ...kernels.ir.sizes import product
from ..graph import Context, kind, nodes
from .layers import cutting, turns
from .layers.forms import compiled_form, form_of

Segment = list[Node]

_MATMULS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "conv1d", "conv2d", "conv3d")
_SMALLEST_LAYER = 16  # Nodes. Each call of a piece costs the host about as much as a few launches.
_SMALLEST_SAVING = 64  # Nodes.
_LONGEST_PERIOD = 400  # Segments.


class _Repeat(NamedTuple):
    """Segments from `start` to `end`, each of which has the form of the one a `period` later."""

    start: int
    end: int
    period: int


def run(graph: Graph, context: Context) -> Graph:
    stays_whole = context.options.replay  # A replay serves one set of addresses.
    if stays_whole or len(graph.nodes) < 4 or not cutting.can_cut(graph):
        return graph
    _merge_equal_sizes(graph)
    for checkpoint in graph.find_nodes(op="call_function", target=marks.CHECKPOINT):
        _order_sizes(checkpoint, context)
    segments = _segments(graph, context)
    seams = _seams(segments, context)
    if not seams:
        return graph
    edges = sorted({0, *seams, len(segments)})
    parts = [_joined(segments[start:end]) for start, end in itertools.pairwise(edges)]
    caller = cutting.cut(graph, parts, context)
    if caller is None:
        return graph
    calls = Counter(str(node.target) for node in caller.nodes if node.op == "call_module")
    shared = [count for count in calls.values() if count > 1]
    if not shared:
        return graph
    for count in shared:
        context.record(f"one compiled graph serves {count} identical layers")
    context.pieces = list(calls)
    return caller


def _merge_equal_sizes(graph: Graph) -> None:
    """Dynamo may learn only in the first layer that two sizes are one, and uses both until then."""
    firsts: dict[Hashable, Node] = {}
    for node in graph.find_nodes(op="placeholder"):
        if _is_size(node):
            first = firsts.setdefault(compiled_form(node), node)
            if first is not node:
                node.replace_all_uses_with(first)


def _order_sizes(checkpoint: Node, context: Context) -> None:
    """Give a checkpoint's body only the sizes that it uses, before its tensors."""
    name = checkpoint.all_input_nodes[0]
    body = context.attributes[str(name.target)]
    if not isinstance(body, GraphModule) or len(name.users) > 1:
        return
    _merge_equal_sizes(body.graph)
    given = dict(zip(body.graph.find_nodes(op="placeholder"), checkpoint.args[1:], strict=True))
    sizes = sorted(filter(_is_size, given), key=lambda size: str(compiled_form(size)), reverse=True)
    for size in sizes:
        first = next(iter(body.graph.nodes))
        if not size.users:
            body.graph.erase_node(size)
        elif first is not size:
            first.prepend(size)
    inputs = [node for node in body.graph.nodes if node.op == "placeholder"]
    checkpoint.args = (name, *(given[node] for node in inputs))


def _is_size(node: Node) -> bool:
    return isinstance(nodes.fake_value(node), torch.SymInt)


def _node_count(node: Node, context: Context) -> int:
    """With those of the graphs that it calls."""
    named = (context.attributes[str(x.target)] for x in node.all_input_nodes if x.op == "get_attr")
    return 1 + sum(len(body.graph.nodes) for body in named if isinstance(body, GraphModule))


def _segments(graph: Graph, context: Context) -> list[Segment]:
    segments: list[Segment] = []
    checkpoint: Node | None = None  # The last node, but for its results, if it is a whole layer.
    weights_read = turns.WeightsRead(graph)
    for node in filter(cutting.is_work, graph.nodes):
        is_its_result = node.target is operator.getitem and node.args[0] is checkpoint
        if not is_its_result:
            is_layer = _node_count(node, context) >= _SMALLEST_LAYER
            ends_a_kernel = checkpoint or is_layer or kind(node) in _MATMULS
            if not segments or (ends_a_kernel and weights_read.allow_a_seam):
                segments.append([])
            checkpoint = node if is_layer else None
        segments[-1].append(node)
        weights_read.follow(node)
    return segments


def _joined(segments: Sequence[Segment]) -> list[Node]:
    return [node for segment in segments for node in segment]


def _seams(segments: list[Segment], context: Context) -> set[int]:
    """Where layers begin and end: those of the run that saves most, and then those beside it."""
    known: dict[Hashable, int] = {}
    forms = [form_of(segment, context.attributes) for segment in segments]
    letters = [known.setdefault(form, len(known)) for form in forms]
    counts = [sum(_node_count(node, context) for node in segment) for segment in segments]
    seams: set[int] = set()
    pending = [(0, len(segments))]
    while pending:
        low, high = pending.pop()
        repeat = _best_repeat(letters[low:high], counts[low:high])
        if repeat is None:
            continue
        first = low + repeat.start
        end = low + repeat.end
        period = repeat.period
        starts = range(first, min(first + period, end - 2 * period + 1))  # Two layers must fit.
        costs = {start: _seam_cost(segments[start : start + period], context) for start in starts}
        found = range(min(starts, key=costs.__getitem__), end + 1, period)
        seams.update(found)
        pending += [(low, found[0]), (found[-1], high)]
    return seams


def _best_repeat(letters: list[int], counts: list[int]) -> _Repeat | None:
    """The one that spares the most nodes from being compiled."""
    best = None
    best_saving = _SMALLEST_SAVING - 1
    for period in range(1, min(len(letters) // 2, _LONGEST_PERIOD) + 1):
        start = 0
        recurs = map(operator.eq, letters, letters[period:])  # For each letter, a period later.
        for repeats, run in itertools.groupby(recurs):
            length = len(list(run))
            if repeats and length >= period:
                layer = sum(counts[start : start + period])
                saving = layer * (length // period)
                if layer >= _SMALLEST_LAYER and saving > best_saving:
                    best = _Repeat(start, start + length + period, period)
                    best_saving = saving
            start += length
    return best


def _seam_cost(layer: Sequence[Segment], context: Context) -> tuple[int, int]:
    """Of what a layer hands on: the gradients that a launch must add up, then the elements."""
    inside = set(_joined(layer))
    readers = {node: len(node.users.keys() - inside) for node in inside if nodes.is_tensor(node)}
    crossing = [node for node, count in readers.items() if count]
    additions = sum(readers[node] - 1 for node in crossing)
    elements = sum(context.shapes.hint(product(nodes.shape_of(node))) for node in crossing)
    return additions, elements
