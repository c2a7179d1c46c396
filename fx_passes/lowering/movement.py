"""Views, generators, and operators that only move data."""

import functools
import itertools
from collections.abc import Sequence

import sympy

from ...kernels.ir import Size, expr as ex
from ...kernels.ir.expr import Expr
from ...kernels.ir.sizes import product, tidy
from ..graph.nodes import aten, shape_of
from .rules import Argument, Call, Rule, Unsupported, as_value, generator, rule, view


def _position(call: Call, index: Size | None, size: Size) -> Size:
    """Where a slice starts, or what a select picks."""
    if index is None or call.shapes.at_most(0, index):
        return index or 0
    if not call.shapes.at_most(index, -1):
        raise Unsupported("the sign of a dynamic index is not known")
    start = tidy(index + size)
    return start if call.shapes.at_most(0, start) else tidy(sympy.Max(start, 0))


def _slice_of(call: Call, x: Expr, *where: Size) -> tuple[int, Size, Size]:
    dim, start, _, step = where + (0, None, None, 1)[len(where) :]
    return dim % len(x.shape), _position(call, start, x.shape[dim]), step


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
    if order := list(range(len(x.shape))):
        order[first], order[second] = order[second], order[first]
    return ex.permute(x, order)


@view(aten.slice.Tensor)
@rule(aten.slice_copy)
def _slice(call: Call, x: Expr, *where: Size) -> Expr:
    dim, start, step = _slice_of(call, x, *where)
    return ex.narrow(x, dim, start, call.shape[dim], step)


@view(aten.select.int)
@rule(aten.select_copy)
def _select(call: Call, x: Expr, dim: int, index: Size) -> Expr:
    dim %= len(x.shape)
    return ex.reshape(ex.narrow(x, dim, _position(call, index, x.shape[dim]), 1), call.shape)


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


@generator(aten.full.default)
def _full(call: Call, shape: object, number: Argument, **_: object) -> Expr:
    return ex.expand(call.convert(number), call.shape)


generator(aten.scalar_tensor)(lambda call, number, **_: call.convert(number))
generator(aten.zeros.default)(lambda call, shape, **_: _full(call, shape, 0))
generator(aten.ones.default)(lambda call, shape, **_: _full(call, shape, 1))


@generator(aten.arange)
def _arange(call: Call, *limits: Size, **_: object) -> Expr:
    start, step = (limits[0] if len(limits) > 1 else 0), (limits[2] if len(limits) > 2 else 1)
    if any(isinstance(number, float | Expr) for number in (start, step)):
        raise Unsupported("eager computes a range of floats in double precision")
    positions = ex.View(call.shape, "int64", ex.Iota((), "int64"), (ex.Walk(0, start, step),))
    return call.convert(positions)


@rule(aten.cat.default)
def _cat(call: Call, pieces: list[Expr], dim: int = 0) -> Expr:
    filled = [x for x in pieces if x.shape != (0,)] or pieces  # Those fit any shape.
    return ex.concat([call.convert(x) for x in filled], dim % len(call.shape))


@rule(aten.stack.default)
def _stack(call: Call, pieces: list[Expr], dim: int = 0) -> Expr:
    dim %= len(call.shape)
    shape = ex.resized(call.shape, dim, 1)
    return ex.concat([ex.reshape(call.convert(x), shape) for x in pieces], dim)


def placed(call: Call, base: Expr, x: Expr, dim: int, start: Size, step: Size = 1) -> Expr:
    """`base`, with `x` in place of the slice that begins at `start`."""
    size, length = base.shape[dim], x.shape[dim]
    if length == 0:
        return base
    if step != 1 and length != 1:
        if tidy(length * step) != size:  # All but the last element fill whole steps.
            if not call.shapes.at_most(1, length):
                raise Unsupported("its dynamic slice may be empty")
            span, after = (length - 1) * step, start + (length - 1) * step + 1
            leading, last = ex.narrow(x, dim, 0, length - 1), ex.narrow(x, dim, length - 1, 1)
            steps = placed(call, ex.narrow(base, dim, start, span), leading, dim, 0, step)
            rest = ex.narrow(base, dim, after, size - after)
            return ex.concat([ex.narrow(base, dim, 0, start), steps, last, rest], dim)
        split = (*base.shape[:dim], length, step, *base.shape[dim + 1 :])
        column = ex.reshape(x, ex.resized(split, dim + 1, 1))
        return ex.reshape(placed(call, ex.reshape(base, split), column, dim + 1, start), base.shape)
    end = start + length
    if not call.shapes.at_most(end, size):
        raise Unsupported("a dynamic slice is not known to lie inside its tensor")
    before, after = ex.narrow(base, dim, 0, start), ex.narrow(base, dim, end, size - end)
    return ex.concat([before, x, after], dim)


@rule(aten.slice_scatter)
def _slice_scatter(call: Call, base: Expr, x: Expr, *where: Size) -> Expr:
    return placed(call, base, call.convert(x), *_slice_of(call, base, *where))


@rule(aten.select_scatter)
def _select_scatter(call: Call, base: Expr, x: Expr, dim: int, index: Size) -> Expr:
    dim %= len(base.shape)
    piece = ex.reshape(call.convert(x), ex.resized(base.shape, dim, 1))
    return placed(call, base, piece, dim, _position(call, index, base.shape[dim]))


def _onto_zeros(scatter: Rule, call: Call, grad: Expr, shape: object, *where: Size) -> Expr:
    return scatter(call, ex.full(call.shape, 0, grad.dtype), grad, *where)


rule(aten.slice_backward)(functools.partial(_onto_zeros, _slice_scatter))
rule(aten.select_backward)(functools.partial(_onto_zeros, _select_scatter))


@rule(aten.constant_pad_nd)
def _pad(call: Call, x: Expr, pad: list[Size], value: Argument = 0) -> Expr:
    fill = call.convert(value)
    for dim, before, after in zip(reversed(range(len(x.shape))), pad[::2], pad[1::2]):
        grows = [call.shapes.at_most(0, amount) for amount in (before, after)]
        if not all(g or call.shapes.at_most(n, 0) for g, n in zip(grows, (before, after))):
            raise Unsupported("the sign of a dynamic pad is not known")
        left, right = (amount if g else 0 for g, amount in zip(grows, (before, after)))
        sides = [ex.expand(fill, ex.resized(x.shape, dim, amount)) for amount in (left, right)]
        x = ex.concat([sides[0], x, sides[1]], dim)
        x = ex.narrow(x, dim, left - before, call.shape[dim])  # A negative pad crops.
    return x


@rule(aten.flip)
def _flip(call: Call, x: Expr, dims: list[int]) -> Expr:
    for dim in {dim % len(x.shape) for dim in dims} if x.shape else ():
        x = ex.narrow(x, dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@rule(aten.roll)
def _roll(call: Call, x: Expr, shifts: list[Size], dims: Sequence[int] = ()) -> Expr:
    if not dims:
        x, dims = ex.reshape(x, [product(x.shape)]), [0]
    for shift, dim in zip(shifts, dims):
        dim %= len(x.shape)
        if isinstance(size := x.shape[dim], int) and isinstance(shift, int):
            stay = size - shift % max(size, 1)
        elif isinstance(shift, int) and call.shapes.at_most(abs(shift), size):
            stay = size - shift if shift > 0 else -shift
        else:
            raise Unsupported("its shift is not known to be within its dynamic size")
        x = ex.concat([ex.narrow(x, dim, stay, size - stay), ex.narrow(x, dim, 0, stay)], dim)
    return x


@rule(aten.repeat)
def _repeat(call: Call, x: Expr, repeats: list[Size]) -> Expr:
    sizes = (1,) * (len(repeats) - len(x.shape)) + x.shape
    spaced = ex.reshape(x, [n for size in sizes for n in (1, size)])
    return ex.expand(spaced, [n for pair in zip(repeats, sizes) for n in pair])


def _triangle(keeps: str, call: Call, x: Expr, diagonal: Size = 0) -> Expr:
    rank, kind = len(x.shape), ex.index_type(sum(x.shape[-2:]) + abs(diagonal))
    above = ex.iota(x.shape, rank - 1, kind) - ex.iota(x.shape, rank - 2, kind)
    return ex.where(ex.apply(keeps, above, as_value(diagonal, kind)), x, 0)


rule(aten.tril)(functools.partial(_triangle, "le"))
rule(aten.triu)(functools.partial(_triangle, "ge"))
