"""A rough model of a kernel's time, in bytes of memory traffic. It only ever ranks kernels."""

import math
from collections.abc import Iterable

from .. import ir
from ..ir.ops import OPS
from ..ir.sizes import Shapes
from ..target import Target

_BYTES_PER_ADDITION = 0.2
_LANES = 8


def traffic(nest: ir.Nest, shapes: Shapes) -> int:
    """The bytes that a nest reads and writes."""
    copies: dict[ir.Access, int] = dict.fromkeys(nest.accumulates(), nest.workers)
    cells = ((x.buffer, shapes.points(x.at.axes) * copies.get(x, 1)) for x in nest.accesses())
    return sum(ir.ITEM_BYTES[buffer.dtype] * count for buffer, count in cells)


def time_of(stages: list[list[ir.Nest]], target: Target, shapes: Shapes) -> float:
    launches = len(stages) if target.stages_are_launches else 1
    work = sum(min(_nest_times(nest, target, shapes)) for stage in stages for nest in stage)
    return launches * target.launch_bytes + work


def shares_rows(nest: ir.Nest, target: Target, shapes: Shapes) -> bool:
    """Whether the nest has so few rows that each is best shared between cores."""
    whole, shared = _nest_times(nest, target, shapes)
    return shared < whole


def _nest_times(nest: ir.Nest, target: Target, shapes: Shapes) -> tuple[float, float]:
    """With a core for each row, and with rows shared, which takes a launch for each sweep."""
    additions, sweeps = _additions(nest.body, nest.axes, shapes), nest.sweeps
    counted: set[ir.Value] = set()  # A later sweep finds costly values kept, not computed again.
    for sweep in sweeps:
        fresh = [value for value in (*sweep.values, *sweep.reductions) if value not in counted]
        additions += _additions(fresh, (*nest.axes, *sweep.axes), shapes)
        counted.update(fresh)
    work = traffic(nest, shapes) + additions * _BYTES_PER_ADDITION
    rows = shapes.points(nest.axes) // (_LANES if nest.lane in nest.axes else 1)
    reduces = {total.dtype for sweep in sweeps for total in sweep.reductions}
    can_share = target.stages_are_launches and reduces and "int64" not in reduces
    launches = len(sweeps) if can_share and not nest.workers else math.inf
    busy = max(1, min(rows, target.cores))
    return work * target.cores / busy, work + launches * target.launch_bytes


def _additions(steps: Iterable[object], loops: tuple[ir.Axis, ...], shapes: Shapes) -> float:
    points, total = shapes.points(loops), 0.0
    for value in steps:
        if isinstance(value, ir.Reduce):
            total += 2 * points
        elif isinstance(value, ir.Apply) and value.axes:
            # What does not vary along the innermost loop is computed outside it.
            hoisted = 1 if loops[-1] in value.axes else max(1, shapes.hint(loops[-1].size))
            total += OPS[value.op].cost * points / hoisted
    return total
