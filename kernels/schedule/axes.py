"""Chooses the axes along which each output is stored and each reduction runs.

Any choice that covers a tensor once is right. A good one reuses the axes at which its operands
have been evaluated already, so that their values are shared. In `x - x.sum(1, keepdim=True)` the
store gets `(i0, i1)`. The sum is then asked for at `i0`, and needs an axis for its own loop. It
takes `i1` again, so that both loops load the same value, which an emitter may keep.
"""

from collections.abc import Collection, Hashable, Sequence

from ..ir import Affine, Axis, Size, expr as ex
from ..ir.sizes import Shapes, exact_quotient, tidy
from .affine import ZERO, along, combine, covers, flatten, refine_to, unflatten

Position = tuple[Affine, ...]  # One index for each dimension of a tensor.
Keys = Collection[Hashable]
_Guess = list[Affine | None]  # A position, with None where nothing suggests an index.


class Axes:
    """Hands out a kernel's axes.

    A refinement starts the evaluation again, with new `Axis` objects. So each axis has a *key*,
    such as "dimension 1 of this expression", that is the same in every attempt. `refinements` has,
    by key, the size of the inner axis that is to be split off. `computed` holds the keys of the
    tensors that the kernel makes itself.
    """

    def __init__(self, refinements: dict[Hashable, Size], computed: Keys, shapes: Shapes) -> None:
        self._refinements = refinements
        self.computed = computed
        self.shapes = shapes
        self._by_key: dict[Hashable, Axis] = {}
        self.key_of: dict[Axis, Hashable] = {}
        self._cut_from: dict[Axis, Axis] = {}  # For each piece, the whole axis.
        # The evaluator notes here where it first met each expression and each tensor.
        self.evaluated_at: dict[ex.Expr, Position] = {}
        self.loaded_at: dict[Hashable, Affine] = {}

    def piece(self, axis: Axis, size: Size, taken: frozenset[Axis]) -> Affine:
        """An index over part of `axis`. Parts of one size share an axis, and hence a loop."""
        whole = self._cut_from.get(axis, axis)
        # Pieces of one symbolic size share an axis even if they are cut from different axes: the
        # same valid extent bounds a tile, its source and its destination.
        family = self.key_of[whole] if isinstance(size, int) else None
        index = self._fresh((family, "piece"), size, taken)
        for piece in index.axes:
            self._cut_from[piece] = whole
        return index

    def complete(self, x: ex.Expr, known: Sequence[Affine | None]) -> Position:
        """A position in `x` that has the indices of `known`, and axes for those that are None.

        The first choice is where the operands were evaluated, then idle axes, and then new ones.
        """
        index = list(known)
        taken: frozenset[Axis] = frozenset()
        for part in index:
            if part is not None:
                taken |= part.axes

        for dim, guess in enumerate(self._guess(x, {})):
            if index[dim] is None and guess is not None and guess.axes.isdisjoint(taken):
                index[dim] = guess
                taken |= guess.axes

        position = []
        for dim, (part, size) in enumerate(zip(index, x.shape)):
            if part is None:
                part = self._from_idle_axes(size, taken) or self._fresh((x, dim), size, taken)
                taken |= part.axes
            position.append(part)
        return tuple(position)

    def _fresh(self, key: Hashable, size: Size, taken: frozenset[Axis]) -> Affine:
        """An index over `size` that has none of the axes that are `taken`."""
        while True:
            index = self._index_for((key, size), size)
            if not index.axes & taken:
                return index
            key = (key, "again")

    def _index_for(self, key: Hashable, size: Size) -> Affine:
        """The axis of this key, or all the axes into which it has been refined."""
        if size == 1:
            return ZERO
        inner_size = self._refinements.get(key)
        if inner_size is not None:
            outer = self._index_for((key, "outer"), exact_quotient(size, inner_size))
            inner = self._index_for((key, "inner"), inner_size)
            return combine([(outer, inner_size), (inner, 1)])
        if key not in self._by_key:
            axis = Axis(len(self._by_key), size)
            self._by_key[key] = axis
            self.key_of[axis] = key
        return along(self._by_key[key])

    def _from_idle_axes(self, size: Size, taken: frozenset[Axis]) -> Affine | None:
        """An index made of neighbouring unused axes whose sizes multiply to `size`."""
        idle = [axis for axis in self.key_of if axis not in taken and axis not in self._cut_from]
        for first in range(len(idle)):
            index = ZERO
            reach = 1
            for axis in idle[first:]:
                index = combine([(index, axis.size), (along(axis), 1)])
                reach = tidy(reach * axis.size)
                if reach == size:
                    return index
                if exact_quotient(size, reach) is None:
                    break
        return None

    def _guess(self, x: ex.Expr, guessed: dict[ex.Expr, _Guess]) -> _Guess:
        """Where `x`, or what it is made of, has been evaluated. `guessed` saves asking twice."""
        if x in guessed:
            return guessed[x]
        found: Sequence[Affine | None] = [None] * len(x.shape)
        if self._by_key:  # Before the first axis is made, nothing can have been evaluated.
            found = self.evaluated_at.get(x) or self._from_operands(x, guessed)
        guess: _Guess = []
        for part, size in zip(found, x.shape):
            if size == 1:
                guess.append(ZERO)
            elif part is not None and covers(part, size):
                guess.append(part)
            else:  # As for a slice, which reaches only some of the dimension.
                guess.append(None)
        guessed[x] = guess
        return guess

    def _from_operands(self, x: ex.Expr, guessed: dict[ex.Expr, _Guess]) -> Sequence[Affine | None]:
        """A position in `x` that agrees with where its operands have been evaluated."""
        guess: _Guess = [None] * len(x.shape)
        match x:
            case ex.Source(computed=ex.Expr() as computed) if x.key in self.computed:
                return self._guess(computed, guessed)
            case ex.Source() if x.key in self.loaded_at:
                address = self.loaded_at[x.key]
                dims = zip(x.shape, x.strides)
                return [_part_of(address, size, stride, self.shapes) for size, stride in dims]
            case ex.Map(operands=operands) | ex.Concat(pieces=operands):
                for operand in operands:
                    if None in guess:
                        more = self._guess(operand, guessed)
                        guess = [earlier or later for earlier, later in zip(guess, more)]
            case ex.Reduction() | ex.Masked():
                return self._guess(x.operand, guessed)
            case ex.View():
                for walk, part in zip(x.walks, self._guess(x.operand, guessed)):
                    if walk.dim is not None:
                        guess[walk.dim] = part
            case ex.Reshape():
                parts = [part for part in self._guess(x.operand, guessed) if part]
                if len(parts) == len(x.operand.shape):
                    flat = flatten(parts, x.operand.shape)
                    return unflatten(flat, x.shape, self.shapes) or guess
        return guess


def _part_of(address: Affine, size: Size, stride: Size, shapes: Shapes) -> Affine:
    """The terms of `address` that walk one dimension, of this size and stride, of its memory.

    Of the address `8 * i + j` in a contiguous [4, 8], they are `i` for dimension 0 and `j` for 1.
    """
    if size == 1:
        return ZERO
    terms = []
    for axis, axis_stride in address.terms:
        step = exact_quotient(axis_stride, stride)  # In elements of the dimension.
        if step is None:
            continue
        has_known_direction = isinstance(step, int) or shapes.at_most(0, step)
        if not has_known_direction:
            continue
        refine_to(axis, step, size, shapes)
        if exact_quotient(size, tidy(step * axis.size)) is not None:
            terms.append((axis, step))
    return Affine(0, tuple(terms))
