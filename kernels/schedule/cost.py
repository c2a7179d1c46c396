"""A rough model of a kernel's time, in bytes of memory traffic. It only ever ranks kernels.

    time = launches * launch_bytes + (bytes + 0.2 * additions) * cores / busy cores

The target gives `launch_bytes` and `cores`, and `ops.OPS` each operator's cost in additions.
"""

import math
from collections.abc import Iterable

from .. import ir
from ..ir.ops import OPS
from ..ir.sizes import Shapes
from ..target import Target

VECTOR_LANES = 8  # The fewest neighbouring elements that are worth giving to one core.
_BYTES_PER_ADDITION = 0.2
_ADDITIONS_TO_REDUCE = 2  # For each element.


def traffic(nest: ir.LoopNest, shapes: Shapes) -> int:
    """The bytes that a nest reads and writes."""
    total = 0
    for access in nest.accesses():
        copies = nest.workers if isinstance(access, ir.Accumulate) else 1
        total += copies * shapes.points(access.at.axes) * ir.ITEM_BYTES[access.buffer.dtype]
    return total


def time_of(stages: list[list[ir.LoopNest]], target: Target, shapes: Shapes) -> float:
    launches = len(stages) if target.stages_are_launches else 1
    nests = [nest for stage in stages for nest in stage]
    work = sum(min(_nest_times(nest, target, shapes)) for nest in nests)
    return launches * target.launch_bytes + work


def shares_rows(nest: ir.LoopNest, target: Target, shapes: Shapes) -> bool:
    """Whether the nest has so few rows that each is best shared between cores."""
    with_whole_rows, with_shared_rows = _nest_times(nest, target, shapes)
    return with_shared_rows < with_whole_rows


def _nest_times(nest: ir.LoopNest, target: Target, shapes: Shapes) -> tuple[float, float]:
    """Two times: with each row on one core, and with each shared, at a launch for each loop."""
    work = traffic(nest, shapes) + _additions_in(nest, shapes) * _BYTES_PER_ADDITION
    rows = shapes.points(nest.axes)
    if nest.lane in nest.axes:
        rows //= VECTOR_LANES
    busy_cores = max(1, min(rows, target.cores))
    with_whole_rows = work * target.cores / busy_cores
    if not _can_share_rows(nest, target):
        return with_whole_rows, math.inf
    return with_whole_rows, work + len(nest.reduction_loops) * target.launch_bytes


def _can_share_rows(nest: ir.LoopNest, target: Target) -> bool:
    if not target.stages_are_launches or nest.workers:
        return False
    types = {total.dtype for total in nest.reductions()}
    return bool(types) and "int64" not in types


def _additions_in(nest: ir.LoopNest, shapes: Shapes) -> float:
    additions = _additions(nest.body, nest.axes, shapes)
    counted: set[ir.Value] = set()  # A later loop finds costly values kept, not computed again.
    for loop in nest.reduction_loops:
        fresh = [value for value in (*loop.values, *loop.reductions) if value not in counted]
        additions += _additions(fresh, (*nest.axes, *loop.axes), shapes)
        counted.update(fresh)
    return additions


def _additions(steps: Iterable[object], axes: tuple[ir.Axis, ...], shapes: Shapes) -> float:
    """The cost of those of `steps` that are values, inside loops over `axes`."""
    points = shapes.points(axes)
    total = 0.0
    for value in steps:
        if isinstance(value, ir.Reduce):
            total += _ADDITIONS_TO_REDUCE * points
        elif isinstance(value, ir.Apply) and value.axes:
            # What does not vary along the innermost loop is computed outside it.
            innermost = axes[-1]
            reuses = 1 if innermost in value.axes else max(1, shapes.hint(innermost.size))
            total += OPS[value.op].cost * points / reuses
    return total
