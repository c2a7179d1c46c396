"""Sums, extremes and softmax."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from ...kernels.ir import expr as ex
from ...kernels.ir.expr import Expr, apply, reduce, where
from ...kernels.ir.ops import identity
from ...kernels.ir.sizes import product
from ..ops import softmax_grad  # noqa: F401  Registers the operator.
from .pointwise import absolute, is_nan, numeric
from .rules import EXACT_OPERANDS, Call, Unsupported, dims_of, index_type, mean, rule

aten = torch.ops.aten
selecting = functools.partial(rule, kinds=[EXACT_OPERANDS])
# Every rule here keeps its reduced dimensions; the caller reshapes each result as it was traced.


def _plain(op: str, call: Call, x: Expr, dim: Any = None, keepdim: bool = False, **_: Any) -> Expr:
    return reduce(op, numeric(call, x), dims_of(x, dim))


def _truth(op: str, call: Call, x: Expr, dim: Any = None, keepdim: bool = False) -> Expr:
    return reduce(op, ex.cast(x, "bool"), [] if dim == [] else dims_of(x, dim))


rule(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_plain, "sum"))
rule(aten.prod.default, aten.prod.dim_int)(functools.partial(_plain, "prod"))
selecting(aten.amax, aten.max.default)(functools.partial(_plain, "max"))
selecting(aten.amin, aten.min.default)(functools.partial(_plain, "min"))
selecting(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_truth, "max"))
selecting(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_truth, "min"))


@rule(aten.mean.default, aten.mean.dim)
def _mean(call: Call, x: Expr, dim: Any = None, keepdim: bool = False, **_: Any) -> Expr:
    return mean(numeric(call, x), dims_of(x, dim))


@rule(aten.nansum.default)
def _nansum(call: Call, x: Expr, dim: Any = None, keepdim: bool = False, **_: Any) -> Expr:
    return _plain("sum", call, where(is_nan(x), 0, x) if x.dtype == "float32" else x, dim)


@selecting(aten.count_nonzero)
def _count_nonzero(call: Call, x: Expr, dim: Any = None) -> Expr:
    return _plain("sum", call, ex.cast(x, "bool"), dim)


@selecting(aten.aminmax.default)
def _aminmax(call: Call, x: Expr, dim: Any = None, keepdim: bool = False) -> list[Expr]:
    return [_plain(op, call, x, dim) for op in ("min", "max")]


def _extreme(op: str, call: Call, x: Expr, dim: Any = None, keepdim: bool = False) -> list[Expr]:
    """The extreme value, and the first place in row-major order that holds it."""
    if dim is None:
        x = ex.reshape(x, [product(x.shape)])
    x = ex.cast(x, "int32") if x.dtype == "bool" else x
    dims = dims_of(x, dim)
    if not dims:
        return [x, ex.full((), 0, "int64")]
    best, kind = reduce(op, x, dims), index_type(x.shape[dims[0]])
    holds = apply("eq", x, best) | is_nan(x)
    places = where(holds, ex.iota(x.shape, dims[0], kind), identity("min", kind))
    return [best, reduce("min", places, dims)]


selecting(aten.max.dim)(functools.partial(_extreme, "max"))
selecting(aten.min.dim)(functools.partial(_extreme, "min"))
selecting(aten.argmax)(lambda *args, **kwargs: _extreme("max", *args, **kwargs)[1])
selecting(aten.argmin)(lambda *args, **kwargs: _extreme("min", *args, **kwargs)[1])


@selecting(aten.linalg_vector_norm, aten.norm.Scalar, aten.norm.ScalarOpt_dim)
def _norm(call: Call, x: Expr, ord: Any = 2, dim: Any = None, *_: Any, **__: Any) -> Expr:
    x, dims, ord = numeric(call, x), dims_of(x, dim), 2 if ord is None else ord
    if ord == 2 and any(x.shape[dim] != 1 for dim in dims):
        return apply("sqrt", reduce("sum", x * x, dims))
    if ord in (1, 2, math.inf, -math.inf):
        return reduce({math.inf: "max", -math.inf: "min"}.get(ord, "sum"), absolute(x), dims)
    raise Unsupported("only the norms of order 1, 2 and infinity are lowered")


@rule(aten.logsumexp.default)
def _logsumexp(call: Call, x: Expr, dim: Any, keepdim: bool = False) -> Expr:
    x, dims = numeric(call, x), dims_of(x, dim)
    peak = reduce("max", x, dims)
    peak = where(apply("eq", absolute(peak), math.inf), 0, peak)
    return apply("log", reduce("sum", apply("exp", x - peak), dims)) + peak


@rule(aten._softmax)
def _softmax(call: Call, x: Expr, dim: int, half_to_float: bool = False) -> Expr:
    dims = dims_of(x, dim)
    weight = apply("exp", x - reduce("max", x, dims))
    return weight * (1 / reduce("sum", weight, dims))


@rule(aten._safe_softmax)
def _safe_softmax(call: Call, x: Expr, dim: int, dtype: Any = None) -> Expr:
    x = numeric(call, x)
    all_hidden = apply("eq", reduce("max", x, dims_of(x, dim)), -math.inf)
    return where(all_hidden, 0, _softmax(call, x, dim))


@rule(aten._log_softmax)
def _log_softmax(call: Call, x: Expr, dim: int, half_to_float: bool = False) -> Expr:
    dims = dims_of(x, dim)
    shifted = x - reduce("max", x, dims)
    return shifted - apply("log", reduce("sum", apply("exp", shifted), dims))


@rule(aten._softmax_backward_data)
def _softmax_backward(call: Call, grad: Expr, y: Expr, dim: int, input_dtype: Any = None) -> Expr:
    weighted = grad * y
    return y * (grad - reduce("sum", weighted, dims_of(weighted, dim)))


@rule(torch.ops.ascend.softmax_grad_ext)
def _softmax_grad_ext(call: Call, grad: Expr, y: Expr, scale: Any, dim: int) -> Expr:
    unscaled = _softmax_backward(call, call.number(grad), call.number(y), dim)
    return unscaled if scale is None else unscaled * call.number(scale)


@rule(aten._log_softmax_backward_data)
def _log_softmax_backward(call: Call, grad: Expr, y: Expr, dim: int, input_dtype: Any) -> Expr:
    return grad - apply("exp", y) * reduce("sum", grad, dims_of(y, dim))
