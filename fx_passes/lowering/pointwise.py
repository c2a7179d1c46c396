"""Arithmetic, comparisons, selections and casts."""

import functools
import math
from collections.abc import Callable
from functools import partial

import torch

from ..._torch_private import operators
from ...kernels.ir import expr as ex
from ...kernels.ir.expr import Expr, apply, where
from .rules import Argument, Call, Unsupported, as_value, discontinuous, elementwise, rounded

aten, prims = torch.ops.aten, torch.ops.prims


def formula(function: Callable[..., Expr], *targets: object, jumps: bool = False) -> None:
    """Lower operators whose arguments are all converted to the result's type."""
    register = discontinuous if jumps else elementwise
    register(*targets)(lambda call, *xs: function(*map(call.numeric, xs)))


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def absolute(x: Expr) -> Expr:
    return apply("abs", x) if x.dtype == "float32" else where(x < 0, -x, x)


def _remainder_toward_zero(a: Expr, b: Expr) -> Expr:
    if a.dtype == "float32":
        return apply("fmod", a, b)
    return apply("remainder", a, apply("valid_divisor", b))


def _passed_zero(remainder: Expr, divisor: Expr) -> Expr:
    return apply("ne", remainder, 0) & apply("xor", remainder < 0, divisor < 0)


def _remainder(a: Expr, b: Expr) -> Expr:
    remainder = _remainder_toward_zero(a, b)
    return where(_passed_zero(remainder, b), remainder + b, remainder)


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    if a.dtype == "float32":
        return apply("trunc", a / b)
    return apply("quotient", a, apply("valid_divisor", b))


def _floored_quotient(a: Expr, b: Expr) -> Expr:
    remainder = _remainder_toward_zero(a, b)
    quotient = (a - remainder) / b if a.dtype == "float32" else _truncated_quotient(a, b)
    quotient = where(_passed_zero(remainder, b), quotient - 1, quotient)
    if a.dtype != "float32":
        return quotient
    whole = apply("floor", quotient)  # The division may have fallen just short of it.
    whole = where(quotient - whole > 0.5, whole + 1, whole)
    whole = where(apply("eq", quotient, 0), a / b * 0, whole)  # With the quotient's sign.
    return where(apply("eq", b, 0), a / b, whole)


def _times_power(x: Expr, base: float, whole: Expr) -> Expr:
    """`x * base ** whole`, in factors that each fit a float. Exact for a base of 2."""
    left, is_negative = absolute(whole), whole < 0
    for bit in (64, 64, 32, 16, 8, 4, 2, 1) if base == 2 else (16, 16, 8, 4, 2, 1):
        factor = where(left >= bit, where(is_negative, base**-bit, base**bit), 1)
        x, left = x * factor, where(left >= bit, left - bit, left)
    return x


def _within_exponents(x: Expr) -> Expr:
    return apply("minimum", apply("maximum", x, -160), 160)


def _exp2(x: Expr) -> Expr:
    """Whole powers, which scales for quantisation rely on, come out exact."""
    x = _within_exponents(x)
    whole = apply("trunc", x)
    return _times_power(apply("exp", (x - whole) * math.log(2)), 2.0, whole)


def _logarithm(base: float, x: Expr) -> Expr:
    """Taken from the nearest whole power, so that its floor and its ceiling are right."""
    per_unit = 1 / math.log(base)
    whole = apply("floor", _within_exponents(apply("log", x) * per_unit) + 0.5)
    return whole + apply("log", _times_power(x, base, -whole)) * per_unit


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    total = apply("maximum", a, b) + apply("log1p", apply("exp", -absolute(a - b)))
    return where(apply("eq", a, b) & apply("eq", absolute(a), math.inf), a, total)


def _times_log(log: str, x: Expr, y: Expr) -> Expr:
    return where(apply("eq", x, 0) & ~is_nan(y), 0, x * apply(log, y))


_PRIMITIVES = "neg sqrt rsqrt exp expm1 log log1p tanh erf sin cos maximum minimum"
for _name in _PRIMITIVES.split():
    formula(partial(apply, _name), getattr(aten, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    _whole = partial(lambda op, x: apply(op, x) if x.dtype == "float32" else x, _name)
    formula(_whole, getattr(aten, _name).default, jumps=True)
formula(absolute, aten.abs)
formula(lambda x: 1 / x, aten.reciprocal)
formula(partial(_logarithm, 2.0), aten.log2)
formula(partial(_logarithm, 10.0), aten.log10)
formula(lambda x: ex.cast(x > 0, x.dtype) - ex.cast(x < 0, x.dtype), aten.sign, aten.sgn)
formula(lambda a, b: where((a > b) | is_nan(b), a, b), aten.fmax)
formula(lambda a, b: where((a < b) | is_nan(b), a, b), aten.fmin)
formula(partial(apply, "maximum"), aten.clamp_min)
formula(partial(apply, "minimum"), aten.clamp_max)
formula(_remainder_toward_zero, aten.fmod, jumps=True)
formula(_remainder, aten.remainder, jumps=True)
formula(_exp2, aten.exp2)
formula(_log_add_exp, aten.logaddexp)
formula(partial(_times_log, "log"), aten.xlogy)
formula(partial(_times_log, "log1p"), aten.special_xlog1py)


def _sum(op: str, call: Call, a: Argument, b: Argument, alpha: Argument = 1) -> Expr:
    is_plain, b = isinstance(alpha, int | float) and alpha == 1, call.numeric(b)
    return apply(op, call.numeric(a), b if is_plain else b * call.numeric(alpha))


def _plus_scaled(op: str, call: Call, x: Expr, a: Expr, b: Expr, value: Argument = 1) -> Expr:
    return call.numeric(x) + apply(op, call.number(value) * call.numeric(a), call.numeric(b))


elementwise(aten.add.Tensor, aten.add.Scalar)(partial(_sum, "add"))
elementwise(aten.sub.Tensor, aten.sub.Scalar)(partial(_sum, "sub"))
elementwise(aten.rsub)(lambda call, a, b, alpha=1: _sum("sub", call, b, a, alpha))
elementwise(aten.addcmul)(partial(_plus_scaled, "mul"))
elementwise(aten.addcdiv)(partial(_plus_scaled, "div"))


def _factor(call: Call, x: Argument) -> Expr:
    """Eager multiplies and divides a half tensor by a single number without rounding the number."""
    return call.numeric(x) if isinstance(x, Expr) and x.shape else call.number(x)


@elementwise(aten.div, aten.true_divide)
def _div(call: Call, a: Argument, b: Argument, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return call.numeric(a) / _factor(call, b)
    if call.first.dtype in (torch.float16, torch.bfloat16):
        raise Unsupported("eager rounds a quotient of halves in steps that differ by device")
    divide = _floored_quotient if rounding_mode == "floor" else _truncated_quotient
    return divide(call.numeric(a), call.numeric(b))


elementwise(aten.mul.Tensor, aten.mul.Scalar)(lambda call, a, b: call.numeric(a) * _factor(call, b))
discontinuous(aten.floor_divide)(partial(_div, rounding_mode="floor"))


@elementwise(aten.lerp)
def _lerp(call: Call, start: Expr, end: Expr, weight: Argument) -> Expr:
    start, end, weight = call.numeric(start), call.numeric(end), call.number(weight)
    gap = end - start  # From the nearer end, so that weights of 0 and 1 are exact.
    return where(absolute(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@elementwise(aten.pow)
def _pow(call: Call, base: Argument, exponent: Argument) -> Expr:
    x = call.numeric(base)
    if isinstance(exponent, int | float):
        if exponent in (0, 1, 2, 3, 4):
            factors = [x] * int(exponent) or [as_value(1, x.dtype)]
            return functools.reduce(Expr.__mul__, factors)
        if x.dtype == "float32" and exponent in (0.5, -0.5):
            return apply("sqrt" if exponent > 0 else "rsqrt", x)
        if x.dtype == "float32" and exponent in (-1, -2):
            return 1 / (x if exponent == -1 else x * x)
    if x.dtype != "float32":
        raise Unsupported("only small whole powers of integers are lowered")
    return apply("pow", x, call.numeric(exponent))


@elementwise(aten.clamp)
def _clamp(call: Call, x: Expr, min: Argument | None = None, max: Argument | None = None) -> Expr:
    x = call.numeric(x)
    x = x if min is None else apply("maximum", x, call.numeric(min))
    return x if max is None else apply("minimum", x, call.numeric(max))


def _compare(op: str, call: Call, a: Argument, b: Argument) -> Expr:
    dtype = call.common_type(a, b)
    return apply(op, call.numeric(a, dtype), call.numeric(b, dtype))


def _bitwise(op: str, dtype: torch.dtype | None, call: Call, a: Argument, b: Argument) -> Expr:
    return apply(op, call.convert(a, dtype), call.convert(b, dtype))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _operator = getattr(aten, _name)
    discontinuous(_operator.Tensor, _operator.Scalar)(partial(_compare, _name))
for _name in ("and", "or", "xor"):
    elementwise(getattr(aten, f"bitwise_{_name}"))(partial(_bitwise, _name, None))
    discontinuous(getattr(aten, f"logical_{_name}"))(partial(_bitwise, _name, torch.bool))
discontinuous(aten.logical_not)(lambda call, x: ~ex.cast(x, "bool"))
elementwise(aten.bitwise_not)(lambda call, x: ~x if x.dtype == "bool" else -1 - x)
discontinuous(aten.isnan)(lambda call, x: is_nan(ex.cast(x, "float32")))
discontinuous(aten.isinf)(lambda call, x: apply("eq", absolute(ex.cast(x, "float32")), math.inf))


@elementwise(aten.where.self)
def _where(call: Call, condition: Expr, a: Argument, b: Argument) -> Expr:
    return where(ex.cast(condition, "bool"), call.convert(a), call.convert(b))


@elementwise(aten._to_copy, prims.convert_element_type)
def _cast(call: Call, x: Argument, *_: object, **options: object) -> Expr:
    if options.get("pin_memory"):
        raise Unsupported("it pins memory")
    if isinstance(x, Expr) and isinstance(source := call.traced.get(x), torch.Tensor):
        x = rounded(x, source.dtype)
    return call.convert(x)


_OVERWRITES = aten.copy.default, aten.copy_.default, aten.fill.Scalar, aten.fill.Tensor
elementwise(*_OVERWRITES)(lambda call, destination, source, non_blocking=False: _cast(call, source))
elementwise(aten.masked_fill)(lambda call, x, mask, value: _where(call, mask, value, x))
elementwise(aten.clone, aten.lift_fresh_copy)(lambda call, x, memory_format=None: x)
elementwise(aten.zero.default)(lambda call, x: call.convert(0))


@elementwise(operators.fma)
def _fma(call: Call, a: Expr, b: Argument, c: Expr) -> Expr:
    """Dynamo's spelling of `addcmul_`, `addcdiv_` and `add_` with a coefficient."""
    return call.numeric(a) * _factor(call, b) + call.numeric(c)


@elementwise(aten.native_dropout_backward)
def _dropout_backward(call: Call, grad: Expr, mask: Expr, scale: Argument) -> Expr:
    return grad * ex.cast(mask, grad.dtype) * call.number(scale)
