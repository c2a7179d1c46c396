"""The shape of a nest's tile, and what follows from it.

A *block* is the stretch of one axis that a core takes at a time, and a *tile* is one block of every
axis. With rows `i0 < 1000` and columns `i1 < 500`, blocks of 8 and 512 make a tile of [8, 512].
That block of `i1` *spans* its axis, so a reduction along it needs no loop: the tile *holds* the
row. It also has a *tail*, the 12 lanes past the end, which must be masked. A reduction loop that
the tile does not hold is a *real* loop, over the blocks of the row.

*Strands* are strided accesses that fill a dense run between them, as `x[0::2]` and `x[1::2]` do.
They are moved together, and split or interleaved in the buffer.
"""

import functools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TypeVar

from ... import ir
from ...ir import Apply, Axis, Load, LoopNest, Reduce, ReductionLoop, Value
from ...ir.sizes import ceil_div
from .forms import STRAND_COUNTS, RunningMax, Statement, operands_of

Dims = tuple[Axis, ...]
A = TypeVar("A", bound=ir.Access)

# These give 0 when all their operands are 0.
_KEEP_ZERO = ("add", "sub", "mul", "neg", "abs", "cast", "round_float16", "round_bfloat16")
_MOST_DEPTH = 12  # Of the operators that are looked through to prove a value 0.


@dataclass(frozen=True)
class Tiling:
    """An axis with a block above 1 is a dimension of the tile. Along the others it is a scalar."""

    blocks: dict[Axis, int]  # In the order of the tile's dimensions.
    extents: dict[Axis, int]  # Sizes; a symbolic one is rounded up, so that few variants exist.
    # The tiles along these axes get an inner loop. What does not vary along them, as a mask does
    # not along the heads, is loaded outside it.
    inner: frozenset[Axis] = frozenset()

    def dims(self, axes: Collection[Axis]) -> Dims:
        """The dimensions of a value that varies along `axes`."""
        return tuple(axis for axis, block in self.blocks.items() if block > 1 and axis in axes)

    def memory_dims(self, at: ir.Affine) -> Dims:
        """The dimensions of an access, swapped if that makes it run along dense memory."""
        dims = self.dims(at.axes)
        is_transposed = len(dims) == 2 and at.stride(dims[0]) == 1 and at.stride(dims[1]) != 1
        return dims[::-1] if is_transposed else dims

    def elements(self, axes: Iterable[Axis]) -> int:
        """Of one tile along these axes."""
        return math.prod(self.blocks[axis] for axis in axes)

    def points(self, axes: Iterable[Axis]) -> int:
        """Of the whole of these axes."""
        return math.prod(self.extents[axis] for axis in axes)

    def count(self, axes: Iterable[Axis]) -> int:
        """How many tiles cover these axes."""
        return math.prod(ceil_div(self.extents[axis], self.blocks[axis]) for axis in axes)

    def spans(self, axis: Axis) -> bool:
        """Whether one block covers the axis. A scalar position never does."""
        return self.blocks[axis] >= max(2, self.extents[axis])

    def looped_axes(self, axes: Iterable[Axis]) -> list[Axis]:
        """Those of `axes` that take a loop over their blocks."""
        return [axis for axis in axes if not self.spans(axis)]

    def holds(self, loop: ReductionLoop) -> bool:
        """Whether it takes one turn only, so that its values stay in the buffer for later loops."""
        return all(map(self.spans, loop.axes))

    def real_loops(self, nest: LoopNest) -> list[ReductionLoop]:
        """The reduction loops that are not held, and so are loops in the Triton text too."""
        return [loop for loop in nest.reduction_loops if not self.holds(loop)]

    def has_tail(self, axis: Axis) -> bool:
        """Whether the last block may reach past the end of the axis."""
        block = self.blocks[axis]
        is_even = isinstance(axis.size, int) and axis.size != 0 and axis.size % block == 0
        return block > 1 and not is_even

    def is_hoisted(self, value: Value, nest: LoopNest) -> bool:
        """Whether the value is the same in all the tiles of the innermost loop over tiles."""
        looped = set(self.looped_axes(nest.axes))
        if not looped:
            return False
        outer = looped - self.inner if self.inner else set()
        return all(self.spans(axis) or axis in outer for axis in value.axes)

    def strands(self, access: A, others: Iterable[ir.Access]) -> list[A]:
        """The two or four accesses, in order, that fill a dense run between them; or none."""
        dims = self.memory_dims(access.at)
        width = access.at.stride(dims[-1]) if dims else 1
        offset = access.at.offset
        if width not in STRAND_COUNTS or not isinstance(offset, int):
            return []
        if access.buffer.dtype == "int64":
            return []

        by_offset = {}
        for other in others:
            is_alike = isinstance(other, type(access)) and other.buffer is access.buffer
            if is_alike and set(other.at.terms) == set(access.at.terms):
                by_offset[other.at.offset] = other
        lowest = min(start for start in by_offset if isinstance(start, int))
        first = offset - (offset - lowest) % width
        run = range(first, first + width)
        if not all(start in by_offset for start in run):
            return []
        return [by_offset[start] for start in run]  # type: ignore[misc]


def hoistable_values(nest: LoopNest) -> list[Value]:
    """The values that can be computed at any time: they need no reduction, and nothing updated."""
    written = {write.buffer for write in nest.all_writes()}
    hoistable: dict[Value, None] = {}  # An ordered set.
    for value in nest.all_values():
        if isinstance(value, Reduce | RunningMax):
            continue
        if isinstance(value, Load) and value.buffer in written:
            continue
        if all(operand in hoistable for operand in value.operands):
            hoistable[value] = None
    return list(hoistable)


def reads_zeros(total: Statement, axis: Axis) -> bool:
    """Whether this is a sum that needs no mask, since loads give 0 past the end of `axis`."""
    if not isinstance(total, Reduce | ir.Accumulate) or total.op != "sum":
        return False
    return _is_zero_outside(operands_of(total)[0], axis, _MOST_DEPTH)


@functools.lru_cache(maxsize=4096)
def _is_zero_outside(value: Value, axis: Axis, depth: int) -> bool:
    if isinstance(value, Load):
        return axis in value.at.axes
    if not isinstance(value, Apply) or value.op not in _KEEP_ZERO or depth == 0:
        return False
    operands = list(value.operands)
    if value.op == "mul":  # Only a finite factor leaves a 0 as it is.
        operands = [operand for operand in operands if not _is_finite_constant(operand)]
    return bool(operands) and all(_is_zero_outside(x, axis, depth - 1) for x in operands)


def _is_finite_constant(value: Value) -> bool:
    return isinstance(value, ir.Constant) and math.isfinite(value.number)
