"""Arranges a kernel's stores into stages and loop nests.

A store that depends on reductions goes in a nest over the axes that they keep, the *rows*. Inside
it, each value has a *level*: how many reduction loops must end before it is known. Reductions and
stores of one level, over the same axes, share a loop. For a softmax:

    level 0    a loop for  peak = max(x)
    level 1    a loop for  total = sum(exp(x - peak))
    level 2    a loop for  out = exp(x - peak) * (1 / total)

What is the same all along a row, as `1 / total` is, is computed between the loops.
"""

from collections import defaultdict
from collections.abc import Sequence

from .. import ir
from ..ir import AxisSet, Value, Write
from ..ir.sizes import Shapes, product
from ..ir.walk import loads_under, reachable, reductions_under
from ..target import Target
from .affine import Unfusable, numbered
from .partials import choose_partials, split_into_partials, workers_for

Stages = list[list[ir.LoopNest]]
Scratches = dict[ir.Buffer, ir.Size]  # The buffers of partial results, with the elements of each.
_Placed = tuple[Write, AxisSet | None]  # A write, with the axes of its nest if they are decided.


def arrange(stores: list[ir.Store], target: Target, shapes: Shapes) -> tuple[Stages, Scratches]:
    """The nests that make `stores`, and the buffers that they need for partial results."""
    loaded = {load.buffer for load in loads_under(store.value for store in stores)}
    updates = [store for store in stores if store.buffer in loaded]
    stores = [store for store in stores if not _rewrites_what_is_there(store)]

    first_stage: list[_Placed] = []
    scratch: Scratches = {}
    workers: dict[AxisSet, int] = {}
    partials = choose_partials(stores, target, shapes)
    for reduction, rows in partials.items():
        workers[rows] = workers_for(rows, target, shapes)
        accumulate = split_into_partials(reduction, rows, workers[rows], shapes)
        scratch[accumulate.buffer] = product([workers[rows], accumulate.worker_stride])
        first_stage.append((accumulate, rows))

    second_stage: list[_Placed] = []
    for store in stores:
        if any(reduction in partials for reduction in reductions_under([store.value])):
            second_stage.append((store, None))
        else:
            first_stage.append((store, None))

    stages = [
        _stage_of(placed, loaded, workers) for placed in (first_stage, second_stage) if placed
    ]
    if updates:
        _require_safe_in_place(updates, [nest for stage in stages for nest in stage])
    return stages, scratch


def _stage_of(
    placed: Sequence[_Placed], loaded: set[ir.Buffer], workers: dict[AxisSet, int]
) -> list[ir.LoopNest]:
    stage = []
    for rows, writes in _share_nests(placed).items():
        nest = nest_of(rows, writes, loaded)
        if nest.accumulates():
            nest.workers = workers[rows]
        stage.append(nest)
    return stage


def _rewrites_what_is_there(store: ir.Store) -> bool:
    """Whether it stores what it has just loaded, as the pieces outside an updated slice do."""
    value = store.value
    return isinstance(value, ir.Load) and value.buffer is store.buffer and value.at == store.at


def _share_nests(placed: Sequence[_Placed]) -> dict[AxisSet, list[Write]]:
    """The writes of each nest, by the nest's axes."""
    nests: dict[AxisSet, list[Write]] = defaultdict(list)
    covering: dict[AxisSet, AxisSet] = {}  # The nest that, with one of its loops, has these axes.
    unconstrained = []
    for write, rows in placed:
        reductions = reductions_under([write.value])
        if rows is None and not reductions:
            unconstrained.append(write)
            continue
        if rows is None:
            rows = max((reduction.axes for reduction in reductions), key=len)
        for reduction in reductions:
            _require_row_reduction(reduction, rows)
            covering.setdefault(rows | reduction.over, rows)
        covering.setdefault(rows | write.at.axes, rows)
        nests[rows].append(write)

    # A plain store joins a nest that visits its elements anyway, and else gets its own.
    for write in unconstrained:
        rows = covering.get(write.at.axes, write.at.axes)
        nests[rows].append(write)
    return nests


def _require_row_reduction(reduction: ir.Reduce, rows: AxisSet) -> None:
    """Raise Unfusable unless each row of a nest over `rows` can compute the reduction by itself."""
    if not reduction.axes <= rows or reduction.over & rows:
        raise Unfusable("it needs the finished result of a reduction along other axes")
    # Repeating a reduction is left to the cost model only where its cost is certain.
    repeats_are_dynamic = any(not isinstance(axis.size, int) for axis in rows - reduction.axes)
    if repeats_are_dynamic and loads_under([reduction]):
        raise Unfusable("a reduction would be repeated for every row")


def nest_of(rows: AxisSet, writes: list[Write], loaded: set[ir.Buffer]) -> ir.LoopNest:
    """The nest over `rows` that makes `writes`. `loaded` has the buffers that the kernel reads."""
    outer_writes = [write for write in writes if write.at.axes <= rows]

    body: dict[Value | ir.ReductionLoop, None] = {}  # An ordered set.
    for loop in _loops_by_level(rows, writes, loaded):
        for value in _computed_for(loop.roots()):
            if value.axes <= rows:  # It is the same all along the loop, and so goes before it.
                body[value] = None
            else:
                loop.values.append(value)
        body[loop] = None
    for value in _computed_for([write.value for write in outer_writes]):
        if value.axes <= rows:
            body[value] = None
    return ir.LoopNest(numbered(rows), list(body), outer_writes)


def _loops_by_level(
    rows: AxisSet, writes: list[Write], loaded: set[ir.Buffer]
) -> list[ir.ReductionLoop]:
    """The nest's loops in order, with their reductions and writes, but as yet no values."""
    loops: dict[tuple[int, AxisSet], ir.ReductionLoop] = {}  # By level and axes.

    def loop_at(level: int, axes: AxisSet) -> ir.ReductionLoop:
        if (level, axes) not in loops:
            loops[level, axes] = ir.ReductionLoop(numbered(axes), [], [], [])
        return loops[level, axes]

    levels: dict[Value, int] = {}
    for value in reachable(write.value for write in writes):
        levels[value] = max((levels[operand] for operand in value.operands), default=0)
        if isinstance(value, ir.Reduce):
            loop_at(levels[value], value.over).reductions.append(value)
            levels[value] += 1

    for write in writes:
        loop_axes = write.at.axes - rows
        if loop_axes:
            # An update in place waits until no loop is left to read the old value.
            level = max(levels.values()) if write.buffer in loaded else levels[write.value]
            loop_at(level, loop_axes).writes.append(write)
    in_order = sorted(loops, key=lambda level_and_axes: level_and_axes[0])
    return [loops[key] for key in in_order]


def _computed_for(roots: list[Value]) -> list[Value]:
    """What must be computed to get `roots`, when the results of reductions are known."""
    needed = reachable(roots, descend=lambda value: not isinstance(value, ir.Reduce))
    return [value for value in needed if not isinstance(value, ir.Reduce)]


def _require_safe_in_place(updates: list[ir.Store], nests: list[ir.LoopNest]) -> None:
    """Each read of an updated buffer must be of the element that the same iteration then writes."""
    updated = {store.buffer for store in updates}
    untouched = {(store.buffer, store.at) for store in updates if _rewrites_what_is_there(store)}
    for nest in nests:
        allowed = untouched | {(write.buffer, write.at) for write in nest.all_writes()}
        for load in nest.loads():
            if load.buffer in updated and (load.buffer, load.at) not in allowed:
                why = "an update in place would overwrite elements that are still to be read"
                raise Unfusable(why)
