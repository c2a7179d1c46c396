"""Decides, from a launch's sizes, the form and the tiles of each of a kernel's nests.

1. The nest is tiled as it is. If it compares a long row with a label, `picks` takes that test out.
2. If its rows fit in the on-chip buffer, each is loaded once. If a row would be read again, the
   rewrites of `long_rows` are tried: first the online softmax, and then forms that may hold the row
   after all.
3. Rows that are too few to occupy the cores are shared between them, by `shared_rows`.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...ir import ITEM_BYTES, Accumulate, Axis, Kernel, Load, LoopNest, Spare
from ...ir.sizes import ceil_div, round_up
from ..chips import Chip
from .launch_sizes import Sizes
from .long_rows import can_unroll, with_online_softmax, with_row_unrolled
from .picks import with_picks
from .shared_rows import share_rows
from .tile import Tiling
from .tiling import ALIGNED_LENGTH, Style, choose_tiling, lane_of, rounded_sizes

_PIECE_COUNTS = (2, 3, 4, 6, 8)  # Into which a long row may be unrolled.
_MOST_ACCESSES = 48  # Beyond this, Huawei's compiler takes many times as long.
# The compiler fits this much more than `footprint` allows, by reusing the blocks of transfers.
_OVERFILL = 1.1
_PICKED_ROW = 4096  # From this length on, one row is enough to fill a tile.
_ROWS_PER_CORE = 8  # With this many whole rows each, cores are about equally busy.
_BLOCKS_PER_PART = 2  # Fewer do not pay for the launches that sharing a row takes.
_BUSY_ENOUGH = 0.9  # The share of the cores that is busy, on average, once rows are shared.

TiledNest = tuple[LoopNest, Tiling]
Launch = list[TiledNest]


class _Setting(NamedTuple):
    """All that a plan depends on besides its nests, in a form that can be a key."""

    sizes: tuple[tuple[str, int], ...]  # Rounded up.
    chip: Chip
    style: Style

    def tiling(self, nest: LoopNest) -> Tiling:
        return choose_tiling(nest, dict(self.sizes), self.chip, self.style)


def plan(
    kernel: Kernel, nests: list[LoopNest], sizes: Sizes, chip: Chip, style: Style
) -> list[Launch]:
    """The launches of one stage."""
    spares = tuple(buffer for buffer in kernel.buffers if isinstance(buffer, Spare))
    if kernel.is_tuning_candidate:
        spares = ()  # So that no row is shared.
        if style is Style.FULL:
            style = Style.LOOPED
    rounded = tuple(rounded_sizes(nests, sizes).items())
    return _plan(tuple(nests), spares, _Setting(rounded, chip, style))


@functools.lru_cache(maxsize=2048)  # Each new length of batch asks again.
def _plan(
    nests: tuple[LoopNest, ...], spares: tuple[Spare, ...], setting: _Setting
) -> list[Launch]:
    spare_by_type = {spare.dtype: spare for spare in spares}
    spare_used = 0
    passes_by_nest: list[list[TiledNest]] = []
    for original in nests:
        nest, tiling = _best_form(original, setting)
        count = _cores_for_a_row(nest, tiling, setting.chip) if spares else 1
        shared = None
        if count > 1:
            shared = share_rows(nest, tiling, count, spare_by_type, spare_used)
        if shared is None:
            passes_by_nest.append([(nest, tiling)])
        else:
            passes_by_nest.append([(launch, setting.tiling(launch)) for launch in shared.launches])
            spare_used = shared.spare_used
    # The nests are independent, so their first passes are one launch, their second another.
    launches = []
    for passes in itertools.zip_longest(*passes_by_nest):
        launches.append([tiled for tiled in passes if tiled is not None])
    return launches


def _best_form(nest: LoopNest, setting: _Setting) -> TiledNest:
    tiling = setting.tiling(nest)
    row = lane_of(nest)
    if row and _suits_picks(nest, tiling, row, setting.chip):
        picking = with_picks(nest, row)
        if picking is not nest:
            nest = picking
            tiling = setting.tiling(nest)
    if not _reads_again(nest, tiling):
        return nest, tiling

    online = with_online_softmax(nest)
    if online is not nest:
        tiling = setting.tiling(online)
    if setting.style is Style.FULL and _reads_again(online, tiling):
        for form, form_tiling in _forms_that_may_hold_rows(nest, setting):
            if all(map(form_tiling.holds, form.reduction_loops)):
                return form, form_tiling
    return online, tiling


def _suits_picks(nest: LoopNest, tiling: Tiling, row: Axis, chip: Chip) -> bool:
    """Whether it is harmless that with picks a tile is one row, which no two cores share."""
    if not isinstance(row.size, int) or row.size < _PICKED_ROW:
        return False
    if row not in nest.axes:
        return True
    rows = tiling.points(nest.axes) // row.size
    is_pointwise = not nest.reduction_loops and not nest.workers
    return is_pointwise and rows >= _ROWS_PER_CORE * chip.cores


def _reads_again(nest: LoopNest, tiling: Tiling) -> bool:
    """Whether a row is loaded by two loops, or a partial result goes through memory."""
    loads = []
    for loop in tiling.real_loops(nest):
        if any(isinstance(write, Accumulate) for write in loop.writes):
            return True
        loads += [value for value in loop.values if isinstance(value, Load)]
    return len(set(loads)) < len(loads)


def _forms_that_may_hold_rows(nest: LoopNest, setting: _Setting) -> Iterator[TiledNest]:
    """The nest in a slightly overfilled buffer, and then unrolled into more and more pieces."""
    chip = setting.chip
    roomier = replace(chip, buffer_bytes=int(_OVERFILL * chip.buffer_bytes))
    yield nest, setting._replace(chip=roomier).tiling(nest)

    row = nest.lane
    if row is None or not isinstance(row.size, int) or not can_unroll(nest, row):
        return
    if row.size * ITEM_BYTES["float32"] >= chip.buffer_bytes:  # Not even one row would fit.
        return
    if any(loop.axes != (row,) for loop in nest.reduction_loops):
        return
    for count in _PIECE_COUNTS:
        length = round_up(ceil_div(row.size, count), ALIGNED_LENGTH)
        unrolled = with_row_unrolled(nest, row, length)
        if len(unrolled.accesses()) > _MOST_ACCESSES:
            return
        yield unrolled, setting.tiling(unrolled)


def _cores_for_a_row(nest: LoopNest, tiling: Tiling, chip: Chip) -> int:
    """How many programs should share each tile of rows."""
    if nest.workers or not nest.reduction_loops:
        return 1
    tiles = tiling.count(nest.axes)
    is_static = all(isinstance(axis.size, int) for axis in nest.axes)
    # A symbolic count of rows has been rounded up, so the real one may be well below it.
    enough_tiles = chip.cores if is_static else 1.5 * chip.cores
    if tiles >= enough_tiles:
        return 1
    blocks = max(tiling.count([axis]) for loop in nest.reduction_loops for axis in loop.axes)
    if blocks < 2 * _BLOCKS_PER_PART:
        return 1

    most = min(chip.cores, _BLOCKS_PER_PART * blocks)
    if is_static:  # The fewest with which the last round of programs leaves few cores idle.
        for count in range(1, most + 1):
            programs = count * tiles
            if programs >= _BUSY_ENOUGH * round_up(programs, chip.cores):
                return count
    return most  # This suits any number of rows.
