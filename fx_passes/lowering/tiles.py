"""The markers of padded tiles, once the `valid_shapes` pass has given them sizes."""

from __future__ import annotations

from ...kernels.ir import Size
from ...kernels.ir import expr as ex
from ...kernels.ir.expr import Expr
from ..ops.tile_markers import ops
from .movement import placed
from .rules import Argument, Call, rule


@rule(ops.tile_mask.box)
def _mask(call: Call, x: Expr, fill: Argument, box: list[Size]) -> Expr:
    return ex.masked(x, box, call.convert(fill))


def _cells(x: Expr, starts: list[Size], box: list[Size]) -> Expr:
    for dim, (start, extent) in enumerate(zip(starts, box)):
        x = ex.narrow(x, dim, start, extent)
    return x


def _embedded(call: Call, base: Expr, x: Expr, starts: list[Size], dim: int = 0) -> Expr:
    """A concat and not a mask, because nothing outside `x` may be read."""
    if dim == len(starts):
        return x
    band = ex.narrow(base, dim, starts[dim], x.shape[dim])
    return placed(call, base, _embedded(call, band, x, starts, dim + 1), dim, starts[dim])


@rule(ops.tile_window.box)
def _window(call: Call, x: Expr, shape: list[Size], starts: list[Size], box: list[Size]) -> Expr:
    zeros = ex.full(call.shape, 0, x.dtype)
    return _embedded(call, zeros, _cells(x, starts, box), [0] * len(box))


@rule(ops.tile_place.box)
def _place(call: Call, out: Expr, x: Expr, starts: list[Size], box: list[Size]) -> Expr:
    return _embedded(call, out, _cells(x, [0] * len(box), box), starts)
