"""Evaluates tensor expressions at affine indices, giving a kernel's values and stores."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from .. import ir
from ..ir import expr as ex
from ..ir.ops import REDUCTIONS, identity
from ..ir.sizes import Shapes, is_dense, product, tidy
from . import affine
from .affine import Cut, Refine, Unfusable
from .algebra import cheaper, is_op
from .axes import Axes, Keys, Position

_MAX_VALUES = 1200
_MAX_PIECES = 96
_MAX_UNROLLED = 4  # A reduction this short is cheaper as arithmetic, and then fuses with anything.
_NO_AXES: frozenset[ir.Axis] = frozenset()
T = TypeVar("T")
_AxisSet = frozenset[ir.Axis]
Cuts = dict[Hashable, int]  # Where to cut an axis that is reduced, by its key.


@dataclass(frozen=True)
class Output:
    """`value` is to be stored in `destination`, which is new or an input updated in place."""

    destination: ex.Source
    value: ex.Expr


def evaluate(outputs: Sequence[Output], computed: Keys, shapes: Shapes) -> Evaluator:
    """Stores for `outputs`. The sources named in `computed` are evaluated instead of loaded."""
    refinements: dict[Hashable, ir.Size] = {}
    # The largest tensor names the axes; among equals the last, which reaches the most operands.
    ordered = sorted(reversed(outputs), key=lambda out: -shapes.hint(product(out.value.shape)))
    # Cutting at a mask skips its padding, but a reshape cannot refine a piece of unknown size.
    cut_limits = [math.inf, 1, 0]
    cuts: Cuts = {}
    whole = None  # The evaluation without those cuts.
    while True:
        evaluator = Evaluator(Axes(refinements, computed, shapes), cut_limits[0], cuts)
        try:
            for output in ordered:
                evaluator.store(output)
            if whole or not (cuts := evaluator.cuts_of_reduced_axes()):
                return evaluator
            whole = evaluator
        except Refine as request:
            refinements[evaluator.axes.key_of[request.args[0]]] = request.args[1]
        except Unfusable:
            if whole:  # The cuts were only an economy.
                return whole
            cut_limits = [limit for limit in cut_limits if limit <= evaluator.last_masked_cut]
            if not cut_limits:
                raise
            refinements.clear()
        except RecursionError:
            raise Unfusable("the kernel would be too large") from None


class Evaluator:
    def __init__(self, axes: Axes, cut_limit: float, cuts: Cuts) -> None:
        self.axes, self.computed, self.shapes = axes, axes.computed, axes.shapes
        self.stores: list[ir.Store] = []
        self._cut_limit = cut_limit  # Masks may cut only the dimensions before this one.
        self.last_masked_cut = -1  # The highest dimension at which one has.
        self.buffers: dict[Hashable, ir.Buffer] = {}
        self.scalars: dict[ir.Value, Hashable] = {}
        self._evaluated: dict[tuple[ex.Expr, Position | ir.Affine], ir.Value] = {}
        self._values: dict[tuple[object, ...], ir.Value] = {}
        self._cuts = 0
        self._planned_cuts = cuts
        self._made_cuts: dict[ir.Axis, int] = {}

    def cuts_of_reduced_axes(self) -> Cuts:
        """A row that is reduced whole, and used in pieces, is read once if both are in pieces."""
        reduced = (x.over for x in self._values.values() if isinstance(x, ir.Reduce))
        if not self._made_cuts.keys() & _NO_AXES.union(*reduced):
            return {}
        return {self.axes.key_of[axis]: at for axis, at in self._made_cuts.items()}

    def store(self, output: Output) -> None:
        if 0 in (into := output.destination).shape:
            return

        def store(index: Position, _: frozenset[ir.Axis]) -> ir.Store:
            at = affine.combine(zip(index, into.strides), into.offset)
            value = self.value(output.value, index)
            if isinstance(value, ir.Apply) and value.op == f"round_{into.stored_as}":
                value = value.operands[0]  # The store rounds.
            return ir.Store(self._buffer(into), at, value)

        index = self.axes.complete(output.value, [None] * len(into.shape))
        self.stores += self._in_pieces(index, _axes_of(index), store)

    def value(self, x: ex.Expr, index: Position) -> ir.Value:
        if (found := self._evaluated.get((x, index))) is not None:
            return found
        match x:
            case ex.Map():
                operands = []
                for operand in x.operands:  # No comprehension: it would add to the stack's depth.
                    operands.append(self.value(operand, index))
                found = self._apply(x.op, x.dtype, *operands)
            case ex.Source(computed=ex.Expr() as computed) if x.key in self.computed:
                found = self.value(computed, index)
            case ex.Source():
                found = self._load(x, affine.combine(zip(index, x.strides), x.offset))
            case ex.View():
                found = self.value(x.operand, tuple(_walk(walk, index) for walk in x.walks))
            case ex.Full():
                return self._constant(x.number, x.dtype)
            case ex.Given():
                found = self._intern(ir.Scalar(x.dtype, _NO_AXES, (), ""), x.key)
                self.scalars[found] = x.key
            case ex.Iota():
                found = self._index(index[0], x.dtype)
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

    def _at_flat(self, x: ex.Expr, flat: ir.Affine) -> ir.Value:
        if (index := affine.unflatten(flat, x.shape, self.shapes)) is not None:
            return self.value(x, index)
        # The shapes share no factors, which does not matter to what is dense all the way down.
        if (x, flat) not in self._evaluated:
            self._evaluated[x, flat] = self._dense_value(x, flat)
        return self._evaluated[x, flat]

    def _dense_value(self, x: ex.Expr, flat: ir.Affine) -> ir.Value:
        match x:
            case ex.Map():
                operands = [self._at_flat(operand, flat) for operand in x.operands]
                return self._apply(x.op, x.dtype, *operands)
            case ex.Source(computed=ex.Expr() as computed) if x.key in self.computed:
                return self._at_flat(computed, flat)
            case ex.Source() if is_dense(x.shape, x.strides):
                return self._load(x, affine.shift(flat, x.offset))
            case ex.Reshape():
                return self._at_flat(x.operand, flat)
            case ex.Full():
                return self._constant(x.number, x.dtype)
            case ex.View() if all(walk.dim is None for walk in x.walks):
                return self.value(x, (affine.ZERO,) * len(x.shape))
        why = "the two shapes share no factors, and the data is transposed, broadcast or reduced"
        raise Unfusable(f"a reshape of {list(x.shape)} cannot be refined: {why}")

    def _concat(self, x: ex.Concat, index: Position) -> ir.Value:
        at, first, last = index[x.dim], 0, len(x.pieces) - 1
        while first < last:  # By halves, or a concat would cost the square of its length.
            middle = (first + last + 1) // 2
            if affine.is_below(at, x.starts[middle], self.shapes):
                last = middle - 1
            else:
                first = middle
        piece, within = x.pieces[first], affine.shift(at, -x.starts[first])
        return self.value(piece, (*index[: x.dim], within, *index[x.dim + 1 :]))

    def _masked(self, x: ex.Masked, index: Position) -> ir.Value:
        is_inside = None
        try:
            is_inside = affine.is_below(index[x.dim], x.extent, self.shapes)
        except Cut:
            if x.dim < self._cut_limit:
                self.last_masked_cut = max(self.last_masked_cut, x.dim)
                raise
        except Unfusable:
            pass
        if is_inside is not None:
            return self.value(x.operand, index) if is_inside else self.value(x.fill, ())
        operand, fill = self.value(x.operand, index), self.value(x.fill, ())
        if operand is fill:
            return fill
        kind = ex.index_type(x.shape[x.dim])
        beyond = self._index(affine.shift(index[x.dim], -x.extent), kind)
        inside = self._apply("lt", "bool", beyond, self._constant(0, kind))
        return self._apply("where", x.dtype, inside, operand, fill)

    def _reduction(self, x: ex.Reduction, index: Position) -> ir.Value:
        sizes = [x.operand.shape[dim] for dim in x.dims]
        count = product(sizes)
        join = functools.partial(self._apply, REDUCTIONS[x.op].combine, x.dtype)
        is_last = all(size == 1 for size in x.operand.shape[x.dims[-1] + 1 :])
        if isinstance(count, int) and count <= _MAX_UNROLLED and not is_last:
            parts = []
            for point in itertools.product(*map(range, sizes)):
                fixed = {dim: ir.Affine(at) for dim, at in zip(x.dims, point)}
                parts.append(self.value(x.operand, tuple(map(fixed.get, range(len(index)), index))))
        else:
            known = [None if dim in x.dims else part for dim, part in enumerate(index)]
            whole = self.axes.complete(x.operand, known)
            bound = _axes_of(whole) - _axes_of(index)
            pieces = self._in_pieces(whole, bound, lambda at, i: (self.value(x.operand, at), i))
            # Pieces of one size are combined cell by cell, and then reduced together.
            alike: dict[_AxisSet, ir.Value] = {}
            for value, over in pieces:
                if over not in alike or _is_neutral(x.op, alike[over]):
                    alike[over] = value
                elif not _is_neutral(x.op, value):
                    alike[over] = join(alike[over], value)
            parts = [self._reduce(x.op, value, over) for over, value in alike.items()]
        return functools.reduce(join, parts)

    def _reduce(self, op: str, x: ir.Value, over: _AxisSet) -> ir.Value:
        reduced = ir.Reduce(x.dtype, x.axes - over, (x,), op, over)
        return x if _is_neutral(op, x) or not over else self._intern(reduced, op, over)

    def _in_pieces(self, index: Position, bound: _AxisSet, body: Callable[..., T]) -> list[T]:
        """`body` over each piece into which concats cut the axes `bound`."""
        try:
            for own in affine.numbered(bound) if self._planned_cuts else ():
                if planned := self._planned_cuts.get(self.axes.key_of[own]):
                    raise Cut(own, planned)
            return [body(index, bound)]
        except Cut as cut:
            axis, at = cut.args
            if axis not in bound:
                raise
        if isinstance(at, int) and isinstance(axis.size, int):
            self._made_cuts.setdefault(axis, at)
        self._cuts += 1
        if self._cuts > _MAX_PIECES:
            raise Unfusable("the kernel would have too many concat or pad pieces")
        results = []
        for start, size in ((0, at), (at, tidy(axis.size - at))):
            piece = self.axes.piece(axis, size, _axes_of(index) - {axis})
            moved = affine.shift(piece, start)
            inside = tuple(affine.substitute(part, axis, moved) for part in index)
            results += self._in_pieces(inside, bound - {axis} | piece.axes, body)
        return results

    def _buffer(self, x: ex.Source) -> ir.Buffer:
        return self.buffers.setdefault(x.key, ir.Buffer("", x.stored_as))

    def _load(self, x: ex.Source, at: ir.Affine) -> ir.Value:
        self.axes.loaded_at.setdefault(x.key, at)
        return self._intern(ir.Load(x.dtype, at.axes, (), self._buffer(x), at), x.key, at)

    def _index(self, at: ir.Affine, dtype: str) -> ir.Value:
        if not at.terms and isinstance(at.offset, int):
            return self._constant(at.offset, dtype)
        return self._intern(ir.Index(dtype, at.axes, (), at), at)

    def _constant(self, number: ex.Number, dtype: str) -> ir.Value:
        # By its text, since -0.0 equals 0.0 and NaN does not equal itself.
        return self._intern(ir.Constant(dtype, _NO_AXES, (), number), repr(number))

    def _apply(self, op: str, dtype: str, *operands: ir.Value) -> ir.Value:
        first = operands[0]
        is_loaded_so = isinstance(first, ir.Load) and op == f"round_{first.buffer.dtype}"
        if is_loaded_so or (op.startswith("round_") and is_op(first, op)):
            return first
        if (op, dtype) == ("cast", "int32") and isinstance(first, ir.Index):
            sizes = [first.at.offset, *(step for _, step in first.at.terms)]
            if all(isinstance(size, int) and abs(size) < 2**30 for size in sizes):
                return self._index(first.at, dtype)
        if op in ("maximum", "minimum") and isinstance(first, ir.Constant):
            operands = operands[::-1]  # Triton's form tests the first for NaN, as a tensor.
        is_binary = dtype == "float32" and len(operands) == 2
        if is_binary and (found := cheaper(op, operands[0], operands[1], self._of_floats)):
            return found
        axes = operands[0].axes.union(*[operand.axes for operand in operands[1:]])
        return self._intern(ir.Apply(dtype, axes, operands, op), op)

    def _of_floats(self, op: str, a: ir.Value, b: ir.Value | float) -> ir.Value:
        b = b if isinstance(b, ir.Value) else self._constant(b, "float32")
        return self._apply(op, "float32", a, b)

    def _intern(self, value: ir.Value, *details: Hashable) -> ir.Value:
        if len(self._values) > _MAX_VALUES:
            raise Unfusable("the kernel would be too large")
        return self._values.setdefault((type(value), value.dtype, value.operands, details), value)


def _is_neutral(op: str, value: ir.Value) -> bool:
    return isinstance(value, ir.Constant) and value.number == identity(op, value.dtype)


def _walk(walk: ex.Walk, index: Position) -> ir.Affine:
    if walk.dim is None:
        return ir.Affine(walk.start)
    if walk.start == 0 and walk.step == 1:
        return index[walk.dim]
    return affine.combine([(index[walk.dim], walk.step)], walk.start)


def _axes_of(index: Position) -> frozenset[ir.Axis]:
    return frozenset(axis for part in index for axis, _ in part.terms)
