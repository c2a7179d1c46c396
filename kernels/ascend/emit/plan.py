"""Decides, from a launch's sizes, the form and the tiles of each of a kernel's nests."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ...ir import Accumulate, Kernel, Load, Nest, Spare
from ..chips import Chip
from .integers import Sizes
from .long_rows import in_one_pass, in_parts, in_pieces, with_picks
from .tile import Tiling
from .tiling import Style, choose_tiling, lane_of, round_up, rounded_sizes

_PIECES = (2, 3, 4, 6, 8)
_MOST_ACCESSES = 48  # Beyond this, Huawei's compiler takes many times as long.
_SQUEEZE = 1.1  # By lending out the blocks of transfers, the compiler fits this much more.
_PICKED_ROW = 4096  # From this length on, one row is enough to fill a tile.
_ROWS_A_CORE = 8  # That keep cores about equally busy.
_BLOCKS_A_PART = 2  # Fewer do not pay for the launches that sharing a row takes.

Launch = list[tuple[Nest, Tiling]]


class _Setting(NamedTuple):
    sizes: tuple[tuple[str, int], ...]  # Rounded up.
    chip: Chip
    style: Style

    def tiling(self, nest: Nest) -> Tiling:
        return choose_tiling(nest, dict(self.sizes), self.chip, self.style)


def plan(kernel: Kernel, nests: list[Nest], sizes: Sizes, chip: Chip, style: Style) -> list[Launch]:
    """The launches of one stage."""
    style = Style.RIVAL if kernel.is_rival and style is Style.FULL else style
    spares = tuple(buffer for buffer in kernel.buffers if isinstance(buffer, Spare))
    spares = () if kernel.is_rival else spares
    rounded = tuple(rounded_sizes(nests, sizes).items())
    return _plan(tuple(nests), spares, _Setting(rounded, chip, style))


@functools.lru_cache(maxsize=2048)  # Each new length of batch asks again.
def _plan(nests: tuple[Nest, ...], spares: tuple[Spare, ...], setting: _Setting) -> list[Launch]:
    planned, taken = [], 0
    for original in nests:
        nest, tiling = _best_form(original, setting)
        own = [(nest, tiling)]
        if spares and (count := _parts(nest, tiling, setting.chip)) > 1:
            by_type = {spare.dtype: spare for spare in spares}
            if shared := in_parts(nest, tiling, count, by_type, taken):
                own, taken = [(launch, setting.tiling(launch)) for launch in shared[0]], shared[1]
        planned.append(own)
    return [list(filter(None, launch)) for launch in itertools.zip_longest(*planned)]


def _best_form(nest: Nest, setting: _Setting) -> tuple[Nest, Tiling]:
    tiling, row = setting.tiling(nest), lane_of(nest)
    if row and isinstance(row.size, int) and row.size >= _PICKED_ROW:
        rows = tiling.points(nest.axes) // row.size
        is_plain = not nest.sweeps and not nest.workers
        if row not in nest.axes or (is_plain and rows >= _ROWS_A_CORE * setting.chip.cores):
            picking = with_picks(nest, row)
            nest, tiling = picking, tiling if picking is nest else setting.tiling(picking)
    if not _reads_again(nest, tiling):
        return nest, tiling
    merged = in_one_pass(nest)
    tiling = tiling if merged is nest else setting.tiling(merged)
    if setting.style is Style.FULL and _reads_again(merged, tiling):
        roomier = replace(setting.chip, buffer_bytes=int(_SQUEEZE * setting.chip.buffer_bytes))
        if all(map((whole := setting._replace(chip=roomier).tiling(nest)).holds, nest.sweeps)):
            return nest, whole
        for unrolled in _unrolled(nest, setting.chip):
            if all(map((own := setting.tiling(unrolled)).holds, unrolled.sweeps)):
                return unrolled, own
    return merged, tiling


def _reads_again(nest: Nest, tiling: Tiling) -> bool:
    looped = [sweep for sweep in nest.sweeps if not tiling.holds(sweep)]
    loads = [value for sweep in looped for value in sweep.values if isinstance(value, Load)]
    accumulates = any(isinstance(w, Accumulate) for sweep in looped for w in sweep.writes)
    return accumulates or len(set(loads)) < len(loads)


def _unrolled(nest: Nest, chip: Chip) -> Iterator[Nest]:
    row = nest.lane
    is_short = row and isinstance(row.size, int) and 4 * row.size < chip.buffer_bytes
    if row and is_short and all(sweep.axes == (row,) for sweep in nest.sweeps):
        for count in _PIECES:
            unrolled = in_pieces(nest, row, round_up(-(-row.size // count), 128))
            if len(unrolled.accesses()) > _MOST_ACCESSES:
                return
            yield unrolled


def _parts(nest: Nest, tiling: Tiling, chip: Chip) -> int:
    """How many programs should share each tile of rows."""
    tiles = tiling.count(nest.axes)
    is_static = all(isinstance(axis.size, int) for axis in nest.axes)
    if nest.workers or tiles >= chip.cores * (1 if is_static else 1.5) or not nest.sweeps:
        return 1
    blocks = max(tiling.count([axis]) for sweep in nest.sweeps for axis in sweep.axes)
    if blocks < 2 * _BLOCKS_A_PART:
        return 1
    counts = range(1, min(chip.cores, _BLOCKS_A_PART * blocks) + 1)
    # The fewest parts that keep nine cores in ten busy. The most suit any number of rows.
    busy = (n for n in counts if n * tiles >= 0.9 * round_up(n * tiles, chip.cores))
    return next(busy, counts[-1]) if is_static else counts[-1]
