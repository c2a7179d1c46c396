"""Algebra of affine indices: the whole of what reshapes, slices and concats mean to a kernel.

An index is `offset + sum(stride * axis)`, and nothing is ever divided at run time. Where an answer
would need that, a function here raises a request for other axes, under which it would not:

- `i < 12` as an index into shape [3, 4] would be `(i // 4, i % 4)`. `Refine` asks for `i` to be
  replaced by `4 * outer + inner`, and then the index is `(outer, inner)`.
- `i < 12` into a concat of 5 and 7 elements would need `i < 5` to be tested. `Cut` asks for two
  loops, over 5 and over 7, and then each reads one piece.
"""

from collections.abc import Iterable, Sequence

import sympy

from ..ir import Affine, Axis, Size
from ..ir.sizes import Shapes, ceil_div, dense_strides, exact_quotient, tidy

ZERO = Affine()


class Unfusable(Exception):
    """These operators cannot be one kernel. The message completes "not fused, because ..."."""


class Refine(Exception):
    """The index would be affine if `axis` were split, with an inner axis of size `inner`."""

    def __init__(self, axis: Axis, inner: Size) -> None:
        self.axis = axis
        self.inner = inner


class Cut(Exception):
    """If `axis` were cut at position `at`, the index would stay in one piece of a concat."""

    def __init__(self, axis: Axis, at: Size) -> None:
        self.axis = axis
        self.at = at


def numbered(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes sorted by number, so that no kernel depends on the order of a set."""
    return tuple(sorted(axes, key=lambda axis: axis.number))


def along(axis: Axis) -> Affine:
    """The index that is just this axis."""
    return Affine(0, ((axis, 1),))


def combine(scaled: Iterable[tuple[Affine, Size]], offset: Size = 0) -> Affine:
    """`offset + sum(index * factor)`."""
    strides: dict[Axis, Size] = {}
    for index, factor in scaled:
        if index.offset != 0:
            offset += index.offset * factor
        for axis, stride in index.terms:
            strides[axis] = strides.get(axis, 0) + stride * factor

    terms = []
    for axis in numbered(strides):
        stride = tidy(strides[axis])
        if stride != 0:
            terms.append((axis, stride))
    return Affine(tidy(offset), tuple(terms))


def shift(index: Affine, by: Size) -> Affine:
    return Affine(tidy(index.offset + by), index.terms)


def without(index: Affine, axis: Axis) -> Affine:
    """`index` where `axis` is 0."""
    return Affine(index.offset, tuple(term for term in index.terms if term[0] is not axis))


def substitute(index: Affine, axis: Axis, replacement: Affine) -> Affine:
    return combine([(without(index, axis), 1), (replacement, index.stride(axis))])


def is_backward(stride: Size, shapes: Shapes) -> bool:
    """Whether a stride is negative, as after a flip. A symbolic one may be either."""
    if shapes.at_most(0, stride):
        return False
    if shapes.at_most(stride, 0):
        return True
    raise Unfusable("the direction of a dynamic step is not known")


def bounds(index: Affine, shapes: Shapes) -> tuple[Size, Size]:
    """The least and the greatest value."""
    low = high = index.offset
    for axis, stride in index.terms:
        if is_backward(stride, shapes):
            low += stride * (axis.size - 1)
        else:
            high += stride * (axis.size - 1)
    return tidy(low), tidy(high)


def covers(index: Affine, size: Size) -> bool:
    """Whether `index` takes each value below `size` exactly once."""
    size_by_stride = {stride: axis.size for axis, stride in index.terms}
    if index.offset != 0 or len(size_by_stride) != len(index.terms):
        return False
    # The axes must be the digits of a number: each stride is all that the smaller ones reach.
    reach: Size = 1
    while reach in size_by_stride:
        reach = tidy(reach * size_by_stride.pop(reach))
    return not size_by_stride and reach == size


def flatten(index: Sequence[Affine], shape: Sequence[Size]) -> Affine:
    """The row-major position of an index into `shape`."""
    return combine(zip(index, dense_strides(shape)))


def unflatten(flat: Affine, shape: Sequence[Size], shapes: Shapes) -> tuple[Affine, ...] | None:
    """The index into `shape` of the row-major position `flat`, or None if it is not affine."""
    index = [ZERO] * len(shape)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    for dim in reversed(dims[1:]):
        parts = _divmod(flat, shape[dim], shapes)
        if parts is None:
            return None
        flat, index[dim] = parts
    if dims:
        index[dims[0]] = flat
    return tuple(index)


def refine_to(axis: Axis, stride: Size, reach: Size, shapes: Shapes) -> None:
    """Raise `Refine` if `axis` can be split so that each step of its outer part moves by `reach`.

    For `2 * i` with `i < 12`, and a reach of 8, that is `i = 4 * outer + inner`.
    """
    distance = tidy(-stride) if is_backward(stride, shapes) else stride
    inner_size = exact_quotient(reach, distance)
    if inner_size in (None, 1):
        return
    outer_size = exact_quotient(axis.size, inner_size)
    if outer_size not in (None, 1):
        raise Refine(axis, inner_size)


def _divmod(flat: Affine, size: Size, shapes: Shapes) -> tuple[Affine, Affine] | None:
    """`flat // size` and `flat % size`, if both are affine.

    The terms that are multiples of `size` make the quotient. The others make the remainder, if
    together they stay below `size`.
    """
    quotient_terms = []
    remainder_terms = []
    for axis, stride in flat.terms:
        times = exact_quotient(stride, size)
        if times is None:
            remainder_terms.append((axis, stride))
        else:
            quotient_terms.append((axis, times))
    whole, rest = _divmod_offset(flat.offset, size)
    quotient = Affine(whole, tuple(quotient_terms))
    remainder = Affine(rest, tuple(remainder_terms))

    low, high = bounds(remainder, shapes)
    if shapes.at_most(0, low) and shapes.at_most(high + 1, size):
        return quotient, remainder
    # After a flip the remainder may be all negative, and then borrows one from the quotient.
    if shapes.at_most(-size, low) and shapes.at_most(high, -1):
        return shift(quotient, -1), shift(remainder, size)
    for axis, stride in remainder.terms:
        refine_to(axis, stride, size, shapes)
    return None


def _divmod_offset(offset: Size, size: Size) -> tuple[Size, Size]:
    """Some `whole` and `rest` for which `offset == whole * size + rest`."""
    if isinstance(offset, int) and isinstance(size, int):
        return divmod(offset, size)
    whole = 0
    rest = 0
    for addend in sympy.Add.make_args(offset):
        times = exact_quotient(tidy(addend), size)
        if times is None:
            rest += addend
        else:
            whole += times
    return tidy(whole), tidy(rest)


def is_below(index: Affine, limit: Size, shapes: Shapes) -> bool:
    """Whether `index < limit`. Asks for a cut where that holds for only some of the index."""
    low, high = bounds(index, shapes)
    if shapes.at_most(high + 1, limit):
        return True
    if shapes.at_most(limit, low):
        return False
    if index.terms:
        _cut_at_limit(index, limit, shapes)
    raise Unfusable("the pieces of a concat or pad cannot be told apart for every dynamic size")


def _cut_at_limit(index: Affine, limit: Size, shapes: Shapes) -> None:
    """Ask for the axis of the longest stride to be cut where the index crosses `limit`."""
    axis, stride = max(index.terms, key=lambda term: abs(shapes.hint(term[1])))
    least, most = bounds(without(index, axis), shapes)  # Of what the other axes add.
    if all(isinstance(size, int) for size in (stride, limit, least, most, axis.size)):
        # The first position that reaches across the limit, from whichever side it starts.
        distance = limit - most if stride > 0 else least - limit + 1
        position = ceil_div(distance, abs(stride))
        raise Cut(axis, min(max(position, 1), axis.size - 1))

    # With symbolic sizes, only a cut that falls exactly on the limit can be proved.
    distance = limit - 1 - most if is_backward(stride, shapes) else limit - least
    at = exact_quotient(tidy(distance), stride)
    is_inside = at not in (None, 0, axis.size)
    if is_inside and shapes.at_most(0, at) and shapes.at_most(at, axis.size):
        raise Cut(axis, at)
