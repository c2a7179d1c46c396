"""Cuts a nest into tiles that fit a vector core's buffer with double buffering on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ...ir import Accumulate, Axis, Nest
from ..chips import Chip
from .footprint import Footprint
from .integers import Sizes, number
from .tile import Tiling

_MOST_DIMS = 3
_BURST = 64  # Elements along a dense axis that make a transfer worth starting.
_WORTHWHILE_CELLS = 2048  # Below this, a larger tile is worth more than another busy core.
_UNBOUNDED = 1 << 30


def lane_of(nest: Nest) -> Axis | None:
    last = [axes[-1] for axes in (*(sweep.axes for sweep in nest.sweeps), nest.axes) if axes]
    return nest.lane or next(iter(last), None)


def choose_tiling(nest: Nest, sizes: Sizes, chip: Chip) -> Tiling:
    """Grow the blocks in order of their worth, for as long as the tile fits."""
    lane = lane_of(nest)
    if lane is None:
        return Tiling({}, {})
    grower = _Grower(nest, lane, sizes, chip)
    outer = [axis for axis in reversed(nest.axes) if axis is not lane]
    # Innermost first. Axes at one depth of different sweeps grow together.
    depths = itertools.zip_longest(*(reversed(sweep.axes) for sweep in nest.sweeps))
    swept = [[axis for axis in depth if axis] for depth in depths]
    lanes = [lane] if lane in nest.axes else swept[0]

    grower.grow([*lanes, *grower.crossing], _BURST)
    for axes in swept:
        grower.grow(axes)
    if grower.accumulates_in_memory():
        # Partial results then travel once per tile, so a tile must take several rows.
        grower = _Grower(nest, lane, sizes, chip)
        grower.grow([*lanes, *grower.crossing], _BURST)
        grower.grow(outer[:1], 8)
        for axes in swept:
            grower.grow(axes)
    grower.grow([*lanes, *grower.crossing])
    for axis in grower.largest(outer):
        grower.grow([axis])
    return grower.tiling


class _Grower:
    def __init__(self, nest: Nest, lane: Axis, sizes: Sizes, chip: Chip) -> None:
        self._nest, self._chip = nest, chip
        sweeps = sorted(nest.sweeps, key=lambda sweep: -len(sweep.axes))
        swept = [axis for sweep in sweeps for axis in sweep.axes]
        order = [*dict.fromkeys(axis for axis in (*nest.axes, *swept) if axis is not lane), lane]
        # A row is rounded finely, since its padding is computed again for every row.
        row = (_BURST, 2) if len(order) > 1 else (_WORTHWHILE_CELLS, 4)
        extents = {i: _extent(i, sizes, *(row if i in (lane, *swept) else (4, 4))) for i in order}
        self.tiling = Tiling(dict.fromkeys(order, 1), extents)
        self._scopes = [nest.axes, *(nest.axes + sweep.axes for sweep in sweeps)]
        self._footprint = Footprint(nest)
        places = [access.at for access in nest.accesses()]
        # A block cannot be transferred backwards.
        self._reversed = {i for at in places for i, step in at.terms if number(step, sizes) < 0}
        # The dense axis of a transposed operand. Only the tiles of two dimensions can be turned.
        across = (at for at in places if lane in at.axes and at.stride(lane) != 1)
        self.crossing = [axis for at in across for axis, step in at.terms if step == 1][:1]
        self._most_dims = 2 if self.crossing else _MOST_DIMS

    def grow(self, axes: Sequence[Axis], limit: int = _UNBOUNDED) -> None:
        """Double the blocks in turn, until none can be."""
        growing = list(dict.fromkeys(axes))
        while growing:
            growing = [axis for axis in growing if self._double(axis, limit)]

    def largest(self, axes: Sequence[Axis]) -> list[Axis]:
        """Those of `axes` that best use the dimensions still free, in their order."""
        free = self._most_dims - self._rank()
        scalars = [i for i in axes if self.tiling.blocks[i] == 1 and i not in self._reversed]
        # Any axis of some length will do, and the inner ones make the longer transfers.
        scalars.sort(key=lambda axis: -min(self.tiling.extents[axis], _BURST))
        return [axis for axis in axes if self.tiling.blocks[axis] > 1 or axis in scalars[:free]]

    def accumulates_in_memory(self) -> bool:
        looped = [sweep for sweep in self._nest.sweeps if not self.tiling.holds(sweep)]
        return any(isinstance(write, Accumulate) for sweep in looped for write in sweep.writes)

    def _rank(self) -> int:
        return max(len(self.tiling.dims(scope)) for scope in self._scopes)

    def _double(self, axis: Axis, limit: int) -> bool:
        tiling, own = self.tiling, self._nest.axes
        if tiling.blocks[axis] >= min(limit, tiling.extents[axis]) or axis in self._reversed:
            return False
        is_worthwhile = max(map(tiling.cells, self._scopes)) >= _WORTHWHILE_CELLS
        tiling.blocks[axis] *= 2
        idles_cores = axis in own and tiling.count(own) < self._chip.cores
        if (
            (idles_cores and is_worthwhile and limit == _UNBOUNDED)
            or self._rank() > self._most_dims
            or self._footprint.bytes(tiling) > self._chip.buffer_bytes
        ):
            tiling.blocks[axis] //= 2
            return False
        return True


def _extent(axis: Axis, sizes: Sizes, smallest: int, factor: int) -> int:
    if isinstance(axis.size, int):
        return axis.size
    extent = smallest
    while extent < number(axis.size, sizes):
        extent *= factor
    return extent
