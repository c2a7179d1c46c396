"""Arranges stores into loop nests, and splits off the reductions that need partial results."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from .. import ir
from ..ir import Value, Write
from ..ir.sizes import Shapes, product
from ..target import Target
from .affine import Unfusable, along, combine, flatten, numbered
from .layout import densest, memory_order

AxisSet = frozenset[ir.Axis]
Stages = list[list[ir.Nest]]
Scratches = dict[ir.Buffer, ir.Size]  # The elements of each.
_Partials = dict[ir.Reduce, AxisSet]
_ROWS_WORTH_STREAMING = 256
_DYNAMIC_ROWS = 1024  # What to plan for when the first call's rows say little about later ones.


def arrange(stores: list[ir.Store], target: Target, shapes: Shapes) -> tuple[Stages, Scratches]:
    stages, scratch = Stages(), Scratches()
    loaded = {v.buffer for v in reachable(s.value for s in stores) if isinstance(v, ir.Load)}
    in_place = [store for store in stores if store.buffer in loaded]
    stores = [store for store in stores if not _rewrites_what_is_there(store)]

    first: list[tuple[Write, AxisSet | None]] = []
    workers: dict[AxisSet, int] = {}
    partials = _choose_partials(stores, target, shapes)
    for reduction, rows in partials.items():
        static = all(isinstance(axis.size, int) for axis in rows)
        workers[rows] = target.workers(max(shapes.points(rows), 0 if static else _DYNAMIC_ROWS))
        accumulate = _defer(reduction, rows, workers[rows], shapes)
        scratch[accumulate.buffer] = product([workers[rows], accumulate.worker_stride])
        first.append((accumulate, rows))
    second: list[tuple[Write, AxisSet | None]] = []
    for store in stores:
        is_late = any(reduction in partials for reduction in reductions_under([store.value]))
        (second if is_late else first).append((store, None))

    for writes in filter(None, (first, second)):
        nests = [nest_of(axes, own, loaded) for axes, own in _share_nests(writes).items()]
        for nest in nests:
            if nest.accumulates():
                nest.workers = workers[frozenset(nest.axes)]
        stages.append(nests)
    _require_safe_in_place(in_place, [nest for stage in stages for nest in stage])
    return stages, scratch


def reachable(roots: Iterable[Value], descend: Callable[..., bool] = lambda _: True) -> list[Value]:
    """The values under `roots`, operands first."""
    done: dict[Value, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        value, is_ready = pending.pop()
        if is_ready:
            done[value] = None
        elif value not in done:
            pending.append((value, True))
            if descend(value):
                pending += [(operand, False) for operand in reversed(value.operands)]
    return list(done)


def reductions_under(roots: Iterable[Value]) -> list[ir.Reduce]:
    return [value for value in reachable(roots) if isinstance(value, ir.Reduce)]


def _loads(root: Value) -> list[ir.Load]:
    return [value for value in reachable([root]) if isinstance(value, ir.Load)]


def _rewrites_what_is_there(store: ir.Store) -> bool:
    value = store.value
    return isinstance(value, ir.Load) and value.buffer is store.buffer and value.at == store.at


def _choose_partials(stores: list[ir.Store], target: Target, shapes: Shapes) -> _Partials:
    """The reductions to accumulate, each with the axes of the nest that does so."""
    if not (reductions := reductions_under(store.value for store in stores)):
        return {}
    needed_early = set(reductions_under(reduction.operands[0] for reduction in reductions))
    for store in stores:
        needed_early.update(r for r in reductions_under([store.value]) if r.axes != store.at.axes)
    final = [reduction for reduction in reductions if reduction not in needed_early]
    along_rows = [r for r in final if densest(_loads(r), shapes) in r.over]
    leaders = [r for r in reductions if r in needed_early] + along_rows
    main_rows = next((reduction.axes for reduction in leaders if reduction.axes), None)

    partials = {}
    for reduction in final:
        if beneath := reductions_under(reduction.operands):
            options = [max((inner.axes for inner in beneath), key=len)]
        else:
            options = [main_rows] if main_rows else []
            if _wants_partials(reduction, reduction in along_rows, target, shapes):
                options.append(reduction.over)
        for rows in options:
            if rows and (rows == reduction.over or (rows < reduction.over and not reduction.axes)):
                partials[reduction] = rows
                break
    return partials


def _wants_partials(reduction: ir.Reduce, along_rows: bool, target: Target, shapes: Shapes) -> bool:
    results, rows = shapes.points(reduction.axes), shapes.points(reduction.over)
    if not along_rows and not target.stages_are_launches and rows >= _ROWS_WORTH_STREAMING:
        return True  # Reading whole rows beats walking down columns.
    if not reduction.axes and not all(isinstance(axis.size, int) for axis in reduction.over):
        return True
    too_few = results < target.cores * (1 if along_rows else 8)
    time_on_one_core = 4 * rows * (1 if along_rows else min(results, 8)) * target.cores
    return too_few and rows > results and time_on_one_core > 4 * target.launch_bytes


def _defer(reduction: ir.Reduce, rows: AxisSet, workers: int, shapes: Shapes) -> ir.Accumulate:
    """Turn `reduction` into one over partial results, and return what accumulates those."""
    value, dtype = reduction.operands[0], reduction.dtype
    if within_row := reduction.over - rows:
        value = ir.Reduce(dtype, value.axes - within_row, (value,), reduction.op, within_row)
    kept = memory_order(reduction.axes, _loads(value), shapes)
    at = flatten([along(axis) for axis in kept], [axis.size for axis in kept])
    buffer, stride = ir.Buffer("", dtype), product(axis.size for axis in kept)
    worker = ir.Axis(-workers, workers)
    partial = combine([(along(worker), stride), (at, 1)])
    reduction.operands = (ir.Load(dtype, partial.axes, (), buffer, partial),)
    reduction.over = frozenset([worker])
    return ir.Accumulate(buffer, at, value, reduction.op, stride)


def _share_nests(writes: Sequence[tuple[Write, AxisSet | None]]) -> dict[AxisSet, list[Write]]:
    nests: dict[AxisSet, list[Write]] = defaultdict(list)
    extents: dict[AxisSet, AxisSet] = {}  # The nest that already loops over these axes.
    unconstrained = []
    for write, rows in writes:
        reductions = reductions_under([write.value])
        if rows is None and not reductions:
            unconstrained.append(write)
            continue
        rows = max((r.axes for r in reductions), key=len) if rows is None else rows
        for reduction in reductions:
            _require_row_reduction(reduction, rows)
            extents.setdefault(rows | reduction.over, rows)
        extents.setdefault(rows | write.at.axes, rows)
        nests[rows].append(write)
    for write in unconstrained:
        nests[extents.get(write.at.axes, write.at.axes)].append(write)
    return nests


def _require_row_reduction(reduction: ir.Reduce, rows: AxisSet) -> None:
    if not reduction.axes <= rows or reduction.over & rows:
        raise Unfusable("it needs the finished result of a reduction along other axes")
    # Repeating a reduction is left to the cost model only where its cost is certain.
    if _loads(reduction) and any(not isinstance(a.size, int) for a in rows - reduction.axes):
        raise Unfusable("a reduction would be repeated for every row")


def nest_of(rows: AxisSet, writes: list[Write], loaded: set[ir.Buffer]) -> ir.Nest:
    level: dict[Value, int] = {}  # How many sweeps must end before a value is known.
    reductions: dict[tuple[int, AxisSet], list[ir.Reduce]] = defaultdict(list)
    for value in reachable(write.value for write in writes):
        level[value] = max((level[operand] for operand in value.operands), default=0)
        if isinstance(value, ir.Reduce):
            reductions[level[value], value.over].append(value)
            level[value] += 1
    inner_writes: dict[tuple[int, AxisSet], list[Write]] = defaultdict(list)
    for write in writes:
        if axes := write.at.axes - rows:
            # An update in place waits until no sweep is left to read the old value.
            when = max(level.values()) if write.buffer in loaded else level[write.value]
            inner_writes[when, axes].append(write)

    body: dict[Value | ir.Sweep, None] = {}

    def hoist(roots: list[Value]) -> list[Value]:
        needed = reachable(roots, lambda value: not isinstance(value, ir.Reduce))
        needed = [value for value in needed if not isinstance(value, ir.Reduce)]
        body.update((value, None) for value in needed if value.axes <= rows)
        return [value for value in needed if not value.axes <= rows]

    for key in sorted({**reductions, **inner_writes}, key=lambda key: key[0]):
        roots = [r.operands[0] for r in reductions[key]] + [w.value for w in inner_writes[key]]
        values = hoist(roots)
        body[ir.Sweep(numbered(key[1]), values, reductions[key], inner_writes[key])] = None
    outer_writes = [write for write in writes if write.at.axes <= rows]
    hoist([write.value for write in outer_writes])
    return ir.Nest(numbered(rows), list(body), outer_writes)


def _require_safe_in_place(updates: list[ir.Store], nests: list[ir.Nest]) -> None:
    """Each read of an updated buffer must be of the cell that the same iteration then writes."""
    updated = {store.buffer for store in updates}
    untouched = {(s.buffer, s.at) for s in updates if _rewrites_what_is_there(s)}
    for nest in nests if updates else ():
        allowed = untouched | {(write.buffer, write.at) for write in nest.all_writes()}
        if any(x.buffer in updated and (x.buffer, x.at) not in allowed for x in nest.loads()):
            raise Unfusable("an update in place would overwrite cells that are still to be read")
