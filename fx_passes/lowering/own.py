"""Our own operators: an optimizer's step, and the markers of padded tiles once they have sizes."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from ...kernels.ir import Size, expr as ex
from ...kernels.ir.expr import Expr
from ..ops.optimizer_steps import FORMULAS
from ..ops.tile_markers import ops
from .movement import placed
from .rules import Call, Unsupported, as_value, rule

_MATH = SimpleNamespace(sqrt=partial(ex.apply, "sqrt"), maximum=partial(ex.apply, "maximum"))


def _step(formula: Callable[..., list[Expr]], call: Call, *args: Any) -> list[Expr]:
    *tensors, rows, flags = args
    if rows != 1:  # `unroll_foreach` splits the others off.
        raise Unsupported("it was not split by parameter")
    return formula(_MATH, *([as_value(x, "float32") for x in own] for own in tensors), flags)


for _operator, _formula in FORMULAS.items():
    rule(_operator)(partial(_step, _formula))
rule(ops.tile_mask.box)(lambda call, x, fill, box: ex.masked(x, box, call.convert(fill)))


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
    return _embedded(call, ex.full(call.shape, 0, x.dtype), _cells(x, starts, box), [0] * len(box))


@rule(ops.tile_place.box)
def _place(call: Call, out: Expr, x: Expr, starts: list[Size], box: list[Size]) -> Expr:
    return _embedded(call, out, _cells(x, [0] * len(box), box), starts)
