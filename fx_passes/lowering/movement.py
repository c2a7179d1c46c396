"""Views, generators, and operators that only move data.

A rule takes the sizes of its result from what was traced, so it never works out where a slice ends.
"""

import itertools
from collections.abc import Sequence

import sympy

from ...kernels.ir import Size, expr as ex
from ...kernels.ir.expr import Expr
from ...kernels.ir.sizes import product, tidy
from ..graph.nodes import aten, shape_of
from .rules import Argument, Call, Unsupported, as_value, generator, rule, view


def _position(call: Call, index: Size | None, size: Size) -> Size:
    """Where a slice starts, or what a select picks, counted from the front."""
    if index is None:
        return 0
    if call.shapes.at_most(0, index):
        return index
    if not call.shapes.at_most(index, -1):
        raise Unsupported("the sign of a dynamic index is not known")
    start = tidy(index + size)
    if call.shapes.at_most(0, start):
        return start
    return tidy(sympy.Max(start, 0))


# Views. The `_copy` form of each has the same rule, but is a unit, since it makes a new tensor.


@view(aten.view.default, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze)
@view(aten.alias, aten.detach)
@rule(aten.view_copy.default, aten.squeeze_copy, aten.unsqueeze_copy, aten.alias_copy)
def _reshape(call: Call, x: Expr, *_: object) -> Expr:
    return ex.reshape(x, call.shape)


@view(aten.expand)
@rule(aten.expand_copy)
def _expand(call: Call, x: Expr, *_: object, **__: object) -> Expr:
    return ex.expand(x, call.shape)


@view(aten.permute)
@rule(aten.permute_copy)
def _permute(call: Call, x: Expr, order: list[int]) -> Expr:
    return ex.permute(x, [dim % len(order) for dim in order])


@view(aten.transpose.int, aten.t)
@rule(aten.transpose_copy, aten.t_copy)
def _transpose(call: Call, x: Expr, first: int = 0, second: int = -1) -> Expr:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return ex.permute(x, order)


@view(aten.slice.Tensor)
@rule(aten.slice_copy)
def _slice(
    call: Call, x: Expr, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Expr:
    dim %= len(x.shape)
    start = _position(call, start, x.shape[dim])
    return ex.narrow(x, dim, start, call.shape[dim], step)


@view(aten.select.int)
@rule(aten.select_copy)
def _select(call: Call, x: Expr, dim: int, index: Size) -> Expr:
    dim %= len(x.shape)
    position = _position(call, index, x.shape[dim])
    return ex.reshape(ex.narrow(x, dim, position, 1), call.shape)


@view(aten.split.Tensor, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_split_with_sizes)
@rule(aten.split_copy.Tensor, aten.split_with_sizes_copy.default)
def _split(call: Call, x: Expr, sizes: object, dim: int = 0) -> list[Expr]:
    dim %= len(x.shape)
    lengths = [shape_of(piece)[dim] for piece in call.result]
    starts = itertools.accumulate(lengths, initial=0)
    return [ex.narrow(x, dim, start, length) for start, length in zip(starts, lengths)]


@view(aten.unbind.int)
@rule(aten.unbind_copy.int)
def _unbind(call: Call, x: Expr, dim: int = 0) -> list[Expr]:
    return [_select(call, x, dim, index) for index in range(len(call.result))]


# Generators


@generator(aten.full.default)
def _full(call: Call, shape: object, number: Argument, **_: object) -> Expr:
    return ex.expand(call.convert(number), call.shape)


@generator(aten.scalar_tensor)
def _scalar_tensor(call: Call, number: Argument, **_: object) -> Expr:
    return call.convert(number)


@generator(aten.zeros.default)
def _zeros(call: Call, shape: object, **_: object) -> Expr:
    return _full(call, shape, 0)


@generator(aten.ones.default)
def _ones(call: Call, shape: object, **_: object) -> Expr:
    return _full(call, shape, 1)


@generator(aten.arange)
def _arange(call: Call, *limits: Size, **_: object) -> Expr:
    """`limits` is `(end,)`, `(start, end)` or `(start, end, step)`."""
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1
    if isinstance(start, float | Expr) or isinstance(step, float | Expr):
        raise Unsupported("eager computes a range of floats in double precision")
    walk = ex.Walk(0, start, step)
    return call.convert(ex.View(call.shape, "int64", ex.Iota((), "int64"), (walk,)))


# Joining, scattering and padding, which are all concats


@rule(aten.cat.default)
def _cat(call: Call, pieces: list[Expr], dim: int = 0) -> Expr:
    # Eager lets an empty vector stand beside tensors of any shape.
    filled = [x for x in pieces if x.shape != (0,)] or pieces
    return ex.concat([call.convert(x) for x in filled], dim % len(call.shape))


@rule(aten.stack.default)
def _stack(call: Call, pieces: list[Expr], dim: int = 0) -> Expr:
    dim %= len(call.shape)
    shape = ex.resized(call.shape, dim, 1)
    return ex.concat([ex.reshape(call.convert(x), shape) for x in pieces], dim)


def with_slice(call: Call, base: Expr, x: Expr, dim: int, start: Size, step: Size = 1) -> Expr:
    """`base`, with `x` in place of the slice that begins at `start`."""
    size = base.shape[dim]
    length = x.shape[dim]
    if length == 0:
        return base
    if step != 1 and length != 1:
        return _interleaved(call, base, x, dim, start, step)
    end = start + length
    if not call.shapes.at_most(end, size):
        raise Unsupported("a dynamic slice is not known to lie inside its tensor")
    before = ex.narrow(base, dim, 0, start)
    after = ex.narrow(base, dim, end, size - end)
    return ex.concat([before, x, after], dim)


def _interleaved(call: Call, base: Expr, x: Expr, dim: int, start: Size, step: Size) -> Expr:
    """`with_slice` for a slice with a step.

    `base[1::3]` is column 1 of `base` seen as rows of 3, and that is a slice with no step.
    """
    size = base.shape[dim]
    length = x.shape[dim]
    if tidy(length * step) == size:
        in_rows = (*base.shape[:dim], length, step, *base.shape[dim + 1 :])
        column = ex.reshape(x, ex.resized(in_rows, dim + 1, 1))
        rows = with_slice(call, ex.reshape(base, in_rows), column, dim + 1, start)
        return ex.reshape(rows, base.shape)

    # The last row is not whole, so the last element of `x` is placed by itself.
    if not call.shapes.at_most(1, length):
        raise Unsupported("its dynamic slice may be empty")
    span = (length - 1) * step
    end = start + span + 1
    leading = ex.narrow(x, dim, 0, length - 1)
    pieces = [
        ex.narrow(base, dim, 0, start),
        with_slice(call, ex.narrow(base, dim, start, span), leading, dim, 0, step),
        ex.narrow(x, dim, length - 1, 1),
        ex.narrow(base, dim, end, size - end),
    ]
    return ex.concat(pieces, dim)


@rule(aten.slice_scatter)
def _slice_scatter(
    call: Call,
    base: Expr,
    x: Expr,
    dim: int = 0,
    start: Size = None,
    end: Size = None,
    step: Size = 1,
) -> Expr:
    dim %= len(base.shape)
    piece = call.convert(x)
    return with_slice(call, base, piece, dim, _position(call, start, base.shape[dim]), step)


@rule(aten.select_scatter)
def _select_scatter(call: Call, base: Expr, x: Expr, dim: int, index: Size) -> Expr:
    dim %= len(base.shape)
    piece = ex.reshape(call.convert(x), ex.resized(base.shape, dim, 1))
    return with_slice(call, base, piece, dim, _position(call, index, base.shape[dim]))


@rule(aten.slice_backward)
def _slice_backward(call: Call, grad: Expr, shape: object, *slicing: Size) -> Expr:
    zeros = ex.full(call.shape, 0, grad.dtype)
    return _slice_scatter(call, zeros, grad, *slicing)


@rule(aten.select_backward)
def _select_backward(call: Call, grad: Expr, shape: object, dim: int, index: Size) -> Expr:
    zeros = ex.full(call.shape, 0, grad.dtype)
    return _select_scatter(call, zeros, grad, dim, index)


@rule(aten.constant_pad_nd)
def _pad(call: Call, x: Expr, pad: list[Size], value: Argument = 0) -> Expr:
    fill = call.convert(value)
    last_dims_first = reversed(range(len(x.shape)))
    for dim, before, after in zip(last_dims_first, pad[::2], pad[1::2]):
        added_before = _growth(call, before)
        added_after = _growth(call, after)
        left = ex.expand(fill, ex.resized(x.shape, dim, added_before))
        right = ex.expand(fill, ex.resized(x.shape, dim, added_after))
        x = ex.concat([left, x, right], dim)
        x = ex.narrow(x, dim, added_before - before, call.shape[dim])  # A negative pad crops.
    return x


def _growth(call: Call, amount: Size) -> Size:
    """`max(amount, 0)`, with no guard."""
    if call.shapes.at_most(0, amount):
        return amount
    if call.shapes.at_most(amount, 0):
        return 0
    raise Unsupported("the sign of a dynamic pad is not known")


# Rearranging


@rule(aten.flip)
def _flip(call: Call, x: Expr, dims: list[int]) -> Expr:
    if not x.shape:
        return x
    for dim in {dim % len(x.shape) for dim in dims}:
        size = x.shape[dim]
        x = ex.narrow(x, dim, size - 1, size, step=-1)
    return x


@rule(aten.roll)
def _roll(call: Call, x: Expr, shifts: list[Size], dims: Sequence[int] = ()) -> Expr:
    if not dims:
        x = ex.reshape(x, [product(x.shape)])
        dims = [0]
    for shift, dim in zip(shifts, dims):
        dim %= len(x.shape)
        size = x.shape[dim]
        # What lies from `cut` on comes round to the front.
        if isinstance(size, int) and isinstance(shift, int):
            cut = size - shift % max(size, 1)
        elif isinstance(shift, int) and call.shapes.at_most(abs(shift), size):
            cut = size - shift if shift > 0 else -shift
        else:
            raise Unsupported("its shift is not known to be within its dynamic size")
        tail = ex.narrow(x, dim, cut, size - cut)
        head = ex.narrow(x, dim, 0, cut)
        x = ex.concat([tail, head], dim)
    return x


@rule(aten.repeat)
def _repeat(call: Call, x: Expr, repeats: list[Size]) -> Expr:
    """Expands a new dimension before each old one. The caller's reshape merges each pair."""
    sizes = (1,) * (len(repeats) - len(x.shape)) + x.shape
    spaced = []
    repeated = []
    for times, size in zip(repeats, sizes):
        spaced += [1, size]
        repeated += [times, size]
    return ex.expand(ex.reshape(x, spaced), repeated)


def _triangle(comparison: str, x: Expr, diagonal: Size) -> Expr:
    """`x` where `column - row` compares so with `diagonal`, and 0 elsewhere."""
    rank = len(x.shape)
    index_type = ex.index_type(sum(x.shape[-2:]) + abs(diagonal))
    row = ex.iota(x.shape, rank - 2, index_type)
    column = ex.iota(x.shape, rank - 1, index_type)
    is_kept = ex.apply(comparison, column - row, as_value(diagonal, index_type))
    return ex.where(is_kept, x, 0)


@rule(aten.tril)
def _tril(call: Call, x: Expr, diagonal: Size = 0) -> Expr:
    return _triangle("le", x, diagonal)


@rule(aten.triu)
def _triu(call: Call, x: Expr, diagonal: Size = 0) -> Expr:
    return _triangle("ge", x, diagonal)
