"""Shares each of a few long rows between several cores, in one launch for each of its passes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

from ...ir import SPARE_ELEMENTS, Affine, Axis, Load, Nest, Reduce, Spare, Store, Sweep, Value
from ...schedule.affine import along, flatten, shift, substitute
from ...schedule.nests import reductions_under
from .forms import Part, Rescaled, SharedSweep, applied, bounded, moved, renested, rewritten
from .tile import Tiling


def in_parts(
    nest: Nest, tiling: Tiling, count: int, spares: Mapping[str, Spare], first: int
) -> tuple[list[Nest], int] | None:
    """A nest for each launch, and where the partial results that start at `first` end."""
    part, gathered = Part(-1, count), Axis(-2, count)
    # Whichever the next launch reads along is dense.
    layout = [part, *nest.axes] if nest.lane in nest.axes else [*nest.axes, part]
    extents = [count if axis is part else tiling.extents[axis] for axis in layout]
    cell = flatten([along(axis) for axis in layout], extents)
    places: dict[Reduce, Affine] = {}
    for total in (total for sweep in nest.sweeps for total in sweep.reductions):
        places[total] = shift(cell, first)
        first += math.prod(extents)
    if first > SPARE_ELEMENTS or any(total.dtype not in spares for total in places):
        return None

    def partials(total: Reduce) -> Value:
        at = substitute(places[total], part, along(gathered))
        return Load(total.dtype, at.axes, (), spares[total.dtype], at)

    finished: dict[Value, Value] = {}
    launches = []
    for sweeps in _passes(nest):
        totals = [total for sweep in sweeps for total in sweep.reductions]
        writes = [Store(spares[total.dtype], places[total], total) for total in totals]
        own = [*writes, *(write for sweep in sweeps for write in sweep.writes)]
        new = rewritten((write.value for write in own), finished.get)
        launch = renested(nest, (*nest.axes, part), [moved(w, new) for w in own], nest.lane)
        launch.body = [_dealt(step, part, gathered, tiling) for step in launch.body]
        launches.append(launch)
        for total in sorted(totals, key=lambda total: isinstance(total, Rescaled)):
            value = partials(total)
            if isinstance(total, Rescaled):
                gap = applied("sub", bounded(partials(total.peak)), bounded(finished[total.peak]))
                value = applied("mul", value, applied("exp", gap))
            over = frozenset([gathered])
            finished[total] = Reduce(total.dtype, value.axes - over, (value,), total.op, over)
    if nest.writes:
        new = rewritten((write.value for write in nest.writes), finished.get)
        lane = nest.lane if nest.lane in nest.axes else None
        launches.append(renested(nest, nest.axes, [moved(w, new) for w in nest.writes], lane))
    return launches, first


def _passes(nest: Nest) -> Iterator[list[Sweep]]:
    """Runs of sweeps none of which needs the result of another."""
    sweeps: list[Sweep] = []
    for sweep in nest.sweeps:
        roots = [*(r.operands[0] for r in sweep.reductions), *(w.value for w in sweep.writes)]
        if set(reductions_under(roots)) & {total for own in sweeps for total in own.reductions}:
            yield sweeps
            sweeps = []
        sweeps.append(sweep)
    yield sweeps


def _dealt(step: Value | Sweep, part: Part, gathered: Axis, tiling: Tiling) -> Value | Sweep:
    if not isinstance(step, Sweep) or gathered in step.axes:
        return step
    dealt = max(step.axes, key=lambda axis: tiling.count([axis]))
    return SharedSweep(step.axes, step.values, step.reductions, step.writes, part, dealt)
