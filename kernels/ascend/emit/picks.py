"""Takes the test against a label out of the loops over a long row.

Lowering spells `x[label]` as `sum(where(position == label, x, 0))`, which costs a comparison and a
select for every class. The test holds for one element at most. So the row is computed as if it
held for none, and the label's own element is then dealt with alone. Such a sum becomes one
`PickedLoad`, and a store that depends on the test is followed by one `PatchStore`:

    out[i] = p[i] - where(i == label, 1, 0)      ->      out[i] = p[i]
                                                         out[label] = p[label] - 1
"""

from typing import NamedTuple

from ...ir import Affine, Apply, Axis, Constant, Index, Load, LoopNest, Reduce, Store, Value
from ...ir.walk import reductions_under
from ...schedule.affine import without
from ...schedule.algebra import is_op, is_zero
from . import forms
from .forms import PatchStore, PickedLoad, applied, constant, on_new_operands


class _LabelTest(NamedTuple):
    """`test` is `first + position == label`."""

    test: Value
    first: int
    label: Value


class _CannotPick(Exception):
    pass


def with_picks(nest: LoopNest, row: Axis) -> LoopNest:
    """`nest` with no test against a label along `row`. Or `nest` itself, if that cannot be."""
    tests = (_label_test(value, row) for value in nest.all_values())
    found = next(filter(None, tests), None)
    if found is None:
        return nest
    if any(row in loop.axes and len(loop.axes) > 1 for loop in nest.reduction_loops):
        return nest
    try:
        new = _Picker(row, found).rewrite(nest)
    except _CannotPick:
        return nest
    has_row_loop = any(row in loop.axes for loop in new.reduction_loops)
    return new if has_row_loop else nest


def _label_test(value: Value, row: Axis) -> _LabelTest | None:
    if not is_op(value, "eq"):
        return None
    for index, label in (value.operands, value.operands[::-1]):
        if not isinstance(index, Index) or index.dtype != "int32" or index.at.terms != ((row, 1),):
            continue
        if row in label.axes or reductions_under([label]):
            continue
        if isinstance(index.at.offset, int):
            return _LabelTest(value, index.at.offset, label)
        return None
    return None


class _Picker:
    """Makes two copies of each value: where the test fails, and at the label's element."""

    def __init__(self, row: Axis, found: _LabelTest) -> None:
        self._row = row
        self._found = found
        # A label outside the row picks an element at which the test fails, and so changes nothing.
        in_row = applied("sub", found.label, found.first)
        self._position = applied("minimum", applied("maximum", in_row, 0), row.size - 1)
        self._elsewhere: dict[Value, Value] = {}
        self._at_label: dict[Value, Value] = {}
        self._affected = {found.test}  # The values along the row that depend on the test.

    def rewrite(self, nest: LoopNest) -> LoopNest:
        row = self._row
        for value in forms.values_written_by(nest):
            is_affected = any(operand in self._affected for operand in value.operands)
            self._elsewhere[value] = self._value_elsewhere(value, is_affected)
            self._at_label[value] = self._value_at_label(value)
            if is_affected and row in value.axes:
                self._affected.add(value)

        writes = forms.writes_of_new_values(nest.all_writes(), self._elsewhere)
        loaded = {load.buffer for load in nest.loads()}
        for write in nest.all_writes():
            if write.value not in self._affected:
                continue
            # After an update in place, the old element would be gone.
            if not isinstance(write, Store) or write.buffer in loaded:
                raise _CannotPick
            patch = PatchStore(
                buffer=write.buffer,
                at=without(write.at, row),
                value=self._at_label[write.value],
                position=self._position,
                step=write.at.stride(row),
            )
            writes.append(patch)
        other_axes = [axis for axis in nest.axes if axis is not row]
        return forms.rebuilt_nest(nest, other_axes, writes, lane=row)

    def _value_elsewhere(self, value: Value, is_affected: bool) -> Value:
        if value is self._found.test:
            return constant(False, "bool")
        if isinstance(value, Reduce) and is_affected:
            (term,) = value.operands
            if value.op != "sum" or not is_zero(self._elsewhere[term]):
                raise _CannotPick
            return self._at_label[term]  # The only term that is not 0.
        copy = on_new_operands(value, self._elsewhere)
        return _without_zeros(copy) if is_affected else copy

    def _value_at_label(self, value: Value) -> Value:
        row = self._row
        if row not in value.axes:
            return self._elsewhere[value]
        if isinstance(value, Load):
            at = without(value.at, row)
            axes = at.axes | self._found.label.axes
            return PickedLoad(
                value.dtype, axes, (self._position,), value.buffer, at, value.at.stride(row)
            )
        if isinstance(value, Index):
            if value.dtype != "int32" or value.at != Affine(self._found.first, ((row, 1),)):
                raise _CannotPick
            return applied("add", self._position, self._found.first)
        return on_new_operands(value, self._at_label)


def _without_zeros(value: Value) -> Value:
    """`value`, simplified now that an operand may have become False or 0."""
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
            # Negate the factor that has fewer elements.
            smaller, larger = sorted(factors, key=lambda factor: len(factor.axes))
            return applied("mul", larger, applied("neg", smaller))
    return value
