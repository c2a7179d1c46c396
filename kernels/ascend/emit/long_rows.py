"""Two rewrites that save reading a row again when it is too long for the on-chip buffer.

`with_row_unrolled` gives each piece of the row its own loops. A piece's temporaries are freed
before the next begins, so a row may fit whole although one block of that length would not.

`with_online_softmax` finds `sum(exp(x - max(x)))` in the same loop as the maximum:

    for block in row:
        new_peak = max(peak, max(block))
        total = total * exp(peak - new_peak) + sum(exp(block - new_peak))
        peak = new_peak
"""

import dataclasses
import functools
from typing import NamedTuple

from ...ir import Affine, Axis, Index, Load, LoopNest, Reduce, Value, Write
from ...ir.ops import REDUCTIONS
from ...ir.walk import reductions_under
from ...schedule.affine import along, shift, substitute
from ...schedule.algebra import is_op
from . import forms
from .forms import RescaledSum, RowPiece, RunningMax, applied, made_finite, rebuilt_nest


def can_unroll(nest: LoopNest, row: Axis) -> bool:
    """Each piece gets an offset of its own, and a finished kernel cannot compute a symbolic one."""
    positions = [value.at for value in nest.all_values() if isinstance(value, Load | Index)]
    positions += [write.at for write in nest.all_writes()]
    along_row = [at for at in positions if row in at.axes]
    return all(isinstance(at.offset, int) and isinstance(at.stride(row), int) for at in along_row)


def with_row_unrolled(nest: LoopNest, row: Axis, length: int) -> LoopNest:
    """The loops along `row` unrolled, so that only what a later loop needs is a whole row."""
    starts = range(0, row.size, length)
    pieces = [RowPiece(row.number, min(length, row.size - start)) for start in starts]
    numbers = range(len(pieces))
    copies: dict[Value, list[Value]] = {}  # Of each value, for each piece.

    def place(at: Affine, number: int) -> Affine:
        return substitute(at, row, shift(along(pieces[number]), starts[number]))

    def copy(value: Value, number: int) -> Value:
        if isinstance(value, Load | Index) and row in value.axes:
            at = place(value.at, number)
            return dataclasses.replace(value, axes=at.axes, at=at)
        if isinstance(value, Reduce) and row in value.over:
            value = dataclasses.replace(value, over=frozenset([pieces[number]]))
        return forms.with_operands(value, [copies[operand][number] for operand in value.operands])

    for value in forms.values_written_by(nest):
        if isinstance(value, Reduce):
            combine = functools.partial(applied, REDUCTIONS[value.op].combine)
            total = functools.reduce(combine, [copy(value, number) for number in numbers])
            copies[value] = [total] * len(pieces)
        elif row in value.axes:
            copies[value] = [copy(value, number) for number in numbers]
        else:
            copies[value] = [copy(value, 0)] * len(pieces)

    writes: list[Write] = []
    for write in nest.all_writes():
        written_pieces = numbers if row in write.at.axes else [0]
        for number in written_pieces:
            at = place(write.at, number)
            writes.append(dataclasses.replace(write, at=at, value=copies[write.value][number]))
    return rebuilt_nest(nest, nest.axes, writes, lane=pieces[0])


class _ExponentialSum(NamedTuple):
    """`sum(exp(x - centre) * weight)`, where `centre` comes from `maximum`, which is `max(x)`."""

    x: Value
    centre: Value
    maximum: Reduce
    weight: Value | None


def with_online_softmax(nest: LoopNest) -> LoopNest:
    """`nest`, with each exponential sum found in the loop of its maximum. Or `nest` itself."""
    new: dict[Value, Value] = {}
    peaks: dict[Reduce, RunningMax] = {}
    for value in forms.values_written_by(nest):
        copy = forms.on_new_operands(value, new)
        if isinstance(copy, Reduce) and (found := _exponential_sum(copy)):
            x = found.x
            peak = peaks.setdefault(found.maximum, RunningMax(x.dtype, x.axes, (x,), found.maximum))
            copy = _online(copy, found, peak)
        new[value] = copy
    if not peaks:
        return nest
    return rebuilt_nest(
        nest, nest.axes, forms.writes_of_new_values(nest.all_writes(), new), nest.lane
    )


def _online(total: Reduce, found: _ExponentialSum, peak: RunningMax) -> Value:
    """`total`, as a sum against the running `peak` that is then moved to the wanted centre."""
    term = applied("exp", applied("sub", found.x, peak))
    if found.weight is not None:
        term = applied("mul", term, found.weight)
    against_peak = RescaledSum(total.dtype, total.axes, (term,), "sum", total.over, found.maximum)
    correction = applied("exp", applied("sub", made_finite(found.maximum), found.centre))
    return applied("mul", correction, against_peak)


def _exponential_sum(total: Reduce) -> _ExponentialSum | None:
    if total.op != "sum":
        return None
    (term,) = total.operands
    # The ways in which the term might be an exponential times a weight.
    readings: list[tuple[Value, Value | None]] = [(term, None)]
    if is_op(term, "mul"):
        left, right = term.operands
        readings = [(left, right), (right, left)]

    for exponential, weight in readings:
        if not (is_op(exponential, "exp") and is_op(exponential.operands[0], "sub")):
            continue
        x, centre = exponential.operands[0].operands
        if centre.axes & total.over:
            continue
        # The weight must be known as early as `x` is.
        if weight and not set(reductions_under([weight])) <= set(reductions_under([x])):
            continue
        for maximum in reductions_under([centre]):
            if maximum.op == "max" and maximum.operands == (x,) and maximum.over == total.over:
                return _ExponentialSum(x, centre, maximum, weight)
    return None
