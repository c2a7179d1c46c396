"""Sums, extremes, variance and softmax."""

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
from .pointwise import absolute, is_nan
from .rules import Argument, Call, Dims, Unsupported, count, dims_of, exact, mean, rule

# Every rule here keeps its reduced dimensions; the caller reshapes each result as it was traced.


def _plain(op: str, call: Call, x: Expr, dim: Dims = None, *_: object, **__: object) -> Expr:
    x, dims = call.numeric(x), dims_of(x, dim)
    return mean(x, dims) if op == "mean" else reduce(op, x, dims)


def _truth(op: str, call: Call, x: Expr, dim: Dims = None, keepdim: bool = False) -> Expr:
    return reduce(op, ex.cast(x, "bool"), [] if dim == [] else dims_of(x, dim))


rule(aten.sum.default, aten.sum.dim_IntList)(partial(_plain, "sum"))
rule(aten.prod.default, aten.prod.dim_int)(partial(_plain, "prod"))
rule(aten.mean.default, aten.mean.dim)(partial(_plain, "mean"))
exact(aten.amax, aten.max.default)(partial(_plain, "max"))
exact(aten.amin, aten.min.default)(partial(_plain, "min"))
exact(aten.any.default, aten.any.dim, aten.any.dims)(partial(_truth, "max"))
exact(aten.all.default, aten.all.dim, aten.all.dims)(partial(_truth, "min"))


exact(aten.count_nonzero)(lambda call, x, dim=None: _plain("sum", call, ex.cast(x, "bool"), dim))
exact(aten.aminmax.default)(lambda *args, **kw: [_plain(op, *args, **kw) for op in ("min", "max")])


@rule(aten.nansum.default)
def _nansum(call: Call, x: Expr, dim: Dims = None, *_: object, **__: object) -> Expr:
    return _plain("sum", call, where(is_nan(x), 0, x) if x.dtype == "float32" else x, dim)


def _extreme(op: str, call: Call, x: Expr, dim: Dims = None, keepdim: bool = False) -> list[Expr]:
    """The extreme value, and the first place in row-major order that holds it."""
    if dim is None:
        x = ex.reshape(x, [product(x.shape)])
    x = ex.cast(x, "int32") if x.dtype == "bool" else x
    if not (dims := dims_of(x, dim)):
        return [x, ex.full((), 0, "int64")]
    best, kind = reduce(op, x, dims), ex.index_type(x.shape[dims[0]])
    holds = apply("eq", x, best) | is_nan(x)
    places = where(holds, ex.iota(x.shape, dims[0], kind), identity("min", kind))
    return [best, reduce("min", places, dims)]


exact(aten.max.dim)(partial(_extreme, "max"))
exact(aten.min.dim)(partial(_extreme, "min"))
exact(aten.argmax)(lambda *args, **kwargs: _extreme("max", *args, **kwargs)[1])
exact(aten.argmin)(lambda *args, **kwargs: _extreme("min", *args, **kwargs)[1])


@exact(aten.linalg_vector_norm, aten.norm.Scalar, aten.norm.ScalarOpt_dim)
def _norm(call: Call, x: Expr, ord: Any = 2, dim: Dims = None, *_: object, **__: object) -> Expr:
    x, dims, ord = call.numeric(x), dims_of(x, dim), 2 if ord is None else ord
    if ord == 2 and any(x.shape[dim] != 1 for dim in dims):
        return apply("sqrt", reduce("sum", x * x, dims))
    if ord in (1, 2, math.inf, -math.inf):
        return reduce({math.inf: "max", -math.inf: "min"}.get(ord, "sum"), absolute(x), dims)
    raise Unsupported("only the norms of order 1, 2 and infinity are lowered")


@rule(aten.logsumexp.default)
def _logsumexp(call: Call, x: Expr, dim: Dims, keepdim: bool = False) -> Expr:
    x, dims = call.numeric(x), dims_of(x, dim)
    peak = reduce("max", x, dims)
    peak = where(apply("eq", absolute(peak), math.inf), 0, peak)
    return apply("log", reduce("sum", apply("exp", x - peak), dims)) + peak


@rule(aten._softmax)
def _softmax(call: Call, x: Expr, dim: int, half_to_float: bool = False) -> Expr:
    dims = dims_of(x, dim)
    weight = apply("exp", x - reduce("max", x, dims))
    return weight * (1 / reduce("sum", weight, dims))


@rule(aten._safe_softmax)
def _safe_softmax(call: Call, x: Expr, dim: int, dtype: object = None) -> Expr:
    x = call.numeric(x)
    all_hidden = apply("eq", reduce("max", x, dims_of(x, dim)), -math.inf)
    return where(all_hidden, 0, _softmax(call, x, dim))


@rule(aten._log_softmax)
def _log_softmax(call: Call, x: Expr, dim: int, half_to_float: bool = False) -> Expr:
    dims = dims_of(x, dim)
    shifted = x - reduce("max", x, dims)
    return shifted - apply("log", reduce("sum", apply("exp", shifted), dims))


@rule(aten._softmax_backward_data)
def _softmax_backward(call: Call, grad: Expr, y: Expr, dim: int, *_: object) -> Expr:
    weighted = grad * y
    return y * (grad - reduce("sum", weighted, dims_of(weighted, dim)))


@rule(torch.ops.ascend.softmax_grad_ext)
def _softmax_grad_ext(call: Call, grad: Expr, y: Expr, scale: Argument | None, dim: int) -> Expr:
    unscaled = _softmax_backward(call, call.number(grad), call.number(y), dim)
    return unscaled if scale is None else unscaled * call.number(scale)


def moments(x: Expr, dims: list[int]) -> tuple[Expr, Expr]:
    """The biased variance and the mean, in two passes: a difference of squares would cancel."""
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
def _var_mean(call: Call, x: Expr, dim: Dims = None, **options: float) -> tuple[Expr, Expr]:
    variance, centre, scale = _scaled(call, x, dim, options.get("correction"))
    return variance / scale / scale, centre


@rule(aten.std_mean.correction)
def _std_mean(call: Call, x: Expr, dim: Dims = None, **options: float) -> tuple[Expr, Expr]:
    variance, centre, scale = _scaled(call, x, dim, options.get("correction"))
    return apply("sqrt", variance) / scale, centre


rule(aten.var.correction)(lambda *args, **kwargs: _var_mean(*args, **kwargs)[0])
rule(aten.std.correction)(lambda *args, **kwargs: _std_mean(*args, **kwargs)[0])


@rule(aten._log_softmax_backward_data)
def _log_softmax_backward(call: Call, grad: Expr, y: Expr, dim: int, *_: object) -> Expr:
    return grad - apply("exp", y) * reduce("sum", grad, dims_of(y, dim))
