"""Cuts a nest into tiles that fit a vector core's buffer with double buffering on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from .chips import Chip
from .ir import ITEM_BYTES, Accumulate, Affine, Apply, Axis, Load, Nest, Store, Sweep, Value
from .triton_integers import Sizes, number

Dims = tuple[Axis, ...]

_ALIGNMENT = 32  # Bytes, to which the last dimension of every block is padded.
_MOST_DIMS = 3
_BURST = 64  # Elements along a dense axis that make a transfer worth starting.
_WORTHWHILE_CELLS = 2048  # Below this, a larger tile is worth more than another busy core.
_UNBOUNDED = 1 << 30
# Float32 blocks that an operator needs while it runs, besides its operands and its result.
_SCRATCH_BLOCKS = {"sin": 11, "cos": 11, "erf": 3, "tanh": 4, "expm1": 3, "log1p": 4, "round": 4}


@dataclass(frozen=True)
class Tiling:
    """An axis with a block above 1 is a dimension of the tile. Along the others it is a scalar."""

    blocks: dict[Axis, int]  # Powers of two, in the order of the tile's dimensions.
    extents: dict[Axis, int]  # Sizes; a symbolic one is rounded up, so that few variants exist.

    def dims(self, axes: Collection[Axis]) -> Dims:
        return tuple(axis for axis, block in self.blocks.items() if block > 1 and axis in axes)

    def memory_dims(self, at: Affine) -> Dims:
        """The dimensions of an access, swapped if that makes it run along dense memory."""
        dims = self.dims(at.axes)
        is_transposed = len(dims) == 2 and at.stride(dims[0]) == 1 and at.stride(dims[1]) != 1
        return dims[::-1] if is_transposed else dims

    def cells(self, axes: Iterable[Axis]) -> int:
        return math.prod(self.blocks[axis] for axis in axes)

    def count(self, axes: Iterable[Axis]) -> int:
        """How many tiles cover these axes."""
        return math.prod(-(-self.extents[axis] // self.blocks[axis]) for axis in axes)

    def spans(self, axis: Axis) -> bool:
        return self.blocks[axis] >= max(2, self.extents[axis])

    def holds(self, sweep: Sweep) -> bool:
        """Whether the sweep needs no loop, so that its values stay in the buffer for later ones."""
        return all(map(self.spans, sweep.axes))

    def has_tail(self, axis: Axis) -> bool:
        block = self.blocks[axis]
        return block > 1 and not (
            isinstance(axis.size, int) and axis.size and axis.size % block == 0
        )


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
        extents = {axis: _extent(axis, sizes, axis is lane or axis in swept) for axis in order}
        self.tiling = Tiling(dict.fromkeys(order, 1), extents)
        self._scopes = [nest.axes, *(nest.axes + sweep.axes for sweep in sweeps)]
        self._footprint = _Footprint(nest, chip)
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


def _extent(axis: Axis, sizes: Sizes, is_inner: bool) -> int:
    if isinstance(axis.size, int):
        return axis.size
    extent, factor = (_BURST, 2) if is_inner else (4, 4)
    while extent < number(axis.size, sizes):
        extent *= factor
    return extent


class _Footprint:
    """An estimate, from above, of the buffer that Huawei's compiler plans for a nest."""

    def __init__(self, nest: Nest, chip: Chip) -> None:
        self._nest, self._chip = nest, chip
        self._accesses = nest.accesses()
        steps: list[Value | Store | Accumulate] = []
        for step in nest.body:
            is_sweep = isinstance(step, Sweep)
            steps += [*step.values, *step.writes, *step.reductions] if is_sweep else [step]
        self._steps = list(dict.fromkeys([*steps, *nest.writes]))
        last_use: dict[Value, int] = {}
        for position, used in enumerate(steps + nest.writes):
            operands = used.operands if isinstance(used, Value) else (used.value,)
            last_use.update(dict.fromkeys(operands, position))
        order = steps + nest.writes
        self._order = order
        self._ends: list[list[Value]] = [[] for _ in order]
        for value, position in last_use.items():
            self._ends[position].append(value)

    def bytes(self, tiling: Tiling) -> int:
        transfers = sum(self._transfer(access, tiling) for access in self._accesses)
        return transfers + self._accumulators(tiling) + self._temporaries(tiling)

    def _transfer(self, access: Load | Store | Accumulate, tiling: Tiling) -> int:
        dims, item = tiling.memory_dims(access.at), ITEM_BYTES[access.buffer.dtype]
        size = _block_bytes(tiling, dims, item)
        if dims and access.at.stride(dims[-1]) != 1:
            size += tiling.cells(dims) * _ALIGNMENT  # Each element is padded on its own.
        if dims != tiling.dims(dims):
            size += _block_bytes(tiling, dims[::-1], max(4, item))
        return size * (4 if isinstance(access, Accumulate) else 2)

    def _accumulators(self, tiling: Tiling) -> int:
        nest = self._nest
        looped = [sweep for sweep in nest.sweeps if not tiling.holds(sweep)]
        shapes = [total.axes | total.over for sweep in looped for total in sweep.reductions]
        shapes += [frozenset(nest.axes) for write in nest.writes if isinstance(write, Accumulate)]
        return sum(_block_bytes(tiling, tiling.dims(axes), 4) for axes in shapes)

    def _temporaries(self, tiling: Tiling) -> int:
        live: dict[Value, int] = {}
        peak = 0
        for step, ended in zip(self._order, self._ends):
            value = step if isinstance(step, Value) else step.value
            axes = value.axes.union(*(operand.axes for operand in value.operands))
            axes = axes if step is value else step.at.axes | axes
            item = max(4, ITEM_BYTES[value.dtype])
            # A float32 load is used where it lands.
            if step is value and not (isinstance(value, Load) and value.buffer.dtype == "float32"):
                live[value] = _block_bytes(tiling, tiling.dims(value.axes), item)
            # One block more for a broadcast operand or a mask.
            scratch = 1 + (_SCRATCH_BLOCKS.get(step.op, 0) if isinstance(step, Apply) else 0)
            working = scratch * _block_bytes(tiling, tiling.dims(axes), item)
            peak = max(peak, sum(live.values()) + working)
            for operand in ended:
                live.pop(operand, None)
        return peak


def _block_bytes(tiling: Tiling, dims: Dims, item_bytes: int) -> int:
    row = max(_ALIGNMENT, tiling.cells(dims[-1:]) * item_bytes)
    return tiling.cells(dims[:-1]) * row
