"""Splits off the reductions that run across a nest's parallel axes.

A norm's backward needs a sum along each row for the input's gradient, and a sum down each column
for the weight's. To read the data once, one nest over the rows must do both. So the column sum is
*accumulated*: each of a fixed number of workers sums its own rows into a partial result, and a
second stage adds those up.

    stage 1    for each row i of worker w:    partial[w, j] += x[i, j]
    stage 2    for each column j:             out[j] = sum(partial[w, j] over w)

The same is done for a sum with too few results to occupy the cores. There are no atomics, so the
bits do not depend on which worker finishes first.
"""

from collections.abc import Iterator

from .. import ir
from ..ir import AxisSet
from ..ir.sizes import Shapes, product
from ..ir.walk import loads_under, reductions_under
from ..target import Target
from .affine import along, combine, flatten
from .cost import VECTOR_LANES
from .layout import densest, memory_order

_ROWS_WORTH_STREAMING = 256  # On the host, a column this long is summed by reading whole rows.
_DYNAMIC_ROWS = 1024  # What to plan for when the first call's rows say little about later ones.
_LAUNCHES_WORTH_SHARING = 4  # Work that takes one core longer than this pays for a second stage.


def choose_partials(
    stores: list[ir.Store], target: Target, shapes: Shapes
) -> dict[ir.Reduce, AxisSet]:
    """The reductions to accumulate, each with the axes of the nest that does so."""
    reductions = reductions_under(store.value for store in stores)
    if not reductions:
        return {}
    needed_early = _needed_in_first_stage(reductions, stores)
    can_wait = [total for total in reductions if total not in needed_early]
    along_rows = [total for total in can_wait if _runs_along_dense_axis(total, shapes)]

    # The nest that the kernel has in any case, in which others can be accumulated for nothing.
    row_reductions = [total for total in reductions if total in needed_early] + along_rows
    main_rows = next((total.axes for total in row_reductions if total.axes), None)

    def nests_to_try(total: ir.Reduce) -> Iterator[AxisSet]:
        inner_reductions = reductions_under(total.operands)
        if inner_reductions:  # It can only be in their nest.
            yield max((inner.axes for inner in inner_reductions), key=len)
            return
        if main_rows:
            yield main_rows
        if _pays_by_itself(total, total in along_rows, target, shapes):
            yield total.over

    partials = {}
    for total in can_wait:
        for rows in nests_to_try(total):
            if _can_accumulate(total, rows):
                partials[total] = rows
                break
    return partials


def _needed_in_first_stage(reductions: list[ir.Reduce], stores: list[ir.Store]) -> set[ir.Reduce]:
    """The reductions whose results another reduction needs, or a store broadcasts."""
    needed = set(reductions_under(total.operands[0] for total in reductions))
    for store in stores:
        for total in reductions_under([store.value]):
            if total.axes != store.at.axes:
                needed.add(total)
    return needed


def _runs_along_dense_axis(total: ir.Reduce, shapes: Shapes) -> bool:
    return densest(loads_under([total]), shapes) in total.over


def _can_accumulate(total: ir.Reduce, rows: AxisSet) -> bool:
    """Whether it is over just these rows, or is a full reduction over them and more."""
    if not rows:
        return False
    return rows == total.over or (rows < total.over and not total.axes)


def _pays_by_itself(total: ir.Reduce, is_along_rows: bool, target: Target, shapes: Shapes) -> bool:
    """Whether to accumulate a reduction even in a nest of its own."""
    results = shapes.points(total.axes)
    length = shapes.points(total.over)
    if not is_along_rows and not target.stages_are_launches and length >= _ROWS_WORTH_STREAMING:
        return True  # Reading whole rows beats walking down columns.
    if not total.axes and not _is_static(total.over):
        return True  # A later call may be far larger, and one core would have it all.

    # A core takes one row at a time, or one vector of columns.
    leaves_cores_idle = results < target.cores * (1 if is_along_rows else VECTOR_LANES)
    width = 1 if is_along_rows else min(results, VECTOR_LANES)
    # In bytes of traffic, of which one core moves only its share in a given time.
    time_on_one_core = ir.ITEM_BYTES["float32"] * length * width * target.cores
    is_long = time_on_one_core > _LAUNCHES_WORTH_SHARING * target.launch_bytes
    return leaves_cores_idle and length > results and is_long


def workers_for(rows: AxisSet, target: Target, shapes: Shapes) -> int:
    """How many workers share a nest over `rows`. The number is fixed when the kernel is made."""
    count = shapes.points(rows)
    if not _is_static(rows):
        count = max(count, _DYNAMIC_ROWS)
    return target.workers(count)


def _is_static(axes: AxisSet) -> bool:
    return all(isinstance(axis.size, int) for axis in axes)


def split_into_partials(
    total: ir.Reduce, rows: AxisSet, workers: int, shapes: Shapes
) -> ir.Accumulate:
    """Change `total` into a reduction over partial results, and return what accumulates those."""
    (value,) = total.operands
    within_row = total.over - rows
    if within_row:  # As for `x.sum()` in a nest over the rows: each row is first summed by itself.
        value = ir.Reduce(total.dtype, value.axes - within_row, (value,), total.op, within_row)

    kept = memory_order(total.axes, loads_under([value]), shapes)
    sizes = [axis.size for axis in kept]
    at = flatten([along(axis) for axis in kept], sizes)
    worker_stride = product(sizes)
    buffer = ir.Buffer("", total.dtype)

    worker = ir.Axis(-workers, workers)  # Numbered so as to come before every other axis.
    partial = combine([(along(worker), worker_stride), (at, 1)])
    total.operands = (ir.Load(total.dtype, partial.axes, (), buffer, partial),)
    total.over = frozenset([worker])
    return ir.Accumulate(buffer, at, value, total.op, worker_stride)
