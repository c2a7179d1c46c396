"""Computes a head's scores, or their gradient, a slice of the classes at a time.

The classes are sliced, and not the rows, because their number is fixed: the loop is unrolled, any
length shares one graph, and each slice of the weight's gradient is written once.
"""

from torch.fx import Graph, Node

from ..graph import Builder, Context, leave_in_eager, nodes
from ..graph.nodes import argument, aten, traced
from ..ops.class_scores import MATMUL_INTO, MOMENTS, PICK
from . import losses, region
from .algebra import FLOAT, folded
from .region import SUMS, Region, shape

_Slices = list[tuple[int, int]]  # The first class of each, and how many it has.

_SLICE_BYTES = 2**30
_FEWEST, _MOST = 4, 16  # A slice costs up to six launches, and has kernels of its own to build.
_ALIGNMENT = 128  # Classes.


def run(graph: Graph, context: Context) -> Graph:
    if context.phase == "forward":  # With no gradient there was no joint graph.
        losses.run(graph, context)
    for around in losses.regions_of(graph):
        _slice(graph, around, context)
    return graph


def _slice(graph: Graph, around: Region, context: Context) -> None:
    read = dict.fromkeys(around.readers())
    needed = (x for user, x in read if not _is_sink(user, x, around))
    whole = region.ancestors(needed, around.members)
    sinks = {user: x for user, x in read if x not in whole}
    heads = [x for x in around.members if x.target in region.PRODUCTS and x not in whole]
    large = [*heads, *(x for user, x in sinks.items() if user.target is aten.mm.default)]
    large = [x for x in large if region.is_large(x, around.axes[x], context.shapes)]
    if not large or not region.descendants(sinks).isdisjoint(heads):
        return
    size = region.bytes_of(large[0], around.axes[large[0]], context.shapes)
    classes, count = int(shape(large[0])[around.axes[large[0]]]), -(-size // _SLICE_BYTES)
    width = -(-classes // (min(max(count, _FEWEST), _MOST) * _ALIGNMENT)) * _ALIGNMENT
    slices = [(start, min(width, classes - start)) for start in range(0, classes, width)]
    while sinks:  # A sum that needs an earlier one takes another walk.
        later = region.descendants(user for sink in sinks for user in sink.users)
        ready = [node for node in graph.nodes if node in sinks and node not in later]
        if not _bring_forward(ready):
            return
        _walk(around, whole, ready, slices)
        sinks = {sink: x for sink, x in sinks.items() if sink in later}
    context.record(f"computed the scores of {classes} classes in {len(slices)} slices")


def _is_sink(user: Node, x: Node, around: Region) -> bool:
    """Whether `user` can be put together from what it gives for each slice of `x`."""
    axis = around.axes[x]
    if user.target is aten.mm.default:
        is_single = sum(operand in around.members for operand in user.all_input_nodes) == 1
        return is_single and region.is_gradient_product(user, x, axis)
    if user.target in SUMS:
        return bool(traced(user).is_floating_point()) and region.is_like(user, x)
    return user.target in (MOMENTS, PICK) and region.reduced_dims(user) == [axis]


def _bring_forward(sinks: list[Node]) -> bool:
    """Put all that the sinks need before the first of them, if that changes nothing else."""
    position = nodes.positions_in(sinks[0].graph)
    first, last = position[sinks[0]], position[sinks[-1]]
    between = {node: None for node, number in position.items() if first < number <= last}
    needed = region.ancestors(sinks[1:], between) - set(sinks)
    is_number = (not nodes.is_tensor(x) and not hasattr(x.target, "_schema") for x in needed)
    if not all(free or nodes.is_pure(x) for free, x in zip(is_number, needed)):
        return False
    if any(written in needed for node in between for written in nodes.written_by(node)):
        return False
    for node in filter(needed.__contains__, between):
        sinks[0].prepend(node)
    return True


def _walk(around: Region, whole: set[Node], sinks: list[Node], slices: _Slices) -> None:
    build = Builder(sinks[0])
    sliced = region.ancestors([x for sink in sinks for x in sink.all_input_nodes], around.members)
    members = [node for node in sinks[0].graph.nodes if node in sliced and node not in whole]
    parts: dict[Node, list[Node]] = {sink: [] for sink in sinks}
    for start, width in slices:
        piece = _Piece(build, around, start, width)
        for node in members:
            piece.compute(node)
        for sink, earlier in parts.items():
            earlier.append(piece.part_of(sink, earlier))
    results = {sink: _joined(build, around, sink, own) for sink, own in parts.items()}
    for sink, joined in results.items():
        for old in list(sink.users) if sink.target is MOMENTS else [sink]:
            Builder(old).replace(old, joined[0 if old is sink else argument(old, 1, "index")])
    nodes.remove_unused(build.model.graph, [node for own in results.values() for node in own])


def _wide_operand(around: Region, sink: Node) -> tuple[Node, int]:
    x = next(x for x in sink.all_input_nodes if x in around.members)
    return x, around.axes[x]


def _contracts(around: Region, product: Node) -> bool:
    x, axis = _wide_operand(around, product)
    return axis == (1 if product.args[0] is x else 0)


class _Piece:
    """The tensors of a region, for some of the classes."""

    def __init__(self, build: Builder, around: Region, start: int, width: int) -> None:
        self.build, self.around, self.start, self.width = build, around, start, width
        self.computed: dict[Node, Node] = {}

    def of(self, x: Node, axis: int) -> Node:
        if x in self.computed and self.around.axes[x] == axis:
            return self.computed[x]
        piece = self.build(aten.slice.Tensor, x, axis, self.start, self.start + self.width)
        if x.op == "placeholder":  # A kernel is then given, and checked on, only what it reads.
            leave_in_eager(piece, "it is a slice of the classes")
        return piece

    def compute(self, node: Node) -> None:
        axis = self.around.axes[node]
        axes = region.operand_axes(node, axis)
        if axes is None:  # A head: its weight, and its bias if it has one.
            axes = {argument(node, -1): 1}
            bias = argument(node, 0, "self")
            if node.target is aten.addmm.default and shape(bias)[-1:] == shape(node)[-1:]:
                axes[bias] = len(shape(bias)) - 1
        operands = {x: self.of(x, own) for x, own in axes.items()}
        new = region.resized(self.build, node, axis, operands, self.start, self.width)
        new.meta["stack_trace"] = node.meta.get("stack_trace")
        self.computed[node] = new

    def part_of(self, sink: Node, earlier: list[Node]) -> Node:
        build, (x, axis) = self.build, _wide_operand(self.around, sink)
        own = self.of(x, axis)
        if sink.target is MOMENTS:
            return build(MOMENTS, own, axis)
        if sink.target is PICK:
            return build(PICK, own, sink.args[1], axis, self.start)
        if sink.target in SUMS:
            dims = region.reduced_dims(sink)
            return build(aten.sum.dim_IntList, build.cast(own, FLOAT), dims, True)
        a, b = sink.all_input_nodes
        # Writing in place also keeps the fuser from starting on the next slice.
        if _contracts(self.around, sink):
            a, b = (own, self.of(b, 0)) if a is x else (self.of(a, 1), own)
            return build(MATMUL_INTO, self._empty(sink), a, b, 0)
        if a is x:
            return build(MATMUL_INTO, (earlier or [self._empty(sink)])[-1], own, b, self.start)
        return build(aten.mm.default, a, own)

    def _empty(self, like: Node) -> Node:
        value, sizes = traced(like), self.build.sizes(traced(like).shape)
        return self.build(aten.empty.memory_format, sizes, dtype=value.dtype, device=value.device)


def _joined(build: Builder, around: Region, sink: Node, parts: list[Node]) -> list[Node]:
    x, axis = _wide_operand(around, sink)
    if sink.target is MOMENTS:
        return _joined_moments(build, parts)
    is_product = sink.target is aten.mm.default
    if _contracts(around, sink) if is_product else axis in region.reduced_dims(sink):
        return [folded(build, aten.add.Tensor, parts)]
    if is_product and sink.args[0] is x:
        return parts[-1:]
    return [build(aten.cat.default, parts, 1 if is_product else axis)]


def _joined_moments(build: Builder, parts: list[Node]) -> list[Node]:
    peaks, totals, tilts = ([build.item(part, n) for part in parts] for n in range(3))
    peak = folded(build, aten.maximum.default, peaks)
    for n, own in enumerate(peaks):
        gap = build(aten.sub.Tensor, own, peak)  # Not a number if both are infinite.
        gap = build(aten.masked_fill.Scalar, gap, build(aten.eq.Tensor, own, peak), 0)
        weight = build(aten.exp.default, gap)
        tilt = build(aten.add.Tensor, tilts[n], build(aten.mul.Tensor, gap, totals[n]))
        totals[n], tilts[n] = (build(aten.mul.Tensor, x, weight) for x in (totals[n], tilt))
    return [peak, folded(build, aten.add.Tensor, totals), folded(build, aten.add.Tensor, tilts)]
