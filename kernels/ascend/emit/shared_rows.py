"""Shares each row between several cores, when there are too few rows to keep them all busy.

Cores cannot wait for each other inside a launch, so each *pass* over the row becomes a launch. A
core takes every n-th block of the row, and leaves its partial results in a `Spare` buffer. Every
core of the next launch combines those again for itself. A softmax of two rows on 48 cores is:

    launch 1    24 cores for each row find the maximum and the sum of their own blocks
    launch 2    each core combines its row's 24 of each, and stores its own blocks
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ... import ir
from ...ir import Affine, Axis, Load, LoopNest, Reduce, ReductionLoop, Store, Value, Write
from ...ir.walk import reductions_under
from ...schedule.affine import along, flatten, shift, substitute
from . import forms
from .forms import PartAxis, RescaledSum, SharedLoop, applied, made_finite, rebuilt_nest
from .tile import Tiling


class Shared(NamedTuple):
    """A nest whose rows are shared, as one nest for each launch."""

    launches: list[LoopNest]
    spare_used: int  # The elements of each spare buffer that are taken, earlier nests' included.


def share_rows(
    nest: LoopNest, tiling: Tiling, count: int, spares: Mapping[str, ir.Spare], spare_used: int
) -> Shared | None:
    """Share each row between `count` cores. None if `spares`, which are by type, have no room."""
    part = PartAxis(-1, count)
    # The partial results are dense along the axis that the next launch has as its lane.
    layout = [part, *nest.axes] if nest.lane in nest.axes else [*nest.axes, part]
    extents = [count if axis is part else tiling.extents[axis] for axis in layout]
    element = flatten([along(axis) for axis in layout], extents)
    places: dict[Reduce, Affine] = {}
    for total in nest.reductions():
        places[total] = shift(element, spare_used)
        spare_used += math.prod(extents)
    if spare_used > ir.SPARE_ELEMENTS or any(total.dtype not in spares for total in places):
        return None

    sharer = _Sharer(nest, tiling, part, spares, places)
    launches = [sharer.launch_for(loops) for loops in _passes(nest)]
    if nest.writes:
        launches.append(sharer.last_launch())
    return Shared(launches, spare_used)


def _passes(nest: LoopNest) -> Iterator[list[ReductionLoop]]:
    """Runs of loops none of which needs the result of another."""
    loops: list[ReductionLoop] = []
    for loop in nest.reduction_loops:
        unfinished = {total for earlier in loops for total in earlier.reductions}
        if unfinished.intersection(reductions_under(loop.roots())):
            yield loops
            loops = []
        loops.append(loop)
    yield loops


class _Sharer:
    """Makes the launches in order. `places` says where each reduction's partial results go."""

    def __init__(
        self,
        nest: LoopNest,
        tiling: Tiling,
        part: PartAxis,
        spares: Mapping[str, ir.Spare],
        places: dict[Reduce, Affine],
    ) -> None:
        self._nest = nest
        self._tiling = tiling
        self._part = part
        self._spares = spares
        self._places = places
        self._all_parts = Axis(-2, part.size)  # Of the loop that combines partial results.
        self._finished: dict[Value, Value] = {}  # How a later launch finds each reduction.

    def launch_for(self, loops: list[ReductionLoop]) -> LoopNest:
        nest = self._nest
        totals = [total for loop in loops for total in loop.reductions]
        writes: list[Write] = [
            Store(self._spares[total.dtype], self._places[total], total) for total in totals
        ]
        writes += [write for loop in loops for write in loop.writes]
        launch = rebuilt_nest(
            nest, (*nest.axes, self._part), self._after_earlier_launches(writes), nest.lane
        )
        launch.body = [self._shared(step) for step in launch.body]
        # A rescaled sum comes after the maximum that it needs.
        for total in sorted(totals, key=lambda total: isinstance(total, RescaledSum)):
            self._finished[total] = self._combined(total)
        return launch

    def last_launch(self) -> LoopNest:
        """The launch that makes the nest's own writes, which are one for each row."""
        nest = self._nest
        lane = nest.lane if nest.lane in nest.axes else None
        return rebuilt_nest(nest, nest.axes, self._after_earlier_launches(nest.writes), lane)

    def _after_earlier_launches(self, writes: list[Write]) -> list[Write]:
        """The writes, with each finished reduction taken from its partial results."""
        new = forms.rewritten((write.value for write in writes), self._finished.get)
        return forms.writes_of_new_values(writes, new)

    def _shared(self, step: Value | ReductionLoop) -> Value | ReductionLoop:
        """A loop along the row, shared along its axis of most blocks. Any other step is kept."""
        if not isinstance(step, ReductionLoop) or self._all_parts in step.axes:
            return step
        shared_axis = max(step.axes, key=lambda axis: self._tiling.count([axis]))
        return SharedLoop(
            step.axes, step.values, step.reductions, step.writes, self._part, shared_axis
        )

    def _partials(self, total: Reduce) -> Value:
        at = substitute(self._places[total], self._part, along(self._all_parts))
        return Load(total.dtype, at.axes, (), self._spares[total.dtype], at)

    def _combined(self, total: Reduce) -> Reduce:
        partials = self._partials(total)
        if isinstance(total, RescaledSum):  # Each core took its sum against its own maximum.
            core_peak = made_finite(self._partials(total.peak))
            row_peak = made_finite(self._finished[total.peak])
            partials = applied("mul", partials, applied("exp", applied("sub", core_peak, row_peak)))
        over = frozenset([self._all_parts])
        return Reduce(total.dtype, partials.axes - over, (partials,), total.op, over)
