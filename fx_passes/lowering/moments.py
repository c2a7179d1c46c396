"""Variance and mean, in two passes: a difference of squares would cancel."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ...kernels.ir import HALF_TYPES
from ...kernels.ir import expr as ex
from ...kernels.ir.expr import Expr, apply, reduce, where
from .pointwise import is_nan
from .rules import Call, count, dims_of, mean, rule

aten = torch.ops.aten
Dims = int | Sequence[int] | None


def moments(x: Expr, dims: list[int]) -> tuple[Expr, Expr]:
    """The biased variance and the mean, for a normalisation."""
    centre = mean(x, dims)
    deviation = x - centre
    if isinstance(x, ex.Source) and x.stored_as in HALF_TYPES:  # Equal halves add up exactly.
        return mean(deviation * deviation, dims), centre
    variance, error = _corrected(deviation, dims)
    return variance, centre + error


def _corrected(deviation: Expr, dims: list[int]) -> tuple[Expr, Expr]:
    """The biased variance from deviations about a rounded mean, and what that mean lacks."""
    error = mean(deviation, dims)
    variance = apply("maximum", mean(deviation * deviation, dims) - error * error, 0)
    return variance, where(is_nan(error), 0, error)


def _scaled(call: Call, x: Expr, dim: Dims, correction: float | None) -> tuple[Expr, Expr, Expr]:
    """The variance of `x * scale`, the mean of `x`, and `scale`, which keeps squares in range."""
    dims = dims_of(x, dim)
    cells, highest, lowest = count(x.shape, dims), reduce("max", x, dims), reduce("min", x, dims)
    centre = reduce("sum", x * (1 / cells), dims) * (cells / cells)  # NaN if there are none.
    centre = apply("minimum", apply("maximum", centre, lowest), highest)  # Exact for equal values.
    peak = apply("maximum", highest, -lowest)
    scale = where(peak > 2.0**44, 2.0**-80, where(peak < 2.0**-36, 2.0**84, 1))
    variance, error = _corrected(x * scale - centre * scale, dims)
    freedom = apply("maximum", cells - call.number(1 if correction is None else correction), 0)
    return variance * (cells / freedom), centre + error / scale, scale


@rule(aten.var_mean.correction)
def _var_mean(
    call: Call, x: Expr, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Expr, Expr]:
    variance, centre, scale = _scaled(call, x, dim, correction)
    return variance / scale / scale, centre


@rule(aten.std_mean.correction)
def _std_mean(
    call: Call, x: Expr, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Expr, Expr]:
    variance, centre, scale = _scaled(call, x, dim, correction)
    return apply("sqrt", variance) / scale, centre


rule(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
rule(aten.std.correction)(lambda *args, **kwargs: _std_mean(*args, **kwargs)[0])
