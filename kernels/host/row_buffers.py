"""Decides which values a later reduction loop reads from a buffer, instead of computing again.

A softmax needs `exp(x - peak)` in the loop that sums and in the loop that stores. That is costly,
so the first loop keeps it in a buffer of one row. `x` itself is simply loaded again.
"""

from dataclasses import dataclass, field

from .. import ir
from ..ir.ops import OPS
from ..ir.walk import reachable

_WORTH_KEEPING = 6  # In additions.
_LOAD_COSTS = {"float16": 8, "bool": 4}  # These are converted as they are loaded.


@dataclass
class RowPlan:
    # Each value that is kept, with the loop that first computes it.
    kept: dict[ir.Value, ir.ReductionLoop] = field(default_factory=dict)
    # What each loop still has to compute.
    computed: dict[ir.ReductionLoop, list[ir.Value]] = field(default_factory=dict)


def cost_of(value: ir.Value) -> int:
    """In additions, not counting its operands."""
    if isinstance(value, ir.Load):
        return _LOAD_COSTS.get(value.buffer.dtype, 1)
    if isinstance(value, ir.Apply):
        return OPS[value.op].cost
    return 1


def plan_row_buffers(nest: ir.LoopNest, column_lane: ir.Axis | None) -> RowPlan:
    plan = RowPlan()
    for loop in nest.reduction_loops:
        first_computed_in: dict[ir.Value, ir.ReductionLoop] = {}
        for earlier, values in plan.computed.items():
            if earlier.axes == loop.axes:
                for value in values:
                    first_computed_in.setdefault(value, earlier)

        lane = column_lane or loop.axes[-1]
        costly = {value for value in _costly_values(loop) if lane in value.axes}
        reused = costly & first_computed_in.keys()
        # The operands of a reused value are not needed on its account.
        computable = set(loop.values) - reused
        needed = set(reachable(loop.roots(), descend=computable.__contains__))

        plan.computed[loop] = []
        for value in loop.values:
            if value in needed and value in reused:
                plan.kept.setdefault(value, first_computed_in[value])
            elif value in needed:
                plan.computed[loop].append(value)
    return plan


def _costly_values(loop: ir.ReductionLoop) -> list[ir.Value]:
    """Those that are worth keeping, counting all that the loop computes on the way to them."""
    costs: dict[ir.Value, int] = {}
    for value in loop.values:
        costs[value] = cost_of(value) + sum(costs.get(operand, 0) for operand in value.operands)
    return [value for value, cost in costs.items() if cost >= _WORTH_KEEPING]
