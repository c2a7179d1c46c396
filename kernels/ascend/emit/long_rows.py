"""Rewrites for rows that are too long for the buffer, or too few to keep every core busy."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

from ... import ir
from ...ir import Affine, Apply, Axis, Constant, Index, Load, Nest, Reduce, Store, Value
from ...ir.ops import REDUCTIONS
from ...schedule.affine import along, flatten, shift, substitute, without
from ...schedule.algebra import is_op, is_zero
from ...schedule.nests import reachable, reductions_under
from . import forms
from .forms import Part, Peak, Piece, applied, bounded, constant, moved, renested, with_operands
from .tile import Tiling

_Spares = Mapping[str, ir.Spare]  # By type.
_Shared = tuple[list[Nest], int]


def in_pieces(nest: Nest, row: Axis, length: int) -> Nest:
    """The sweeps along `row` unrolled, so that only what a later sweep needs is a whole row."""
    starts = range(0, row.size, length)
    pieces = [Piece(row.number, min(length, row.size - start)) for start in starts]

    def place(at: Affine, n: int) -> Affine:
        return substitute(at, row, shift(along(pieces[n]), starts[n]))

    def copy(value: Value, n: int) -> Value:
        if isinstance(value, Load | Index) and row in value.axes:
            at = place(value.at, n)
            return dataclasses.replace(value, axes=at.axes, at=at)
        if isinstance(value, Reduce) and row in value.over:
            value = dataclasses.replace(value, over=frozenset([pieces[n]]))
        return with_operands(value, [copies[x][n] for x in value.operands])

    copies: dict[Value, list[Value]] = {}
    for value in reachable(write.value for write in nest.all_writes()):
        if isinstance(value, Reduce):
            join = functools.partial(applied, REDUCTIONS[value.op].combine)
            total = functools.reduce(join, [copy(value, n) for n in range(len(pieces))])
            copies[value] = [total] * len(pieces)
        elif row in value.axes:
            copies[value] = [copy(value, n) for n in range(len(pieces))]
        else:
            copies[value] = [copy(value, 0)] * len(pieces)
    counts = {write: len(pieces) if row in write.at.axes else 1 for write in nest.all_writes()}
    each = ((write, n) for write, count in counts.items() for n in range(count))
    writes = [dataclasses.replace(w, at=place(w.at, n), value=copies[w.value][n]) for w, n in each]
    return renested(nest, nest.axes, writes, pieces[0])


def in_one_pass(nest: Nest) -> Nest:
    """Each `sum(exp(x - c) * y)` whose `c` comes from `max(x)`, found in that maximum's sweep."""
    new: dict[Value, Value] = {}
    peaks: dict[Reduce, Peak] = {}
    for value in reachable(write.value for write in nest.all_writes()):
        total = new[value] = with_operands(value, [new[x] for x in value.operands])
        if isinstance(total, Reduce) and (found := _exponential_sum(total)):
            largest, x, centre, weights = found
            peak = peaks.setdefault(largest, Peak(x.dtype, x.axes, (x,), largest))
            term = applied("exp", applied("sub", x, peak))
            term = applied("mul", term, *weights) if weights else term
            early = forms.Rescaled(total.dtype, total.axes, (term,), "sum", total.over, largest)
            factor = applied("exp", applied("sub", bounded(largest), centre))
            new[value] = applied("mul", factor, early)
    writes = [moved(write, new) for write in nest.all_writes()]
    return renested(nest, nest.axes, writes, nest.lane) if peaks else nest


def _exponential_sum(total: Reduce) -> tuple[Reduce, Value, Value, list[Value]] | None:
    (term,) = total.operands
    factors = term.operands if is_op(term, "mul") else (term,)
    for n, factor in enumerate(factors if total.op == "sum" else ()):
        if not (is_op(factor, "exp") and is_op(factor.operands[0], "sub")):
            continue
        (x, centre), weights = factor.operands[0].operands, [*factors[:n], *factors[n + 1 :]]
        if centre.axes & total.over or set(reductions_under(weights)) - set(reductions_under([x])):
            continue
        for largest in reductions_under([centre]):
            if (largest.op, largest.operands, largest.over) == ("max", (x,), total.over):
                return largest, x, centre, weights
    return None


def with_picks(nest: Nest, row: Axis) -> Nest:
    """`where(position == label, ...)` as the row without the label, and then the label's cell."""
    tests = [(value, found) for value in nest.all_values() if (found := _label_test(value, row))]
    if not tests or any(row in sweep.axes and len(sweep.axes) > 1 for sweep in nest.sweeps):
        return nest
    test, (first, label) = tests[0]
    # A label outside the row picks a cell at which the test fails, and so changes nothing.
    position = applied("minimum", applied("maximum", applied("sub", label, first), 0), row.size - 1)
    plain: dict[Value, Value] = {}
    picked: dict[Value, Value] = {}
    affected = {test}
    for value in reachable(write.value for write in nest.all_writes()):
        is_affected = value is test or any(x in affected for x in value.operands)
        if value is test:
            plain[value] = constant(False, "bool")
        elif isinstance(value, Reduce) and is_affected:
            if value.op != "sum" or not is_zero(plain[value.operands[0]]):
                return nest
            plain[value] = picked[value.operands[0]]
        else:
            plain[value] = with_operands(value, [plain[x] for x in value.operands])
            plain[value] = _without_zeros(plain[value]) if is_affected else plain[value]
        if row not in value.axes:
            picked[value] = plain[value]
        elif isinstance(value, Load):
            at, step = without(value.at, row), value.at.stride(row)
            axes = at.axes | label.axes
            picked[value] = forms.Picked(value.dtype, axes, (position,), value.buffer, at, step)
        elif isinstance(value, Index):
            if value.dtype != "int32" or value.at != Affine(first, ((row, 1),)):
                return nest
            picked[value] = applied("add", position, first)
        else:
            picked[value] = with_operands(value, [picked[x] for x in value.operands])
        if is_affected and row in value.axes:
            affected.add(value)

    writes = [moved(write, plain) for write in nest.all_writes()]
    for write in nest.all_writes():
        if write.value in affected:
            if not isinstance(write, Store) or any(x.buffer is write.buffer for x in nest.loads()):
                return nest
            at, step = without(write.at, row), write.at.stride(row)
            writes.append(forms.Patch(write.buffer, at, picked[write.value], position, step))
    new = renested(nest, [axis for axis in nest.axes if axis is not row], writes, row)
    return new if any(row in sweep.axes for sweep in new.sweeps) else nest


def _label_test(value: Value, row: Axis) -> tuple[int, Value] | None:
    """The row's first position and the label, if `value` tests a position against a label."""
    pairs = (value.operands, value.operands[::-1]) if is_op(value, "eq") else ()
    for index, label in pairs:
        fits = index.dtype == "int32" and row not in label.axes and not reductions_under([label])
        if isinstance(index, Index) and index.at.terms == ((row, 1),) and fits:
            return (index.at.offset, label) if isinstance(index.at.offset, int) else None
    return None


def _without_zeros(value: Value) -> Value:
    match value:
        case Apply(op="where", operands=(Constant(number=False), _, otherwise)):
            return otherwise
        case Apply(op="cast" | "round_float16" | "round_bfloat16", operands=(Constant(number=0),)):
            return constant(0.0 if value.dtype == "float32" else 0, value.dtype)
        case Apply(op="add" | "sub", operands=(x, Constant(number=0))):
            return x
        case Apply(op="add", operands=(Constant(number=0), x)):
            return x
        case Apply(op="sub", operands=(Constant(number=0), Apply(op="mul", operands=factors))):
            smaller, larger = sorted(factors, key=lambda factor: len(factor.axes))
            return applied("mul", larger, applied("neg", smaller))
    return value


def in_parts(nest: Nest, tiling: Tiling, count: int, spares: _Spares, first: int) -> _Shared | None:
    """Shares each row between `count` cores, with a nest for each pass, which is a launch.

    Also gives where the partial results that start at `first` end.
    """
    part, gathered = Part(-1, count), Axis(-2, count)
    # Whichever the next launch reads along is dense.
    layout = [part, *nest.axes] if nest.lane in nest.axes else [*nest.axes, part]
    extents = [count if axis is part else tiling.extents[axis] for axis in layout]
    cell = flatten([along(axis) for axis in layout], extents)
    places: dict[Reduce, Affine] = {}
    for total in (total for sweep in nest.sweeps for total in sweep.reductions):
        places[total] = shift(cell, first)
        first += math.prod(extents)
    if first > ir.SPARE_ELEMENTS or any(total.dtype not in spares for total in places):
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
        new = forms.rewritten((write.value for write in own), finished.get)
        launch = renested(nest, (*nest.axes, part), [moved(w, new) for w in own], nest.lane)
        launch.body = [_dealt(step, part, gathered, tiling) for step in launch.body]
        launches.append(launch)
        for total in sorted(totals, key=lambda total: isinstance(total, forms.Rescaled)):
            value = partials(total)
            if isinstance(total, forms.Rescaled):
                gap = applied("sub", bounded(partials(total.peak)), bounded(finished[total.peak]))
                value = applied("mul", value, applied("exp", gap))
            over = frozenset([gathered])
            finished[total] = Reduce(total.dtype, value.axes - over, (value,), total.op, over)
    if nest.writes:
        new = forms.rewritten((write.value for write in nest.writes), finished.get)
        lane = nest.lane if nest.lane in nest.axes else None
        launches.append(renested(nest, nest.axes, [moved(w, new) for w in nest.writes], lane))
    return launches, first


def _passes(nest: Nest) -> Iterator[list[ir.Sweep]]:
    """Runs of sweeps none of which needs the result of another."""
    sweeps: list[ir.Sweep] = []
    for sweep in nest.sweeps:
        roots = [*(r.operands[0] for r in sweep.reductions), *(w.value for w in sweep.writes)]
        if set(reductions_under(roots)) & {total for own in sweeps for total in own.reductions}:
            yield sweeps
            sweeps = []
        sweeps.append(sweep)
    yield sweeps


def _dealt(step: Value | ir.Sweep, part: Part, gathered: Axis, tiling: Tiling) -> Value | ir.Sweep:
    if not isinstance(step, ir.Sweep) or gathered in step.axes:
        return step
    dealt = max(step.axes, key=lambda axis: tiling.count([axis]))
    return forms.SharedSweep(step.axes, step.values, step.reductions, step.writes, part, dealt)
