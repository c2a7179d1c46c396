"""Evaluates tensor expressions at affine indices, giving a kernel's values and stores.

Each output is given an axis for each dimension, and its expression is evaluated at that index.
Views and reshapes only change the index on its way down, so they leave nothing behind but the
address of a load. For `x.t().exp()`, with `x` of shape [3, 4]:

    exp(transpose(x)) at (i0, i1)  =  exp(x at (i1, i0))  =  exp(load x[4 * i1 + i0])

Sometimes the next index would not be affine, and `affine` asks for other axes:

- To *refine* an axis is to split it in two everywhere, so the whole evaluation starts again.
  `x.t().reshape(12)` at `i < 12` would load `x[4 * (i % 3) + i // 3]`. The next attempt has
  `i = 3 * outer + inner`, and loads `x[4 * inner + outer]`.
- To *cut* an axis is to give each of its pieces a loop, so only the store or the reduction that
  runs over that axis starts again, once for each piece. `cat([a, b])`, of 5 and 7 elements, becomes
  `out[i] = a[i]` for `i < 5`, and `out[j + 5] = b[j]` for `j < 7`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .. import ir
from ..ir import AxisSet, expr as ex
from ..ir.ops import REDUCTIONS
from ..ir.sizes import Shapes, is_dense, product, tidy
from . import affine
from .affine import Cut, Refine, Unfusable
from .algebra import is_op
from .axes import Axes, Keys, Position
from .values import Values, is_neutral

_MOST_CUTS = 96
_MOST_UNROLLED = 4  # A reduction this short is cheaper as arithmetic, and then fuses with anything.

# Cutting a loop at a mask skips the padding, but a reshape cannot refine a piece of unknown size.
# So masks may at first cut any dimension, then only dimension 0, and then none.
_MASK_LIMITS = (math.inf, 1, 0)

T = TypeVar("T")
Cuts = dict[Hashable, int]  # Where to cut an axis, by its key.


@dataclass(frozen=True)
class Output:
    """`value` is to be stored in `destination`, which is new or an input updated in place."""

    destination: ex.Source
    value: ex.Expr


def evaluate(outputs: Sequence[Output], computed: Keys, shapes: Shapes) -> Evaluator:
    """Stores for `outputs`. The sources named in `computed` are evaluated instead of loaded."""
    try:
        return _Search(outputs, computed, shapes).run()
    except RecursionError:
        raise Unfusable("the kernel would be too large") from None


class _Search:
    """Evaluates the outputs again and again, each time with what the last attempt has shown."""

    def __init__(self, outputs: Sequence[Output], computed: Keys, shapes: Shapes) -> None:
        def elements(output: Output) -> int:
            return shapes.hint(product(output.value.shape))

        # The first output chooses the axes. That is the largest, and among equals the last, which
        # reaches the most operands.
        self._outputs = sorted(reversed(outputs), key=elements, reverse=True)
        self._computed = computed
        self._shapes = shapes
        self._refinements: dict[Hashable, ir.Size] = {}
        self._mask_limit = _MASK_LIMITS[0]

    def run(self) -> Evaluator:
        found = self._with_as_many_masks_cut_as_fit()
        planned_cuts = found.cuts_of_reduced_axes()
        if not planned_cuts:
            return found
        try:
            return self._refined_until_affine(planned_cuts)
        except Unfusable:
            return found  # The planned cuts would only have saved some loads.

    def _with_as_many_masks_cut_as_fit(self) -> Evaluator:
        while True:
            try:
                return self._refined_until_affine(planned_cuts={})
            except Unfusable:
                # Another attempt can help only if it forbids a cut that this one has made.
                last_cut = self._attempt.last_masked_cut
                stricter = [limit for limit in _MASK_LIMITS if limit <= last_cut]
                if not stricter:
                    raise
                self._mask_limit = stricter[0]
                self._refinements.clear()

    def _refined_until_affine(self, planned_cuts: Cuts) -> Evaluator:
        while True:
            axes = Axes(self._refinements, self._computed, self._shapes)
            self._attempt = Evaluator(axes, self._mask_limit, planned_cuts)
            try:
                for output in self._outputs:
                    self._attempt.store(output)
            except Refine as request:
                self._refinements[axes.key_of[request.axis]] = request.inner
            else:
                return self._attempt


class Evaluator:
    """One attempt at evaluating a kernel's outputs.

    A mask may cut only the dimensions before `mask_limit`; along the others it becomes a `where`.
    `planned_cuts` are made in every loop over their axes, whether or not a concat asks for them.
    """

    def __init__(self, axes: Axes, mask_limit: float, planned_cuts: Cuts) -> None:
        self.axes = axes
        self.values = Values()
        self.stores: list[ir.Store] = []
        self.last_masked_cut = -1  # The highest dimension that a mask has cut.
        self._computed = axes.computed
        self._shapes = axes.shapes
        self._mask_limit = mask_limit
        self._planned_cuts = planned_cuts
        self._static_cuts: dict[ir.Axis, int] = {}  # The first cut that was made in each axis.
        self._cut_count = 0
        self._evaluated: dict[tuple[ex.Expr, Position | ir.Affine], ir.Value] = {}

    def cuts_of_reduced_axes(self) -> Cuts:
        """The cuts to plan for another attempt, if any.

        A norm may sum a whole row, whose two halves a rotary embedding then uses. If the sum is cut
        into the same halves, both have the same loads, and the row is read once.
        """
        reductions = [value for value in self.values.all() if isinstance(value, ir.Reduce)]
        reduced_axes = {axis for total in reductions for axis in total.over}
        if reduced_axes.isdisjoint(self._static_cuts):
            return {}
        return {self.axes.key_of[axis]: at for axis, at in self._static_cuts.items()}

    def store(self, output: Output) -> None:
        """Add the stores of an output: one for each piece into which it is cut."""
        destination = output.destination
        if 0 in destination.shape:
            return

        def store_piece(index: Position, _: AxisSet) -> ir.Store:
            value = self.value(output.value, index)
            if is_op(value, f"round_{destination.stored_as}"):
                value = value.operands[0]  # The store rounds.
            return ir.Store(self.values.buffer(destination), _address(destination, index), value)

        index = self.axes.complete(output.value, [None] * len(destination.shape))
        self.stores += self._in_pieces(index, _axes_of(index), store_piece)

    def value(self, x: ex.Expr, index: Position) -> ir.Value:
        """`x[index]`."""
        found = self._evaluated.get((x, index))
        if found is not None:
            return found
        match x:
            case ex.Map():
                operands = []
                for operand in x.operands:  # No comprehension: it would add to the stack's depth.
                    operands.append(self.value(operand, index))
                found = self.values.apply(x.op, x.dtype, *operands)
            case ex.Source(computed=ex.Expr() as computed) if x.key in self._computed:
                found = self.value(computed, index)
            case ex.Source():
                found = self._load(x, _address(x, index))
            case ex.View():
                found = self.value(x.operand, tuple(_walk(walk, index) for walk in x.walks))
            case ex.Full():
                return self.values.constant(x.number, x.dtype)
            case ex.ScalarArgument():
                found = self.values.scalar(x)
            case ex.Iota():
                found = self.values.index(index[0], x.dtype)
            case ex.Reshape():
                found = self._at_flat(x.operand, affine.flatten(index, x.shape))
            case ex.Concat():
                found = self._concat(x, index)
            case ex.Masked():
                found = self._masked(x, index)
            case ex.Reduction():
                found = self._reduction(x, index)
            case _:
                raise TypeError(type(x))
        self._evaluated[x, index] = found
        self.axes.evaluated_at.setdefault(x, index)
        return found

    def _load(self, x: ex.Source, at: ir.Affine) -> ir.Value:
        self.axes.loaded_at.setdefault(x.key, at)
        return self.values.load(x, at)

    # Reshapes

    def _at_flat(self, x: ex.Expr, flat: ir.Affine) -> ir.Value:
        """`x.flatten()[flat]`."""
        index = affine.unflatten(flat, x.shape, self._shapes)
        if index is not None:
            return self.value(x, index)
        # No index into `x` is affine. Contiguous data can still be read at the flat position.
        if (x, flat) not in self._evaluated:
            self._evaluated[x, flat] = self._dense_value(x, flat)
        return self._evaluated[x, flat]

    def _dense_value(self, x: ex.Expr, flat: ir.Affine) -> ir.Value:
        """As `_at_flat`, for the expressions that need no index into their own shape."""
        match x:
            case ex.Map():
                operands = [self._at_flat(operand, flat) for operand in x.operands]
                return self.values.apply(x.op, x.dtype, *operands)
            case ex.Source(computed=ex.Expr() as computed) if x.key in self._computed:
                return self._at_flat(computed, flat)
            case ex.Source() if is_dense(x.shape, x.strides):
                return self._load(x, affine.shift(flat, x.offset))
            case ex.Reshape():
                return self._at_flat(x.operand, flat)
            case ex.Full():
                return self.values.constant(x.number, x.dtype)
            case ex.View() if all(walk.dim is None for walk in x.walks):  # One number, expanded.
                return self.value(x, (affine.ZERO,) * len(x.shape))
        why = "the two shapes share no factors, and the data is transposed, broadcast or reduced"
        raise Unfusable(f"a reshape of {list(x.shape)} cannot be refined: {why}")

    # Concats and masks

    def _concat(self, x: ex.Concat, index: Position) -> ir.Value:
        position = index[x.dim]
        first = 0
        last = len(x.pieces) - 1
        while first < last:  # A binary search, or a long concat would take quadratic time.
            middle = (first + last + 1) // 2
            if affine.is_below(position, x.starts[middle], self._shapes):
                last = middle - 1
            else:
                first = middle
        within_piece = affine.shift(position, -x.starts[first])
        return self.value(x.pieces[first], (*index[: x.dim], within_piece, *index[x.dim + 1 :]))

    def _masked(self, x: ex.Masked, index: Position) -> ir.Value:
        is_inside = self._is_inside(x, index)
        if is_inside is not None:
            return self.value(x.operand, index) if is_inside else self.value(x.fill, ())

        # The loop is not cut, so each element is tested: `where(index < extent, operand, fill)`.
        operand = self.value(x.operand, index)
        fill = self.value(x.fill, ())
        if operand is fill:
            return fill
        index_type = ex.index_type(x.shape[x.dim])
        excess = self.values.index(affine.shift(index[x.dim], -x.extent), index_type)
        inside = self.values.apply("lt", "bool", excess, self.values.constant(0, index_type))
        return self.values.apply("where", x.dtype, inside, operand, fill)

    def _is_inside(self, x: ex.Masked, index: Position) -> bool | None:
        """Whether all of the index is inside the mask, or none of it. None if it must be tested."""
        try:
            return affine.is_below(index[x.dim], x.extent, self._shapes)
        except Cut:
            if x.dim >= self._mask_limit:
                return None
            self.last_masked_cut = max(self.last_masked_cut, x.dim)
            raise
        except Unfusable:
            return None

    def _in_pieces(
        self, index: Position, loop_axes: AxisSet, body: Callable[[Position, AxisSet], T]
    ) -> list[T]:
        """`body(index, loop_axes)` for each piece into which concats cut `loop_axes`."""
        try:
            self._make_planned_cut(loop_axes)
            return [body(index, loop_axes)]
        except Cut as cut:
            if cut.axis not in loop_axes:  # It belongs to a loop further out.
                raise
            axis = cut.axis
            at = cut.at

        if isinstance(at, int) and isinstance(axis.size, int):
            self._static_cuts.setdefault(axis, at)
        self._cut_count += 1
        if self._cut_count > _MOST_CUTS:
            raise Unfusable("the kernel would have too many concat or pad pieces")

        results = []
        for start, size in ((0, at), (at, tidy(axis.size - at))):
            piece = self.axes.piece(axis, size, _axes_of(index) - {axis})
            position = affine.shift(piece, start)
            piece_index = tuple(affine.substitute(part, axis, position) for part in index)
            piece_axes = (loop_axes - {axis}) | piece.axes
            results += self._in_pieces(piece_index, piece_axes, body)
        return results

    def _make_planned_cut(self, loop_axes: AxisSet) -> None:
        if not self._planned_cuts:
            return
        for axis in affine.numbered(loop_axes):
            at = self._planned_cuts.get(self.axes.key_of[axis])
            if at:
                raise Cut(axis, at)

    # Reductions

    def _reduction(self, x: ex.Reduction, index: Position) -> ir.Value:
        count = product(x.operand.shape[dim] for dim in x.dims)
        is_short = isinstance(count, int) and count <= _MOST_UNROLLED
        is_innermost = all(size == 1 for size in x.operand.shape[x.dims[-1] + 1 :])
        if is_short and not is_innermost:
            parts = self._unrolled(x, index)
        else:
            parts = self._reduced_pieces(x, index)
        total, *others = parts
        for part in others:
            total = self._combine(x, total, part)
        return total

    def _combine(self, x: ex.Reduction, a: ir.Value, b: ir.Value) -> ir.Value:
        return self.values.apply(REDUCTIONS[x.op].combine, x.dtype, a, b)

    def _unrolled(self, x: ex.Reduction, index: Position) -> list[ir.Value]:
        """The operand at each of the points that are reduced."""
        parts = []
        ranges = [range(x.operand.shape[dim]) for dim in x.dims]
        for point in itertools.product(*ranges):
            position = list(index)
            for dim, at in zip(x.dims, point):
                position[dim] = ir.Affine(at)
            parts.append(self.value(x.operand, tuple(position)))
        return parts

    def _reduced_pieces(self, x: ex.Reduction, index: Position) -> list[ir.Value]:
        """A reduction for each loop that it takes to cover the reduced dimensions."""
        known = [None if dim in x.dims else part for dim, part in enumerate(index)]
        whole = self.axes.complete(x.operand, known)

        def evaluate_piece(position: Position, over: AxisSet) -> tuple[ir.Value, AxisSet]:
            return self.value(x.operand, position), over

        reduced_axes = _axes_of(whole) - _axes_of(index)
        pieces = self._in_pieces(whole, reduced_axes, evaluate_piece)
        # Pieces of one size are combined element by element, and then reduced together.
        by_axes: dict[AxisSet, ir.Value] = {}
        for value, over in pieces:
            if over not in by_axes or is_neutral(x.op, by_axes[over]):
                by_axes[over] = value
            elif not is_neutral(x.op, value):
                by_axes[over] = self._combine(x, by_axes[over], value)
        return [self.values.reduce(x.op, value, over) for over, value in by_axes.items()]


def _address(x: ex.Source, index: Position) -> ir.Affine:
    return affine.combine(zip(index, x.strides), x.offset)


def _walk(walk: ex.Walk, index: Position) -> ir.Affine:
    """The index into one dimension of a view's operand."""
    if walk.dim is None:
        return ir.Affine(walk.start)
    if walk.start == 0 and walk.step == 1:
        return index[walk.dim]
    return affine.combine([(index[walk.dim], walk.step)], walk.start)


def _axes_of(index: Position) -> AxisSet:
    return frozenset(axis for part in index for axis, _ in part.terms)
