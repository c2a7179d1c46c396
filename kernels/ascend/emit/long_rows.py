"""Rewrites for rows that are too long for the buffer. Each gives a new nest, or the same one."""

from __future__ import annotations

import dataclasses
import functools

from ...ir import Affine, Apply, Axis, Constant, Index, Load, Nest, Reduce, Store, Value
from ...ir.ops import REDUCTIONS
from ...schedule.affine import along, shift, substitute, without
from ...schedule.nests import reachable, reductions_under
from .forms import (
    Patch,
    Peak,
    Picked,
    Piece,
    Rescaled,
    Write,
    applied,
    bounded,
    moved,
    renested,
    with_operands,
)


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
    writes = [
        dataclasses.replace(write, at=place(write.at, n), value=copies[write.value][n])
        for write in nest.all_writes()
        for n in range(len(pieces) if row in write.at.axes else 1)
    ]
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
            early = Rescaled(total.dtype, total.axes, (term,), "sum", total.over, largest)
            factor = applied("exp", applied("sub", bounded(largest), centre))
            new[value] = applied("mul", factor, early)
    writes = [moved(write, new) for write in nest.all_writes()]
    return renested(nest, nest.axes, writes, nest.lane) if peaks else nest


def _exponential_sum(total: Reduce) -> tuple[Reduce, Value, Value, list[Value]] | None:
    (term,) = total.operands
    factors = term.operands if _is(term, "mul") else (term,)
    for n, factor in enumerate(factors if total.op == "sum" else ()):
        if not (_is(factor, "exp") and _is(factor.operands[0], "sub")):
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
            plain[value] = Constant("bool", frozenset(), (), False)
        elif isinstance(value, Reduce) and is_affected:
            if value.op != "sum" or not _is_zero(plain[value.operands[0]]):
                return nest
            plain[value] = picked[value.operands[0]]
        else:
            plain[value] = with_operands(value, [plain[x] for x in value.operands])
            plain[value] = _without_zeros(plain[value]) if is_affected else plain[value]
        if row not in value.axes:
            picked[value] = plain[value]
        elif isinstance(value, Load):
            at, step = without(value.at, row), value.at.stride(row)
            picked[value] = Picked(
                value.dtype, at.axes | label.axes, (position,), value.buffer, at, step
            )
        elif isinstance(value, Index):
            if value.dtype != "int32" or value.at != Affine(first, ((row, 1),)):
                return nest
            picked[value] = applied("add", position, first)
        else:
            picked[value] = with_operands(value, [picked[x] for x in value.operands])
        if is_affected and row in value.axes:
            affected.add(value)

    writes: list[Write] = [moved(write, plain) for write in nest.all_writes()]
    for write in nest.all_writes():
        if write.value in affected:
            if not isinstance(write, Store) or any(x.buffer is write.buffer for x in nest.loads()):
                return nest
            at, step = without(write.at, row), write.at.stride(row)
            writes.append(Patch(write.buffer, at, picked[write.value], position, step))
    rows = [axis for axis in nest.axes if axis is not row]
    new = renested(nest, rows, writes, row)
    return new if any(row in sweep.axes for sweep in new.sweeps) else nest


def _label_test(value: Value, row: Axis) -> tuple[int, Value] | None:
    """The row's first position and the label, if `value` tests a position against a label."""
    pairs = (value.operands, value.operands[::-1]) if _is(value, "eq") else ()
    for index, label in pairs:
        is_position = isinstance(index, Index) and index.at.terms == ((row, 1),)
        is_given = row not in label.axes and not reductions_under([label])
        if is_position and is_given and index.dtype == "int32":
            assert isinstance(index, Index)
            return (index.at.offset, label) if isinstance(index.at.offset, int) else None
    return None


def _without_zeros(value: Value) -> Value:
    match value:
        case Apply(op="where", operands=(Constant(number=False), _, otherwise)):
            return otherwise
        case Apply(op="cast" | "round_float16" | "round_bfloat16", operands=(Constant(number=0),)):
            return Constant(value.dtype, frozenset(), (), 0.0 if value.dtype == "float32" else 0)
        case Apply(op="add" | "sub", operands=(x, Constant(number=0))):
            return x
        case Apply(op="add", operands=(Constant(number=0), x)):
            return x
        case Apply(op="sub", operands=(Constant(number=0), Apply(op="mul", operands=factors))):
            smaller, larger = sorted(factors, key=lambda factor: len(factor.axes))
            return applied("mul", larger, applied("neg", smaller))
    return value


def _is(value: Value, op: str) -> bool:
    return isinstance(value, Apply) and value.op == op


def _is_zero(value: Value) -> bool:
    return isinstance(value, Constant) and value.number == 0
