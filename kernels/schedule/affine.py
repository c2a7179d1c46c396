"""Algebra of affine indices: the whole of what reshapes, slices and concats mean to a kernel."""

from collections.abc import Iterable, Sequence

from ..ir import Affine, Axis, Size
from ..ir.sizes import Shapes, dense_strides, exact_quotient, tidy

ZERO = Affine()


class Unfusable(Exception):
    """These operators cannot be one kernel. The message completes "not fused, because ..."."""


class Refine(Exception):
    """Takes an axis and a size. The index would be affine with an inner axis of that size."""


class Cut(Exception):
    """Takes an axis and a position. If cut there, the index would stay in one concat piece."""


def numbered(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: axis.number))


def along(axis: Axis) -> Affine:
    return Affine(0, ((axis, 1),))


def combine(scaled: Iterable[tuple[Affine, Size]], offset: Size = 0) -> Affine:
    """`offset + sum(index * factor)`."""
    strides: dict[Axis, Size] = {}
    for index, factor in scaled:
        if index.offset != 0:
            offset += index.offset * factor
        for axis, stride in index.terms:
            strides[axis] = strides.get(axis, 0) + stride * factor
    terms = [(axis, tidy(strides[axis])) for axis in numbered(strides)]
    return Affine(tidy(offset), tuple(term for term in terms if term[1] != 0))


def shift(index: Affine, by: Size) -> Affine:
    return Affine(tidy(index.offset + by), index.terms)


def without(index: Affine, axis: Axis) -> Affine:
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
    sizes = {stride: axis.size for axis, stride in index.terms}
    if index.offset != 0 or len(sizes) != len(index.terms):
        return False
    reach: Size = 1
    while reach in sizes:
        reach = tidy(reach * sizes.pop(reach))
    return not sizes and reach == size


def flatten(index: Sequence[Affine], shape: Sequence[Size]) -> Affine:
    return combine(zip(index, dense_strides(shape)))


def unflatten(flat: Affine, shape: Sequence[Size], shapes: Shapes) -> tuple[Affine, ...] | None:
    """The index into `shape` of the row-major position `flat`, or None if it is not affine."""
    index = [ZERO] * len(shape)
    dims = [dim for dim, size in enumerate(shape) if size != 1]
    for dim in reversed(dims[1:]):
        if (parts := _divide(flat, shape[dim], shapes)) is None:
            return None
        flat, index[dim] = parts
    if dims:
        index[dims[0]] = flat
    return tuple(index)


def refine_to(axis: Axis, stride: Size, reach: Size, shapes: Shapes) -> None:
    """Ask for `axis` to be refined, if a step of its outer part would then move by `reach`."""
    inner = exact_quotient(reach, tidy(-stride) if is_backward(stride, shapes) else stride)
    if inner not in (None, 1) and exact_quotient(axis.size, inner) not in (None, 1):
        raise Refine(axis, inner)


def _divide(flat: Affine, size: Size, shapes: Shapes) -> tuple[Affine, Affine] | None:
    if isinstance(flat.offset, int) and isinstance(size, int):
        whole, rest = divmod(flat.offset, size)
    else:
        whole = rest = 0
        for part in flat.offset.args if getattr(flat.offset, "is_Add", False) else [flat.offset]:
            times = exact_quotient(tidy(part), size)
            whole, rest = (whole, rest + part) if times is None else (whole + times, rest)
    quotients = [(axis, stride, exact_quotient(stride, size)) for axis, stride in flat.terms]
    outer = Affine(tidy(whole), tuple((axis, q) for axis, _, q in quotients if q is not None))
    inner = Affine(tidy(rest), tuple((axis, step) for axis, step, q in quotients if q is None))
    low, high = bounds(inner, shapes)
    if shapes.at_most(0, low) and shapes.at_most(high + 1, size):
        return outer, inner
    if shapes.at_most(-size, low) and shapes.at_most(high, -1):  # As `size - 1 - axis` is split.
        return shift(outer, -1), shift(inner, size)
    for axis, stride in inner.terms:
        refine_to(axis, stride, size, shapes)
    return None


def is_below(index: Affine, limit: Size, shapes: Shapes) -> bool:
    """Whether `index < limit`. Asks for a cut where that holds for only some of the index."""
    low, high = bounds(index, shapes)
    if shapes.at_most(high + 1, limit):
        return True
    if shapes.at_most(limit, low):
        return False
    if index.terms:
        axis, stride = max(index.terms, key=lambda term: abs(shapes.hint(term[1])))
        least, most = bounds(without(index, axis), shapes)
        if all(isinstance(size, int) for size in (stride, limit, least, most, axis.size)):
            # The first position that reaches across the limit, from whichever side it starts.
            room = limit - most if stride > 0 else least - limit + 1
            raise Cut(axis, min(max(-(-room // abs(stride)), 1), axis.size - 1))
        edge = limit - 1 - most if is_backward(stride, shapes) else limit - least
        at = exact_quotient(tidy(edge), stride)
        is_inner = at not in (None, 0, axis.size)
        if is_inner and shapes.at_most(0, at) and shapes.at_most(at, axis.size):
            raise Cut(axis, at)
    raise Unfusable("the pieces of a concat or pad cannot be told apart for every dynamic size")
