"""Cuts a nest into tiles that fill a vector core's buffer with double buffering on."""

import bisect
import dataclasses
import enum
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ...ir import ITEM_BYTES, Accumulate, Axis, Load, Nest
from ..chips import Chip
from .footprint import Footprint
from .forms import Part, Patch, Picked, Piece, SharedSweep
from .integers import Sizes, number
from .tile import Tiling

_MOST_DIMS = 3
_BURST = 64  # Elements along a dense axis that make a transfer worth starting.
_WORTHWHILE_CELLS = 2048  # Below this, a larger tile is worth more than another busy core.
_UNBOUNDED = 1 << 30
_LINE = 128  # Elements by which a long dense block grows, so that each transfer starts aligned.
_REUSE = 16  # Rows of a tile that make what they all read alike cheap.
_WORTH_SAVING = 0.005  # Of a nest's traffic.


class Style(enum.Enum):
    FULL = "full tiles"
    # More bytes, which may come from the cache, for larger blocks and fewer launches.
    RIVAL = "each row looped over by one core"
    # The footprint of a tile is an estimate, and another release of the compiler may plan worse.
    CAUTIOUS = "small tiles of powers of two"


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def lane_of(nest: Nest) -> Axis | None:
    last = [axes[-1] for axes in (*(sweep.axes for sweep in nest.sweeps), nest.axes) if axes]
    return nest.lane or next(iter(last), None)


def rounded_sizes(nests: Iterable[Nest], sizes: Sizes) -> dict[str, int]:
    """All that tiles depend on: the axes' symbolic sizes rounded up, so that few variants exist."""
    rounded = {name: min(0, max(-1, size)) for name, size in sizes.items()}  # A stride's sign.
    for nest in nests:
        swept = [axis for sweep in nest.sweeps for axis in sweep.axes]
        # A row is rounded finely, since its padding is computed again for every row.
        row = (_BURST, 2) if len({*nest.axes, *swept}) > 1 else (_WORTHWHILE_CELLS, 4)
        for axis in (*nest.axes, *swept):
            if not isinstance(axis.size, int):
                extent, factor = row if axis in (lane_of(nest), *swept) else (4, 4)
                while extent < number(axis.size, sizes):
                    extent *= factor
                rounded[f"{axis.size} along {id(axis)}"] = extent
    return rounded


def choose_tiling(nest: Nest, rounded: Sizes, chip: Chip, style: Style = Style.FULL) -> Tiling:
    """The plainest tiling, unless another moves fewer bytes. `rounded` is `rounded_sizes`."""
    if (lane := lane_of(nest)) is None:
        return Tiling({}, {})
    grown = _Grower(nest, lane, rounded, chip, style).fill

    def traffic(tiling: Tiling) -> int:
        return sum(size for size, _ in _transfers(nest, tiling, chip.cores))

    best = grown()
    if isinstance(lane, Piece):  # They are held, or of no use.
        return best
    shared = dict.fromkeys(_lacking(nest, best, chip.cores))
    for other in (grown(*own) for i in shared for own in ((i, ()), ((), i), (i, i))):
        is_held = all(other.holds(sweep) for sweep in nest.sweeps if best.holds(sweep))
        if is_held and traffic(other) < (1 - _WORTH_SAVING) * traffic(best):
            best = other
    return best


def _transfers(nest: Nest, tiling: Tiling, cores: int) -> Iterator[tuple[int, tuple[Axis, ...]]]:
    """The bytes that each access moves, and the axes along whose tiles it is repeated."""
    looped = [sweep for sweep in nest.sweeps if not tiling.holds(sweep)]
    for access in nest.accesses():
        passes = sum(access in sweep.values or access in sweep.writes for sweep in looped)
        lacking = tuple(i for i in reversed(nest.axes) if i not in access.at.axes)
        cut = {axis for axis in access.at.axes if not tiling.spans(axis)}
        is_outer = isinstance(access, Load) and bool(tiling.inner) and not cut & tiling.inner
        if is_early := not passes and (not cut or is_outer):
            lacking = tuple(axis for axis in lacking if cut and axis not in tiling.inner)
        size = tiling.points(access.at.axes) * ITEM_BYTES[access.buffer.dtype]
        size *= max(1, passes) * tiling.count(lacking) * (1 + isinstance(access, Accumulate))
        if is_early and cut:  # Each core starts with a load of its own.
            size += cores * tiling.cells(access.at.axes) * ITEM_BYTES[access.buffer.dtype]
        dims = tiling.memory_dims(access.at)
        # Short runs waste the transfer engine's time as extra bytes would.
        run = tiling.blocks[dims[-1]] if dims and not tiling.spans(dims[-1]) else _UNBOUNDED
        yield size + size * (_BURST // 2) // run, lacking if tiling.count(lacking) > 1 else ()


def _lacking(nest: Nest, tiling: Tiling, cores: int) -> list[tuple[Axis, ...]]:
    """Sets of axes along which enough is read again to be worth saving."""
    repeated = Counter[tuple[Axis, ...]]()
    for size, axes in _transfers(nest, tiling, cores):
        repeated[axes] += size
    least = _WORTH_SAVING * sum(repeated.values())
    return [axes for axes, size in repeated.items() if axes and size > least]


class _Grower:
    def __init__(self, nest: Nest, lane: Axis, rounded: Sizes, chip: Chip, style: Style) -> None:
        self._nest, self._lane, self._cores = nest, lane, chip.cores
        self._footprint = Footprint(nest)
        self._room = chip.buffer_bytes // (4 if style is Style.CAUTIOUS else 1)
        sweeps = sorted(nest.sweeps, key=lambda sweep: -len(sweep.axes))
        swept = [axis for sweep in sweeps for axis in sweep.axes]
        order = [*dict.fromkeys(axis for axis in (*nest.axes, *swept) if axis is not lane), lane]
        self._extents = {i: rounded.get(f"{i.size} along {id(i)}", i.size) for i in order}
        self._scopes = [nest.axes, *(nest.axes + sweep.axes for sweep in sweeps)]
        self._parts = {s.dealt: s.part.size for s in sweeps if isinstance(s, SharedSweep)}
        accesses = nest.accesses()
        places = [access.at for access in accesses]
        # A block cannot be transferred backwards, nor from a different place in each row.
        self._scalars = {i for at in places for i, step in at.terms if number(step, rounded) < 0}
        picks = any(isinstance(access, Picked | Patch) for access in accesses)
        self._scalars.update(axis for axis in nest.axes if picks or isinstance(axis, Part))
        # The dense axis of a transposed operand. Only the tiles of two dimensions can be turned.
        across = (at for at in places if lane in at.axes and at.stride(lane) != 1)
        self._crossing = [axis for at in across for axis, step in at.terms if step == 1][:1]
        self._most_dims = 2 if self._crossing else _MOST_DIMS
        # Blocks that are turned or woven stay powers of two.
        self._lanes = {lane, *(sweep.axes[-1] for sweep in sweeps)}
        is_plain = all(at.stride(axis) in (0, 1) for at in places for axis in self._lanes)
        self._is_free = is_plain and style is not Style.CAUTIOUS
        self._unit = 32 // min(2, *(ITEM_BYTES[access.buffer.dtype] for access in accesses))

    def fill(self, first: Sequence[Axis] = (), inner: Sequence[Axis] = ()) -> Tiling:
        """Grow the blocks in order of their worth, for as long as the tile fits."""
        self.tiling = Tiling(dict.fromkeys(self._extents, 1), self._extents, frozenset(inner))
        nest, lane = self._nest, self._lane
        outer = [axis for axis in reversed(nest.axes) if axis is not lane]
        # Innermost first. Axes at one depth of different sweeps grow together.
        depths = itertools.zip_longest(*(reversed(sweep.axes) for sweep in nest.sweeps))
        swept = [[axis for axis in depth if axis] for depth in depths]
        lanes = [*([lane] if lane in nest.axes else swept[0]), *self._crossing]

        self._grow(lanes, _BURST)
        self._grow(self._largest([axis for axis in first if axis is not lane])[:1], _REUSE)
        for axes in (*swept, lanes):
            self._grow(axes)
        for axis in self._largest(outer):
            self._grow([axis])
        for axis in reversed(self.tiling.blocks) if self._is_free else ():
            self._stretch(axis)
        cut = {axis for axis in nest.axes if not self.tiling.spans(axis)}
        looped = self.tiling.inner & cut
        return dataclasses.replace(self.tiling, inner=looped if looped != cut else frozenset())

    def _grow(self, axes: Sequence[Axis], limit: int = _UNBOUNDED) -> None:
        """Double the blocks in turn, until none can be."""
        growing = list(dict.fromkeys(axes))
        while growing:
            growing = [axis for axis in growing if self._double(axis, limit)]

    def _largest(self, axes: Sequence[Axis]) -> list[Axis]:
        """Those of `axes` that best use the dimensions still free, in their order."""
        free = self._most_dims - self._rank()
        scalars = [i for i in axes if self.tiling.blocks[i] == 1 and i not in self._scalars]
        # Any axis of some length will do, and the inner ones make the longer transfers.
        scalars.sort(key=lambda axis: -min(self.tiling.extents[axis], _BURST))
        return [axis for axis in axes if self.tiling.blocks[axis] > 1 or axis in scalars[:free]]

    def _rank(self) -> int:
        return max(len(self.tiling.dims(scope)) for scope in self._scopes)

    def _longest(self, axis: Axis) -> int:
        """The block that covers the axis, or one program's share of it."""
        extent = -(-self.tiling.extents[axis] // self._parts.get(axis, 1))
        if self._is_free and axis not in self._lanes:
            return extent
        if self._is_free and extent > self._unit:
            return round_up(extent, _LINE if axis in self._parts else self._unit)
        return 1 << max(0, extent - 1).bit_length()

    def _double(self, axis: Axis, limit: int) -> bool:
        block = self.tiling.blocks[axis]
        larger = min(2 * block, self._longest(axis))
        if block >= min(limit, larger) or not self._allows(axis, larger, limit == _UNBOUNDED):
            return False
        self.tiling.blocks[axis] = larger
        return True

    def _allows(self, axis: Axis, block: int, must_share: bool = True) -> bool:
        tiling, own, old = self.tiling, self._nest.axes, self.tiling.blocks[axis]
        is_worthwhile = max(map(tiling.cells, self._scopes)) >= _WORTHWHILE_CELLS
        tiling.blocks[axis] = block
        idles_cores = axis in own and tiling.count(own) < self._cores
        is_allowed = not (
            axis in self._scalars
            or (idles_cores and is_worthwhile and must_share)
            or self._rank() > self._most_dims
            or self._footprint.bytes(tiling) > self._room
        )
        tiling.blocks[axis] = old
        return is_allowed

    def _stretch(self, axis: Axis) -> None:
        """Use the room that doubling has left, as far as that shares the work out evenly."""
        tiling, block = self.tiling, self.tiling.blocks[axis]
        unit = _LINE if axis in self._lanes else 1
        if tiling.spans(axis) or block < 2 * unit or block % unit:
            return
        larger = range(block + unit, min(2 * block, self._longest(axis) + 1), unit)
        fitting = bisect.bisect(larger, False, key=lambda size: not self._allows(axis, size))
        largest = block + fitting * unit
        if not isinstance(axis.size, int):
            tiling.blocks[axis] = largest
            return
        is_own = axis in self._nest.axes
        others = tiling.count(i for i in self._nest.axes if is_own and i is not axis)
        programs = self._cores if is_own else self._parts.get(axis, 1)

        def time(size: int) -> float:
            turns = -(-others * -(-axis.size // size) // programs)
            return turns * (size + largest / 4)  # Each instruction has a fixed cost too.

        tiling.blocks[axis] = min(range(largest, max(unit, largest // 2), -unit), key=time)
