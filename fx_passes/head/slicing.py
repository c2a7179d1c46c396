"""Computes a head's scores, or their gradient, a slice of the classes at a time.

    for start in range(0, classes, width):                  # Unrolled.
        scores = hidden @ weight[start : start + width].T
        parts.append(softmax_moments(scores))
    peak, total, moment = joined(parts)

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
from .algebra import FLOAT, combined_by
from .region import (
    PRODUCTS,
    SUMS,
    Region,
    are_narrow_on_one_device,
    likely_bytes,
    operand_axes,
    reduced_dims,
    resized,
    shape,
)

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


def slice_region(graph: Graph, region: Region, shapes: Shapes) -> list[Classes]:
    """Unroll the region. Gives its slices, or none if it is small or must be in memory anyway."""
    readers = list(region.readers())
    needed_whole = (x for user, x in readers if not _is_sink(user, x, region))
    whole = nodes.ancestors_within(needed_whole, region.members)
    sinks = {user: x for user, x in readers if x not in whole}
    heads = [x for x in region.members if x.target in PRODUCTS and x not in whole]
    gradients = [x for user, x in sinks.items() if user.target is aten.mm.default]
    large = next((x for x in (*heads, *gradients) if region.is_large(x, shapes)), None)
    if large is None or not nodes.descendants(sinks).isdisjoint(heads):
        return []
    axis = region.axes[large]
    slices = slices_of(int(shape(large)[axis]), likely_bytes(large, axis, shapes))
    waiting = set(sinks)
    while waiting:  # A sum that needs an earlier one takes another walk.
        later = nodes.descendants(user for sink in waiting for user in sink.users)
        ready = [node for node in graph.nodes if node in waiting and node not in later]
        if not _bring_operands_forward(ready):
            return []
        _walk(region, whole, ready, slices)
        waiting &= later
    return slices


def _is_sink(user: Node, x: Node, region: Region) -> bool:
    if user.target is aten.mm.default:
        members_read = [operand for operand in user.all_input_nodes if operand in region.members]
        return len(members_read) == 1 and region.is_gradient_product(user, x)
    if user.target in SUMS:
        return bool(fake_value(user).is_floating_point()) and are_narrow_on_one_device(user, x)
    return user.target in (MOMENTS, PICK) and reduced_dims(user) == [region.axes[x]]


def _bring_operands_forward(sinks: list[Node]) -> bool:
    """Put all that the sinks need before the first of them, if that changes nothing else."""
    position = nodes.positions_in(sinks[0].graph)
    first = position[sinks[0]]
    last = position[sinks[-1]]
    between = dict.fromkeys(node for node, number in position.items() if first < number <= last)
    needed = nodes.ancestors_within(sinks[1:], between) - set(sinks)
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


def _walk(region: Region, whole: set[Node], sinks: list[Node], slices: list[Classes]) -> None:
    """Compute these sinks slice by slice. The members in `whole` exist anyway, and are only cut."""
    graph = sinks[0].graph
    build = Builder(sinks[0])
    operands = [x for sink in sinks for x in sink.all_input_nodes]
    sliced = nodes.ancestors_within(operands, region.members) - whole
    members = [node for node in graph.nodes if node in sliced]
    parts: dict[Node, list[Node]] = {sink: [] for sink in sinks}
    for classes in slices:
        current = _Slice(build, region, classes)
        for node in members:
            current.compute(node)
        for sink, earlier in parts.items():
            earlier.append(current.part_of(sink, earlier))
    results = {sink: _joined(build, region, sink, parts[sink]) for sink in sinks}
    for sink, joined in results.items():
        if sink.target is MOMENTS:
            for item in list(sink.users):
                Builder(item).replace(item, joined[argument(item, 1, "index")])
        else:
            Builder(sink).replace(sink, joined[0])
    nodes.remove_unused(graph, [node for joined in results.values() for node in joined])


def _wide_operand(region: Region, sink: Node) -> tuple[Node, int]:
    """The sink's operand that has the classes, and where."""
    x = next(x for x in sink.all_input_nodes if x in region.members)
    return x, region.axes[x]


def _sums_over_classes(region: Region, sink: Node) -> bool:
    x, axis = _wide_operand(region, sink)
    if sink.target is aten.mm.default:
        return axis == (1 if sink.args[0] is x else 0)
    return axis in reduced_dims(sink)


class _Slice:
    """The tensors of a region, for some of the classes."""

    def __init__(self, build: Builder, region: Region, classes: Classes) -> None:
        self._build = build
        self._region = region
        self._start, self._width = classes
        self._computed: dict[Node, Node] = {}

    def compute(self, node: Node) -> None:
        axis = self._region.axes[node]
        axes = operand_axes(node, axis)
        if axes is None:  # A head: its weight, and its bias if it has one.
            axes = {argument(node, -1): 1}
            bias = argument(node, 0, "self")
            if node.target is aten.addmm.default and shape(bias)[-1:] == shape(node)[-1:]:
                axes[bias] = len(shape(bias)) - 1
        operands = {x: self._slice_of(x, dim) for x, dim in axes.items()}
        new = resized(self._build, node, axis, operands, self._start, self._width)
        new.meta["stack_trace"] = node.meta.get("stack_trace")
        self._computed[node] = new

    def part_of(self, sink: Node, earlier: list[Node]) -> Node:
        """What `sink` gives for this slice, after `earlier` for those before it."""
        build = self._build
        x, axis = _wide_operand(self._region, sink)
        part = self._slice_of(x, axis)
        if sink.target is MOMENTS:
            return build(MOMENTS, part, axis)
        if sink.target is PICK:
            return build(PICK, part, sink.args[1], axis, self._start)
        if sink.target in SUMS:
            dims = reduced_dims(sink)
            return build(aten.sum.dim_IntList, build.cast(part, FLOAT), dims, True)
        left, right = sink.all_input_nodes
        # Writing in place also keeps the fuser from starting on the next slice.
        if _sums_over_classes(self._region, sink):
            left_part = part if left is x else self._slice_of(left, 1)
            right_part = self._slice_of(right, 0) if left is x else part
            return build(MATMUL_INTO, self._empty_like(sink), left_part, right_part, 0)
        if left is x:  # Some rows of the weight's gradient.
            gradient = earlier[-1] if earlier else self._empty_like(sink)
            return build(MATMUL_INTO, gradient, part, right, self._start)
        return build(aten.mm.default, left, part)

    def _slice_of(self, x: Node, axis: int) -> Node:
        """This slice of `x`."""
        if x in self._computed and self._region.axes[x] == axis:
            return self._computed[x]
        part = self._build(aten.slice.Tensor, x, axis, self._start, self._start + self._width)
        if x.op == "placeholder":  # A kernel is then given, and checked on, only what it reads.
            leave_in_eager(part, "it is a slice of the classes")
        return part

    def _empty_like(self, model: Node) -> Node:
        value = fake_value(model)
        sizes = self._build.sizes(value.shape)
        return self._build(aten.empty.memory_format, sizes, dtype=value.dtype, device=value.device)


def _joined(build: Builder, region: Region, sink: Node, parts: list[Node]) -> list[Node]:
    """The sink's results, from those for each slice."""
    if sink.target is MOMENTS:
        return _joined_moments(build, parts)
    if _sums_over_classes(region, sink):
        return [combined_by(build, aten.add.Tensor, parts)]
    x, axis = _wide_operand(region, sink)
    if sink.target is not aten.mm.default:
        return [build(aten.cat.default, parts, axis)]
    is_written_in_place = sink.args[0] is x
    return [parts[-1] if is_written_in_place else build(aten.cat.default, parts, 1)]


def _joined_moments(build: Builder, parts: list[Node]) -> list[Node]:
    """Each slice's sums are about its own peak, and are moved to the highest."""
    peaks = [build.item(part, 0) for part in parts]
    highest = combined_by(build, aten.maximum.default, peaks)
    totals = []
    moments = []
    for part, peak in zip(parts, peaks):
        gap = build(aten.sub.Tensor, peak, highest)  # Not a number if both are infinite.
        gap = build(aten.masked_fill.Scalar, gap, build(aten.eq.Tensor, peak, highest), 0)
        weight = build(aten.exp.default, gap)
        total = build(aten.mul.Tensor, build.item(part, 1), weight)
        moment = build(aten.mul.Tensor, build.item(part, 2), weight)
        # `total` is weighted first: for a slice that is masked out, `gap` times more overflows.
        moments.append(build(aten.add.Tensor, moment, build(aten.mul.Tensor, gap, total)))
        totals.append(total)
    return [
        highest,
        combined_by(build, aten.add.Tensor, totals),
        combined_by(build, aten.add.Tensor, moments),
    ]
