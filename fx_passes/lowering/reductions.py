"""Sums, extremes, variance and softmax.

Every rule here keeps its reduced dimensions, so none reads `keepdim`. Nor does any read `dtype`:
the type of the result is known from what was traced.
"""

import math
from functools import partial
from typing import Any

import torch

from ...kernels.ir import HALF_TYPES, expr as ex
from ...kernels.ir.expr import Expr, apply, reduce, where
from ...kernels.ir.ops import identity
from ...kernels.ir.sizes import product
from ..graph.nodes import aten
from ..ops import softmax_grad  # noqa: F401  Registers the operator.
from .pointwise import absolute, clamped, is_infinite, is_nan
from .rules import Argument, Call, Dims, Unsupported, count, dims_of, exact, mean, rule

# Sums and extremes


def _plain(op: str, call: Call, x: Expr, dim: Dims = None, *_: object, **__: object) -> Expr:
    return reduce(op, call.numeric(x), dims_of(x, dim))


def _truth(op: str, call: Call, x: Expr, dim: Dims = None, keepdim: bool = False) -> Expr:
    # To `any` and `all` alone, an empty list of dimensions means none.
    dims = [] if dim == [] else dims_of(x, dim)
    return reduce(op, ex.cast(x, "bool"), dims)


rule(aten.sum.default, aten.sum.dim_IntList)(partial(_plain, "sum"))
rule(aten.prod.default, aten.prod.dim_int)(partial(_plain, "prod"))
exact(aten.amax, aten.max.default)(partial(_plain, "max"))
exact(aten.amin, aten.min.default)(partial(_plain, "min"))
exact(aten.any.default, aten.any.dim, aten.any.dims)(partial(_truth, "max"))
exact(aten.all.default, aten.all.dim, aten.all.dims)(partial(_truth, "min"))


@rule(aten.mean.default, aten.mean.dim)
def _mean(call: Call, x: Expr, dim: Dims = None, *_: object, **__: object) -> Expr:
    return mean(call.numeric(x), dims_of(x, dim))


@exact(aten.count_nonzero)
def _count_nonzero(call: Call, x: Expr, dim: Dims = None) -> Expr:
    return _plain("sum", call, ex.cast(x, "bool"), dim)


@exact(aten.aminmax.default)
def _aminmax(call: Call, x: Expr, dim: Dims = None, keepdim: bool = False) -> tuple[Expr, Expr]:
    return _plain("min", call, x, dim), _plain("max", call, x, dim)


@rule(aten.nansum.default)
def _nansum(call: Call, x: Expr, dim: Dims = None, *_: object, **__: object) -> Expr:
    if x.dtype == "float32":
        x = where(is_nan(x), 0, x)
    return _plain("sum", call, x, dim)


def _extreme(op: str, call: Call, x: Expr, dim: Dims = None, keepdim: bool = False) -> list[Expr]:
    """The extreme value, and the first place in row-major order that holds it."""
    if dim is None:
        x = ex.reshape(x, [product(x.shape)])
    if x.dtype == "bool":
        x = ex.cast(x, "int32")
    dims = dims_of(x, dim)
    if not dims:
        return [x, ex.full((), 0, "int64")]

    best = reduce(op, x, dims)
    holds_best = apply("eq", x, best) | is_nan(x)  # NaN wins, but does not equal itself.
    index_type = ex.index_type(x.shape[dims[0]])
    places = where(holds_best, ex.iota(x.shape, dims[0], index_type), identity("min", index_type))
    return [best, reduce("min", places, dims)]


def _place_of_extreme(
    op: str, call: Call, x: Expr, dim: Dims = None, keepdim: bool = False
) -> Expr:
    _, place = _extreme(op, call, x, dim)
    return place


exact(aten.max.dim)(partial(_extreme, "max"))
exact(aten.min.dim)(partial(_extreme, "min"))
exact(aten.argmax)(partial(_place_of_extreme, "max"))
exact(aten.argmin)(partial(_place_of_extreme, "min"))


@exact(aten.linalg_vector_norm, aten.norm.Scalar, aten.norm.ScalarOpt_dim)
def _norm(call: Call, x: Expr, ord: Any = 2, dim: Dims = None, *_: object, **__: object) -> Expr:
    x = call.numeric(x)
    dims = dims_of(x, dim)
    if ord is None:
        ord = 2
    # The norm of one element is its magnitude, whose square could overflow.
    if ord == 2 and any(x.shape[dim] != 1 for dim in dims):
        return apply("sqrt", reduce("sum", x * x, dims))
    if ord in (1, 2):
        return reduce("sum", absolute(x), dims)
    if ord in (math.inf, -math.inf):
        return reduce("max" if ord > 0 else "min", absolute(x), dims)
    raise Unsupported("only the norms of order 1, 2 and infinity are lowered")


# Softmax


@rule(aten.logsumexp.default)
def _logsumexp(call: Call, x: Expr, dim: Dims, keepdim: bool = False) -> Expr:
    x = call.numeric(x)
    dims = dims_of(x, dim)
    peak = reduce("max", x, dims)
    peak = where(is_infinite(peak), 0, peak)  # Or `x - peak` would be NaN.
    return apply("log", reduce("sum", apply("exp", x - peak), dims)) + peak


@rule(aten._softmax)
def _softmax(call: Call, x: Expr, dim: int, half_to_float: bool = False) -> Expr:
    dims = dims_of(x, dim)
    weight = apply("exp", x - reduce("max", x, dims))
    return weight * (1 / reduce("sum", weight, dims))


@rule(aten._safe_softmax)
def _safe_softmax(call: Call, x: Expr, dim: int, dtype: object = None) -> Expr:
    x = call.numeric(x)
    is_fully_masked = apply("eq", reduce("max", x, dims_of(x, dim)), -math.inf)
    return where(is_fully_masked, 0, _softmax(call, x, dim))


@rule(aten._log_softmax)
def _log_softmax(call: Call, x: Expr, dim: int, half_to_float: bool = False) -> Expr:
    dims = dims_of(x, dim)
    shifted = x - reduce("max", x, dims)
    return shifted - apply("log", reduce("sum", apply("exp", shifted), dims))


@rule(aten._softmax_backward_data)
def _softmax_backward(call: Call, grad: Expr, y: Expr, dim: int, *_: object) -> Expr:
    # Not `y * (grad - sum)`: `grad` would stay alive beside `weighted`, and make each tile smaller.
    weighted = grad * y
    return weighted - y * reduce("sum", weighted, dims_of(weighted, dim))


@rule(aten._log_softmax_backward_data)
def _log_softmax_backward(call: Call, grad: Expr, y: Expr, dim: int, *_: object) -> Expr:
    return grad - apply("exp", y) * reduce("sum", grad, dims_of(y, dim))


@rule(torch.ops.ascend.softmax_grad_ext)
def _softmax_grad_ext(call: Call, grad: Expr, y: Expr, scale: Argument | None, dim: int) -> Expr:
    unscaled = _softmax_backward(call, call.unrounded(grad), call.unrounded(y), dim)
    if scale is None:
        return unscaled
    return unscaled * call.unrounded(scale)


# Variance


def moments(x: Expr, dims: list[int]) -> tuple[Expr, Expr]:
    """The biased variance and the mean, in two passes: a difference of squares would cancel."""
    centre = mean(x, dims)
    deviation = x - centre
    if isinstance(x, ex.Source) and x.stored_as in HALF_TYPES:  # Equal halves add up exactly.
        return mean(deviation * deviation, dims), centre
    variance, error = _corrected(deviation, dims)
    return variance, centre + error


def _corrected(deviation: Expr, dims: list[int]) -> tuple[Expr, Expr]:
    """The biased variance from deviations about a rounded mean, and the error of that mean."""
    error = mean(deviation, dims)
    variance = apply("maximum", mean(deviation * deviation, dims) - error * error, 0)
    return variance, where(is_nan(error), 0, error)


def _scaled_moments(
    call: Call, x: Expr, dim: Dims, correction: float | None
) -> tuple[Expr, Expr, Expr]:
    """The variance of `x * scale`, the mean of `x`, and `scale`, which keeps squares in range."""
    dims = dims_of(x, dim)
    elements = count(x.shape, dims)
    highest = reduce("max", x, dims)
    lowest = reduce("min", x, dims)

    # Dividing first keeps the sum finite. The last factor makes the mean of nothing NaN.
    centre = reduce("sum", x * (1 / elements), dims) * (elements / elements)
    centre = clamped(centre, lowest, highest)  # Exact for equal values.

    # A power of two, which loses no bits, brings very large or very small values nearer to 1.
    peak = apply("maximum", highest, -lowest)
    scale_unless_large = where(peak < 2.0**-36, 2.0**84, 1)
    scale = where(peak > 2.0**44, 2.0**-80, scale_unless_large)
    variance, error = _corrected(x * scale - centre * scale, dims)

    if correction is None:
        correction = 1
    degrees_of_freedom = apply("maximum", elements - call.unrounded(correction), 0)
    return variance * (elements / degrees_of_freedom), centre + error / scale, scale


@rule(aten.var_mean.correction)
def _var_mean(call: Call, x: Expr, dim: Dims = None, **options: float) -> tuple[Expr, Expr]:
    variance, centre, scale = _scaled_moments(call, x, dim, options.get("correction"))
    return variance / scale / scale, centre


@rule(aten.std_mean.correction)
def _std_mean(call: Call, x: Expr, dim: Dims = None, **options: float) -> tuple[Expr, Expr]:
    variance, centre, scale = _scaled_moments(call, x, dim, options.get("correction"))
    return apply("sqrt", variance) / scale, centre


@rule(aten.var.correction)
def _var(call: Call, x: Expr, dim: Dims = None, **options: float) -> Expr:
    variance, _ = _var_mean(call, x, dim, **options)
    return variance


@rule(aten.std.correction)
def _std(call: Call, x: Expr, dim: Dims = None, **options: float) -> Expr:
    deviation, _ = _std_mean(call, x, dim, **options)
    return deviation
