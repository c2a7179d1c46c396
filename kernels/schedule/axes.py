"""Chooses the axes along which each output is stored and each reduction runs.

Any choice that covers a tensor once is right. A good one reuses the axes at which its operands
have been evaluated already, so that their values are shared.
"""

from collections.abc import Collection, Hashable, Sequence

from ..ir import Affine, Axis, Size, expr as ex
from ..ir.sizes import Shapes, exact_quotient, tidy
from .affine import ZERO, along, combine, covers, flatten, refine_to, unflatten

Position = tuple[Affine, ...]  # One index for each dimension of a tensor.
Keys = Collection[Hashable]
_Guess = list[Affine | None]


class Axes:
    """A kernel's axes. Each has a key that outlives a restart, so that it can be refined."""

    def __init__(self, refined: dict[Hashable, Size], computed: Keys, shapes: Shapes) -> None:
        self._refinements, self.computed, self.shapes = refined, computed, shapes
        self._by_key: dict[Hashable, Axis] = {}
        self.key_of: dict[Axis, Hashable] = {}
        self._uncut: dict[Axis, Axis] = {}
        self.evaluated_at: dict[ex.Expr, Position] = {}
        self.loaded_at: dict[Hashable, Affine] = {}

    def piece(self, axis: Axis, size: Size, taken: frozenset[Axis]) -> Affine:
        """An index over part of `axis`. Parts of one size share an axis, and hence a loop."""
        whole = self._uncut.get(axis, axis)
        # A valid extent bounds a tile and the tensors that it is read from and written to alike.
        family = self.key_of[whole] if isinstance(size, int) else None
        index = self._fresh((family, "piece"), size, taken)
        self._uncut.update(dict.fromkeys(index.axes, whole))
        return index

    def complete(self, x: ex.Expr, known: Sequence[Affine | None]) -> Position:
        """A position in `x` that covers each dimension left open in `known`."""
        index = list(known)
        taken = frozenset(axis for part in index if part for axis in part.axes)
        for dim, guess in enumerate(self._guess(x, {})):
            if index[dim] is None and guess is not None and not guess.axes & taken:
                index[dim] = guess
                taken |= guess.axes
        for dim, size in enumerate(x.shape):
            if index[dim] is None:
                index[dim] = found = self._spare(size, taken) or self._fresh((x, dim), size, taken)
                taken |= found.axes
        return tuple(part or ZERO for part in index)

    def _fresh(self, key: Hashable, size: Size, taken: frozenset[Axis]) -> Affine:
        while (index := self._span((key, size), size)).axes & taken:
            key = (key, "again")
        return index

    def _span(self, key: Hashable, size: Size) -> Affine:
        if size == 1:
            return ZERO
        if (inner := self._refinements.get(key)) is not None:
            outer = self._span((key, "outer"), exact_quotient(size, inner))
            return combine([(outer, inner), (self._span((key, "inner"), inner), 1)])
        if key not in self._by_key:
            self._by_key[key] = Axis(len(self._by_key), size)
            self.key_of[self._by_key[key]] = key
        return along(self._by_key[key])

    def _spare(self, size: Size, taken: frozenset[Axis]) -> Affine | None:
        """Neighbouring unused axes whose sizes multiply to `size`."""
        spare = [axis for axis in self.key_of if axis not in taken and axis not in self._uncut]
        for first in range(len(spare)):
            index, reach = ZERO, 1
            for axis in spare[first:]:
                index = combine([(index, axis.size), (along(axis), 1)])
                reach = tidy(reach * axis.size)
                if reach == size:
                    return index
                if exact_quotient(size, reach) is None:
                    break
        return None

    def _guess(self, x: ex.Expr, known: dict[ex.Expr, _Guess]) -> _Guess:
        if x not in known:
            found: Sequence[Affine | None] = [None] * len(x.shape)
            if self._by_key:
                found = self.evaluated_at.get(x) or self._from_operands(x, known)
            fitting = (own if own and covers(own, n) else None for own, n in zip(found, x.shape))
            known[x] = [ZERO if size == 1 else part for part, size in zip(fitting, x.shape)]
        return known[x]

    def _from_operands(self, x: ex.Expr, known: dict[ex.Expr, _Guess]) -> Sequence[Affine | None]:
        guess: _Guess = [None] * len(x.shape)
        match x:
            case ex.Source(computed=ex.Expr() as computed) if x.key in self.computed:
                return self._guess(computed, known)
            case ex.Source() if x.key in self.loaded_at:
                at = self.loaded_at[x.key]
                return [_part_of(at, *dim, self.shapes) for dim in zip(x.shape, x.strides)]
            case ex.Map(operands=operands) | ex.Concat(pieces=operands):
                for operand in operands:
                    if None in guess:
                        guess = [a or b for a, b in zip(guess, self._guess(operand, known))]
            case ex.Reduction() | ex.Masked():
                return self._guess(x.operand, known)
            case ex.View():
                for walk, part in zip(x.walks, self._guess(x.operand, known)):
                    if walk.dim is not None:
                        guess[walk.dim] = part
            case ex.Reshape():
                parts = [part for part in self._guess(x.operand, known) if part]
                if len(parts) == len(x.operand.shape):
                    return unflatten(flatten(parts, x.operand.shape), x.shape, self.shapes) or guess
        return guess


def _part_of(address: Affine, size: Size, stride: Size, shapes: Shapes) -> Affine:
    """The terms of `address` that walk one dimension of the same memory."""
    terms = []
    for axis, step in address.terms if size != 1 else ():
        within = exact_quotient(step, stride)
        if within is not None and (isinstance(within, int) or shapes.at_most(0, within)):
            refine_to(axis, within, size, shapes)
            if exact_quotient(size, tidy(within * axis.size)) is not None:
                terms.append((axis, within))
    return Affine(0, tuple(terms))
