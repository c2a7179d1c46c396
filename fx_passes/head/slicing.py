"""Computes a head's scores, or their gradient, a slice of the classes at a time.

    for start in range(0, classes, width):                  # Unrolled.
        scores = hidden @ weight[start : start + width].T
        parts.append(softmax_moments(scores))
    peak, total, tilt = joined(parts)

A *sink* is a reader of the region whose result can be put together from its results for each slice.
One *walk* over the slices serves all the sinks that do not need each other's results.

The classes are sliced, and not the rows, because their number is fixed: the loop is unrolled, any
length shares one graph, and each slice of the weight's gradient is written once.
"""

import math
from typing import NamedTuple

from torch.fx import Graph, Node

from ...kernels.ir.sizes import Shapes
from ..graph import Builder, leave_in_eager, nodes
from ..graph.nodes import argument, aten, fake_value
from ..ops.class_scores import MATMUL_INTO, MOMENTS, PICK
from . import region
from .algebra import FLOAT, folded
from .region import SUMS, Region, shape

_SLICE_BYTES = 2**30
_FEWEST_SLICES = 4
_MOST_SLICES = 16  # Each costs up to six launches, and has kernels of its own to build.
_ALIGNMENT = 128  # Classes.
_WIDEST = 65_280  # Classes. From 65,536 on, CANN's matmul copies each slice into a workspace.


class Classes(NamedTuple):
    start: int
    width: int


def slices_of(classes: int, size: int) -> list[Classes]:
    """For scores of `size` bytes in all."""
    count = math.ceil(size / _SLICE_BYTES)
    count = min(max(count, _FEWEST_SLICES), _MOST_SLICES)
    count = max(count, math.ceil(classes / _WIDEST))
    width = math.ceil(classes / (count * _ALIGNMENT)) * _ALIGNMENT
    return [Classes(start, min(width, classes - start)) for start in range(0, classes, width)]


def slice_region(graph: Graph, around: Region, shapes: Shapes) -> list[Classes]:
    """Gives the slices, or none if the region is small or must be in memory anyway."""
    readers = list(around.readers())
    needed_whole = (x for user, x in readers if not _is_sink(user, x, around))
    whole = region.ancestors(needed_whole, around.members)
    sinks = {user: x for user, x in readers if x not in whole}
    heads = [x for x in around.members if x.target in region.PRODUCTS and x not in whole]
    gradients = [x for user, x in sinks.items() if user.target is aten.mm.default]
    large = next((x for x in (*heads, *gradients) if around.is_large(x, shapes)), None)
    if large is None or not region.descendants(sinks).isdisjoint(heads):
        return []
    axis = around.axes[large]
    slices = slices_of(int(shape(large)[axis]), region.bytes_of(large, axis, shapes))
    waiting = set(sinks)
    while waiting:  # A sum that needs an earlier one takes another walk.
        later = region.descendants(user for sink in waiting for user in sink.users)
        ready = [node for node in graph.nodes if node in waiting and node not in later]
        if not _bring_operands_forward(ready):
            return []
        _walk(around, whole, ready, slices)
        waiting &= later
    return slices


def _is_sink(user: Node, x: Node, around: Region) -> bool:
    if user.target is aten.mm.default:
        members_read = [operand for operand in user.all_input_nodes if operand in around.members]
        return len(members_read) == 1 and around.is_gradient_product(user, x)
    if user.target in SUMS:
        return bool(fake_value(user).is_floating_point()) and region.is_like(user, x)
    return user.target in (MOMENTS, PICK) and region.reduced_dims(user) == [around.axes[x]]


def _bring_operands_forward(sinks: list[Node]) -> bool:
    """Put all that the sinks need before the first of them, if that changes nothing else."""
    position = nodes.positions_in(sinks[0].graph)
    first = position[sinks[0]]
    last = position[sinks[-1]]
    between = dict.fromkeys(node for node, number in position.items() if first < number <= last)
    needed = region.ancestors(sinks[1:], between) - set(sinks)
    if not all(nodes.is_pure(node) or _is_size_arithmetic(node) for node in needed):
        return False
    if any(written in needed for node in between for written in nodes.written_by(node)):
        return False
    for node in between:
        if node in needed:
            sinks[0].prepend(node)
    return True


def _is_size_arithmetic(node: Node) -> bool:
    return not nodes.is_tensor(node) and not hasattr(node.target, "_schema")


def _walk(around: Region, whole: set[Node], sinks: list[Node], slices: list[Classes]) -> None:
    graph = sinks[0].graph
    build = Builder(sinks[0])
    operands = [x for sink in sinks for x in sink.all_input_nodes]
    sliced = region.ancestors(operands, around.members) - whole
    members = [node for node in graph.nodes if node in sliced]
    parts: dict[Node, list[Node]] = {sink: [] for sink in sinks}
    for classes in slices:
        current = _Slice(build, around, classes)
        for node in members:
            current.compute(node)
        for sink, earlier in parts.items():
            earlier.append(current.part_of(sink, earlier))
    results = {sink: _joined(build, around, sink, parts[sink]) for sink in sinks}
    for sink, joined in results.items():
        if sink.target is MOMENTS:
            for item in list(sink.users):
                Builder(item).replace(item, joined[argument(item, 1, "index")])
        else:
            Builder(sink).replace(sink, joined[0])
    nodes.remove_unused(graph, [node for joined in results.values() for node in joined])


def _wide_operand(around: Region, sink: Node) -> tuple[Node, int]:
    """The sink's operand that has the classes, and where."""
    x = next(x for x in sink.all_input_nodes if x in around.members)
    return x, around.axes[x]


def _sums_over_classes(around: Region, sink: Node) -> bool:
    x, axis = _wide_operand(around, sink)
    if sink.target is aten.mm.default:
        return axis == (1 if sink.args[0] is x else 0)
    return axis in region.reduced_dims(sink)


class _Slice:
    """The tensors of a region, for some of the classes."""

    def __init__(self, build: Builder, around: Region, classes: Classes) -> None:
        self._build = build
        self._around = around
        self._start, self._width = classes
        self._computed: dict[Node, Node] = {}

    def compute(self, node: Node) -> None:
        axis = self._around.axes[node]
        axes = region.operand_axes(node, axis)
        if axes is None:  # A head: its weight, and its bias if it has one.
            axes = {argument(node, -1): 1}
            bias = argument(node, 0, "self")
            if node.target is aten.addmm.default and shape(bias)[-1:] == shape(node)[-1:]:
                axes[bias] = len(shape(bias)) - 1
        operands = {x: self._of(x, dim) for x, dim in axes.items()}
        new = region.resized(self._build, node, axis, operands, self._start, self._width)
        new.meta["stack_trace"] = node.meta.get("stack_trace")
        self._computed[node] = new

    def part_of(self, sink: Node, earlier: list[Node]) -> Node:
        """What `sink` gives for this slice, after `earlier` for those before it."""
        build = self._build
        x, axis = _wide_operand(self._around, sink)
        part = self._of(x, axis)
        if sink.target is MOMENTS:
            return build(MOMENTS, part, axis)
        if sink.target is PICK:
            return build(PICK, part, sink.args[1], axis, self._start)
        if sink.target in SUMS:
            dims = region.reduced_dims(sink)
            return build(aten.sum.dim_IntList, build.cast(part, FLOAT), dims, True)
        left, right = sink.all_input_nodes
        # Writing in place also keeps the fuser from starting on the next slice.
        if _sums_over_classes(self._around, sink):
            operands = (part, self._of(right, 0)) if left is x else (self._of(left, 1), part)
            return build(MATMUL_INTO, self._empty_like(sink), *operands, 0)
        if left is x:  # Some rows of the weight's gradient.
            gradient = earlier[-1] if earlier else self._empty_like(sink)
            return build(MATMUL_INTO, gradient, part, right, self._start)
        return build(aten.mm.default, left, part)

    def _of(self, x: Node, axis: int) -> Node:
        if x in self._computed and self._around.axes[x] == axis:
            return self._computed[x]
        part = self._build(aten.slice.Tensor, x, axis, self._start, self._start + self._width)
        if x.op == "placeholder":  # A kernel is then given, and checked on, only what it reads.
            leave_in_eager(part, "it is a slice of the classes")
        return part

    def _empty_like(self, model: Node) -> Node:
        value = fake_value(model)
        sizes = self._build.sizes(value.shape)
        return self._build(aten.empty.memory_format, sizes, dtype=value.dtype, device=value.device)


def _joined(build: Builder, around: Region, sink: Node, parts: list[Node]) -> list[Node]:
    """The sink's results, from those for each slice."""
    if sink.target is MOMENTS:
        return _joined_moments(build, parts)
    if _sums_over_classes(around, sink):
        return [folded(build, aten.add.Tensor, parts)]
    x, axis = _wide_operand(around, sink)
    if sink.target is not aten.mm.default:
        return [build(aten.cat.default, parts, axis)]
    is_written_in_place = sink.args[0] is x
    return [parts[-1] if is_written_in_place else build(aten.cat.default, parts, 1)]


def _joined_moments(build: Builder, parts: list[Node]) -> list[Node]:
    """Each slice's sums are about its own peak, and are moved to the highest."""
    peaks = [build.item(part, 0) for part in parts]
    highest = folded(build, aten.maximum.default, peaks)
    totals = []
    tilts = []
    for part, peak in zip(parts, peaks):
        gap = build(aten.sub.Tensor, peak, highest)  # Not a number if both are infinite.
        gap = build(aten.masked_fill.Scalar, gap, build(aten.eq.Tensor, peak, highest), 0)
        weight = build(aten.exp.default, gap)
        total = build(aten.mul.Tensor, build.item(part, 1), weight)
        tilt = build(aten.mul.Tensor, build.item(part, 2), weight)
        # `total` is weighted first: for a slice that is masked out, `gap` times more overflows.
        tilts.append(build(aten.add.Tensor, tilt, build(aten.mul.Tensor, gap, total)))
        totals.append(total)
    return [highest, folded(build, aten.add.Tensor, totals), folded(build, aten.add.Tensor, tilts)]
