"""Chooses the blocks of a nest, so that a tile fills a vector core's buffer.

Larger tiles are quicker, since every transfer and every instruction has a fixed cost. So the search
is greedy. Every block starts at 1, and they are doubled in this order, for as long as `footprint`
says that the tile fits and no core is left idle:

1. the dense axis, until a transfer is worth starting;
2. the axes of reductions, so that a row is held if it can be;
3. the dense axis again, and then the others, innermost first.

Last, each block is *stretched* into the room that doubling has left, as far as that shares the work
out evenly. For `(2 * x).softmax(-1)` of a float32 [4096, 1000], in a buffer of 192 KiB:

    step 1       [1, 64]        4 KiB
    step 2       [1, 1008]     39 KiB    The whole row, rounded up so that it stays aligned.
    step 3       [4, 1008]    127 KiB    Eight rows would not fit.
    stretched    [6, 1008]    186 KiB

If an operand is then read again for many tiles, as a mask is for each head, the search is run again
with the axes that it lacks favoured. The tiling that moves the fewest bytes wins.
"""

import bisect
import dataclasses
import enum
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

from ...ir import ITEM_BYTES, Axis, LoopNest
from ...ir.sizes import ceil_div, round_up
from ...schedule.layout import transposed_axis
from ..chips import Chip
from .footprint import ALIGNMENT, Footprint
from .forms import PartAxis, PatchStore, PickedLoad, RowPiece, SharedLoop
from .launch_sizes import Sizes, concrete
from .tile import Tiling
from .traffic import BURST, transfers

# Elements by which a long dense block grows, so that each transfer starts aligned.
ALIGNED_LENGTH = 128
_MOST_DIMS = 3  # Of a tile.
_WORTHWHILE_ELEMENTS = 2048  # Below this, a larger tile is worth more than another busy core.
_UNBOUNDED = 1 << 30
_REUSE = 16  # An operand that this many rows of a tile share costs little for each.
_WORTH_SAVING = 0.005  # Of a nest's traffic.


class Style(enum.Enum):
    """Which of several tilings is wanted. `FULL` is the usual one."""

    FULL = "full tiles"
    # For tuning. It reads more bytes, perhaps from the cache, but has larger blocks.
    LOOPED = "each row looped over by one core"
    # The footprint of a tile is an estimate, and another release of the compiler may plan worse.
    CAUTIOUS = "small tiles of powers of two"


def lane_of(nest: LoopNest) -> Axis | None:
    """The last dimension of the nest's tiles. None only if it has no axes at all."""
    if nest.lane:
        return nest.lane
    for loop in nest.reduction_loops:
        if loop.axes:
            return loop.axes[-1]
    return nest.axes[-1] if nest.axes else None


def rounded_sizes(nests: Iterable[LoopNest], sizes: Sizes) -> dict[str, int]:
    """The sizes that tiles are chosen for. They are coarse, so that few variants are compiled.

    For each size argument, there is only -1 or 0, which tells whether a stride is negative. For
    each symbolic axis, there is its size rounded up: 100 rows count as 256, and so do 200.
    """
    rounded = {name: -1 if size < 0 else 0 for name, size in sizes.items()}
    for nest in nests:
        loop_axes = [axis for loop in nest.reduction_loops for axis in loop.axes]
        axes = (*nest.axes, *loop_axes)
        for axis in axes:
            if isinstance(axis.size, int):
                continue
            size = concrete(axis.size, sizes)
            if axis is not lane_of(nest) and axis not in loop_axes:
                extent = _grown_to(size, least=4, factor=4)
            elif len(set(axes)) > 1:
                # A row is rounded finely, since its padding is computed again for every row.
                extent = _grown_to(size, least=BURST, factor=2)
            else:
                extent = _grown_to(size, least=_WORTHWHILE_ELEMENTS, factor=4)
            rounded[_extent_key(axis)] = extent
    return rounded


def _grown_to(size: int, least: int, factor: int) -> int:
    extent = least
    while extent < size:
        extent *= factor
    return extent


def _extent_key(axis: Axis) -> str:
    """Two axes of one symbolic size may be rounded differently."""
    return f"{axis.size} along {id(axis)}"


def choose_tiling(nest: LoopNest, rounded: Sizes, chip: Chip, style: Style = Style.FULL) -> Tiling:
    """The plainest tiling, unless another moves fewer bytes. `rounded` is `rounded_sizes`."""
    lane = lane_of(nest)
    if lane is None:
        return Tiling({}, {})
    grower = _Grower(nest, lane, rounded, chip, style)
    best = grower.fill()
    if isinstance(lane, RowPiece):  # All that is asked of an unrolled row is that it is held.
        return best

    def traffic(tiling: Tiling) -> int:
        return sum(transfer.size for transfer in transfers(nest, tiling, chip.cores))

    for axes in _costly_repeats(nest, best, chip.cores):
        # An operand that lacks these axes is loaded less often if a tile is longer along one of
        # them, or if the loop over their tiles is the inner one, or both.
        for favoured, inner in ((axes, ()), ((), axes), (axes, axes)):
            other = grower.fill(favoured, inner)
            held = [loop for loop in nest.reduction_loops if best.holds(loop)]
            holds_as_much = all(other.holds(loop) for loop in held)
            if holds_as_much and traffic(other) < (1 - _WORTH_SAVING) * traffic(best):
                best = other
    return best


def _costly_repeats(nest: LoopNest, tiling: Tiling, cores: int) -> list[tuple[Axis, ...]]:
    """Sets of axes along which enough is read again to be worth saving."""
    repeated: Counter[tuple[Axis, ...]] = Counter()
    for transfer in transfers(nest, tiling, cores):
        repeated[transfer.repeated_along] += transfer.size
    least = _WORTH_SAVING * sum(repeated.values())
    return [axes for axes, size in repeated.items() if axes and size > least]


def _scalar_axes(nest: LoopNest, rounded: Sizes) -> set[Axis]:
    """The axes whose blocks must stay 1.

    A block cannot be transferred backwards, nor from a different place in each row.
    """
    scalar: set[Axis] = {axis for axis in nest.axes if isinstance(axis, PartAxis)}
    for access in nest.accesses():
        scalar.update(axis for axis, stride in access.at.terms if concrete(stride, rounded) < 0)
        if isinstance(access, PickedLoad | PatchStore):
            scalar.update(nest.axes)
    return scalar


class _Grower:
    """Grows the blocks of one nest. Each call of `fill` starts afresh."""

    def __init__(
        self, nest: LoopNest, lane: Axis, rounded: Sizes, chip: Chip, style: Style
    ) -> None:
        self._nest = nest
        self._lane = lane
        self._cores = chip.cores
        self._footprint = Footprint(nest)
        self._room = chip.buffer_bytes // (4 if style is Style.CAUTIOUS else 1)

        loops = sorted(nest.reduction_loops, key=lambda loop: -len(loop.axes))
        loop_axes = [axis for loop in loops for axis in loop.axes]
        others = dict.fromkeys(axis for axis in (*nest.axes, *loop_axes) if axis is not lane)
        # In the order of the tile's dimensions.
        self._extents = {
            axis: rounded.get(_extent_key(axis), axis.size) for axis in (*others, lane)
        }
        # The axes that are in scope together, outside the reduction loops and inside each.
        self._scopes = [nest.axes, *(nest.axes + loop.axes for loop in loops)]
        # The last dimensions of the blocks in those scopes.
        self._lanes = {lane, *(loop.axes[-1] for loop in loops)}
        # For each axis that programs share, how many do.
        self._parts = {
            loop.shared_axis: loop.part.size for loop in loops if isinstance(loop, SharedLoop)
        }
        self._scalar_axes = _scalar_axes(nest, rounded)

        accesses = nest.accesses()
        addresses = [access.at for access in accesses]
        self._transposed = transposed_axis(accesses, lane)
        self._most_dims = 2 if self._transposed else _MOST_DIMS  # No larger tile can be transposed.
        # Blocks that are transposed or interleaved stay powers of two.
        is_dense = all(at.stride(axis) in (0, 1) for at in addresses for axis in self._lanes)
        self._takes_any_length = is_dense and style is not Style.CAUTIOUS
        narrowest = min(ITEM_BYTES[access.buffer.dtype] for access in accesses)
        self._aligned_row = ALIGNMENT // min(2, narrowest)  # In elements.

    def fill(self, favoured: Sequence[Axis] = (), inner: Sequence[Axis] = ()) -> Tiling:
        """The largest tile that fits, by the steps in the module's docstring.

        One of `favoured` grows before the reductions' axes do. `inner` is `Tiling.inner`.
        """
        nest = self._nest
        lane = self._lane
        self.tiling = Tiling(dict.fromkeys(self._extents, 1), self._extents, frozenset(inner))
        reduced = self._reduced_axes_by_depth()
        dense = [lane] if lane in nest.axes else list(reduced[0])
        if self._transposed:
            dense.append(self._transposed)

        self._grow(dense, limit=BURST)
        best_favoured = self._best_of([axis for axis in favoured if axis is not lane])[:1]
        self._grow(best_favoured, limit=_REUSE)
        for axes in reduced:
            self._grow(axes)
        self._grow(dense)
        others = [axis for axis in reversed(nest.axes) if axis is not lane]
        for axis in self._best_of(others):
            self._grow([axis])
        if self._takes_any_length:
            for axis in reversed(self.tiling.blocks):
                self._stretch(axis)

        # An inner loop over tiles is of use only if something is left for the outer one.
        looped = set(self.tiling.looped_axes(nest.axes))
        looped_inside = self.tiling.inner & looped
        if looped_inside == looped:
            looped_inside = frozenset()
        return dataclasses.replace(self.tiling, inner=looped_inside)

    def _reduced_axes_by_depth(self) -> list[list[Axis]]:
        """Innermost first. Axes at one depth of different loops grow together."""
        innermost_first = [reversed(loop.axes) for loop in self._nest.reduction_loops]
        return [list(filter(None, axes)) for axes in itertools.zip_longest(*innermost_first)]

    def _grow(self, axes: Sequence[Axis], limit: int = _UNBOUNDED) -> None:
        """Double the blocks in turn, until none can be."""
        growing = list(dict.fromkeys(axes))
        while growing:
            growing = [axis for axis in growing if self._double(axis, limit)]

    def _best_of(self, axes: Sequence[Axis]) -> list[Axis]:
        """Those of `axes` that are dimensions of the tile, or are the best to become one."""
        blocks = self.tiling.blocks
        free_dims = self._most_dims - self._rank(self.tiling)
        unblocked = [axis for axis in axes if blocks[axis] == 1 and axis not in self._scalar_axes]
        # Any axis of some length will do, and the inner ones make the longer transfers.
        unblocked.sort(key=lambda axis: -min(self.tiling.extents[axis], BURST))
        return [axis for axis in axes if blocks[axis] > 1 or axis in unblocked[:free_dims]]

    def _rank(self, tiling: Tiling) -> int:
        """The most dimensions that a block has anywhere in the nest."""
        return max(len(tiling.dims(scope)) for scope in self._scopes)

    def _longest(self, axis: Axis) -> int:
        """The block that covers the axis, or one program's share of it."""
        extent = ceil_div(self.tiling.extents[axis], self._parts.get(axis, 1))
        if self._takes_any_length and axis not in self._lanes:
            return extent
        if self._takes_any_length and extent > self._aligned_row:
            return round_up(extent, ALIGNED_LENGTH if axis in self._parts else self._aligned_row)
        return _grown_to(extent, least=1, factor=2)

    def _double(self, axis: Axis, limit: int) -> bool:
        """Double the block if that is allowed, and say whether it was.

        Growth up to a `limit` is worth having even if it leaves cores idle.
        """
        block = self.tiling.blocks[axis]
        larger = min(2 * block, self._longest(axis))
        if block >= min(limit, larger):
            return False
        if not self._allows(axis, larger, may_idle_cores=limit != _UNBOUNDED):
            return False
        self.tiling.blocks[axis] = larger
        return True

    def _allows(self, axis: Axis, block: int, may_idle_cores: bool = False) -> bool:
        """Whether the tile would still be a good one, with this block along `axis`."""
        if axis in self._scalar_axes:
            return False
        trial = dataclasses.replace(self.tiling, blocks=self.tiling.blocks | {axis: block})

        parallel_axes = self._nest.axes
        idles_cores = axis in parallel_axes and trial.count(parallel_axes) < self._cores
        is_small = max(map(self.tiling.elements, self._scopes)) < _WORTHWHILE_ELEMENTS
        if idles_cores and not is_small and not may_idle_cores:
            return False
        return self._rank(trial) <= self._most_dims and self._footprint.bytes(trial) <= self._room

    def _stretch(self, axis: Axis) -> None:
        """Use the room that doubling has left, as far as that shares the work out evenly."""
        tiling = self.tiling
        block = tiling.blocks[axis]
        unit = ALIGNED_LENGTH if axis in self._lanes else 1
        if tiling.spans(axis) or block < 2 * unit or block % unit:
            return
        larger = range(block + unit, min(2 * block, self._longest(axis) + 1), unit)
        # A binary search for how many of those lengths are allowed.
        fitting = bisect.bisect(larger, False, key=lambda size: not self._allows(axis, size))
        largest = block + fitting * unit
        if isinstance(axis.size, int):
            tiling.blocks[axis] = self._evenest_block(axis, largest, unit)
        else:
            tiling.blocks[axis] = largest

    def _evenest_block(self, axis: Axis, largest: int, unit: int) -> int:
        """The block, from `largest` down to about half, with which the last core ends soonest."""
        if axis in self._nest.axes:
            other_tiles = self.tiling.count(other for other in self._nest.axes if other is not axis)
            programs = self._cores
        else:
            other_tiles = 1
            programs = self._parts.get(axis, 1)

        def time(block: int) -> float:
            tiles = other_tiles * ceil_div(axis.size, block)
            turns = ceil_div(tiles, programs)
            return turns * (block + largest / 4)  # Each instruction has a fixed cost too.

        return min(range(largest, max(unit, largest // 2), -unit), key=time)
