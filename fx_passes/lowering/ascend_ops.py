"""Rules for the markers of padded tiles, in the forms that the `valid_shapes` pass leaves."""

from ...kernels.ir import Size, expr as ex
from ...kernels.ir.expr import Expr
from ..ops.tile_markers import ops
from .movement import with_slice
from .rules import Argument, Call, rule


@rule(ops.tile_mask.box)
def _tile_mask(call: Call, x: Expr, fill: Argument, box: list[Size]) -> Expr:
    return ex.masked(x, box, call.convert(fill))


@rule(ops.tile_window.box)
def _tile_window(
    call: Call, x: Expr, shape: list[Size], starts: list[Size], box: list[Size]
) -> Expr:
    zeros = ex.full(call.shape, 0, x.dtype)
    origin = [0] * len(box)
    return _embedded(call, zeros, _box_of(x, starts, box), origin)


@rule(ops.tile_place.box)
def _tile_place(call: Call, out: Expr, x: Expr, starts: list[Size], box: list[Size]) -> Expr:
    origin = [0] * len(box)
    return _embedded(call, out, _box_of(x, origin, box), starts)


def _box_of(x: Expr, starts: list[Size], box: list[Size]) -> Expr:
    for dim, (start, extent) in enumerate(zip(starts, box)):
        x = ex.narrow(x, dim, start, extent)
    return x


def _embedded(call: Call, base: Expr, x: Expr, starts: list[Size], dim: int = 0) -> Expr:
    """`base` with `x` written at `starts`, one dimension at a time from `dim` on.

    It is a concat and not a mask, because nothing outside `x` may be read.
    """
    if dim == len(starts):
        return x
    band = ex.narrow(base, dim, starts[dim], x.shape[dim])
    filled_band = _embedded(call, band, x, starts, dim + 1)
    return with_slice(call, base, filled_band, dim, starts[dim])
