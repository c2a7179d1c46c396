"""Arithmetic, comparisons, selections and casts."""

import math
from collections.abc import Callable
from functools import partial

import torch

from ..._torch_private import operators
from ...kernels.ir import expr as ex
from ...kernels.ir.expr import Expr, apply, where
from .rules import Argument, Call, Unsupported, as_value, discontinuous, elementwise, rounded

aten = torch.ops.aten
prims = torch.ops.prims

# Two to this power is infinite in float32, and two to its negative is 0.
_LARGEST_EXPONENT = 160


def formula(function: Callable[..., Expr], *targets: object, is_continuous: bool = True) -> None:
    """Make `function` the rule of operators whose arguments are all converted to the result's type.

    If it is not continuous, its half-type operands are given eager's very bits.
    """

    def lower(call: Call, *operands: Argument) -> Expr:
        return function(*map(call.numeric, operands))

    register = elementwise if is_continuous else discontinuous
    register(*targets)(lower)


def is_nan(x: Expr) -> Expr:
    return apply("ne", x, x)


def is_infinite(x: Expr) -> Expr:
    return apply("eq", absolute(x), math.inf)


def absolute(x: Expr) -> Expr:
    if x.dtype == "float32":
        return apply("abs", x)
    return where(x < 0, -x, x)


def clamped(x: Expr, low: ex.Operand, high: ex.Operand) -> Expr:
    return apply("minimum", apply("maximum", x, low), high)


# Operators that are one row of the IR's table, or little more


def _to_whole_number(op: str, x: Expr) -> Expr:
    return apply(op, x) if x.dtype == "float32" else x


def _sign(x: Expr) -> Expr:
    return ex.cast(x > 0, x.dtype) - ex.cast(x < 0, x.dtype)


def _fmax(a: Expr, b: Expr) -> Expr:
    return where((a > b) | is_nan(b), a, b)


def _fmin(a: Expr, b: Expr) -> Expr:
    return where((a < b) | is_nan(b), a, b)


for _name in ("neg", "sqrt", "rsqrt", "maximum", "minimum"):
    formula(partial(apply, _name), getattr(aten, _name))
for _name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"):
    formula(partial(apply, _name), getattr(aten, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    formula(partial(_to_whole_number, _name), getattr(aten, _name).default, is_continuous=False)

formula(absolute, aten.abs)
formula(lambda x: 1 / x, aten.reciprocal)
formula(_sign, aten.sign, aten.sgn, is_continuous=False)
formula(_fmax, aten.fmax)
formula(_fmin, aten.fmin)
formula(partial(apply, "maximum"), aten.clamp_min)
formula(partial(apply, "minimum"), aten.clamp_max)


@elementwise(aten.clamp)
def _clamp(call: Call, x: Expr, min: Argument | None = None, max: Argument | None = None) -> Expr:
    x = call.numeric(x)
    if min is not None:
        x = apply("maximum", x, call.numeric(min))
    if max is not None:
        x = apply("minimum", x, call.numeric(max))
    return x


# Sums and products


def _scaled(call: Call, x: Argument, alpha: Argument) -> Expr:
    if isinstance(alpha, int | float) and alpha == 1:
        return call.numeric(x)
    return call.numeric(x) * call.numeric(alpha)


def _factor(call: Call, x: Argument) -> Expr:
    """Eager multiplies and divides a half tensor by a single number without rounding the number."""
    if isinstance(x, Expr) and x.shape:
        return call.numeric(x)
    return call.unrounded(x)


@elementwise(aten.add.Tensor, aten.add.Scalar)
def _add(call: Call, a: Argument, b: Argument, alpha: Argument = 1) -> Expr:
    return call.numeric(a) + _scaled(call, b, alpha)


@elementwise(aten.sub.Tensor, aten.sub.Scalar)
def _sub(call: Call, a: Argument, b: Argument, alpha: Argument = 1) -> Expr:
    return call.numeric(a) - _scaled(call, b, alpha)


@elementwise(aten.rsub)
def _rsub(call: Call, a: Argument, b: Argument, alpha: Argument = 1) -> Expr:
    return _sub(call, b, a, alpha)


@elementwise(aten.mul.Tensor, aten.mul.Scalar)
def _mul(call: Call, a: Argument, b: Argument) -> Expr:
    return call.numeric(a) * _factor(call, b)


@elementwise(aten.addcmul)
def _addcmul(call: Call, x: Expr, a: Expr, b: Expr, value: Argument = 1) -> Expr:
    return call.numeric(x) + call.unrounded(value) * call.numeric(a) * call.numeric(b)


@elementwise(aten.addcdiv)
def _addcdiv(call: Call, x: Expr, a: Expr, b: Expr, value: Argument = 1) -> Expr:
    return call.numeric(x) + call.unrounded(value) * call.numeric(a) / call.numeric(b)


@elementwise(operators.fma)
def _fma(call: Call, a: Expr, b: Argument, c: Expr) -> Expr:
    """Dynamo's spelling of `addcmul_`, `addcdiv_` and `add_` with a coefficient."""
    return call.numeric(a) * _factor(call, b) + call.numeric(c)


@elementwise(aten.lerp)
def _lerp(call: Call, start: Expr, end: Expr, weight: Argument) -> Expr:
    start = call.numeric(start)
    end = call.numeric(end)
    weight = call.unrounded(weight)
    gap = end - start
    # From the nearer end, so that weights of 0 and 1 are exact.
    return where(absolute(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@elementwise(aten.native_dropout_backward)
def _dropout_backward(call: Call, grad: Expr, mask: Expr, scale: Argument) -> Expr:
    return grad * ex.cast(mask, grad.dtype) * call.unrounded(scale)


# Quotients and remainders. The IR rounds toward zero, as C does; Python rounds down.


def _remainder_toward_zero(a: Expr, b: Expr) -> Expr:
    if a.dtype == "float32":
        return apply("fmod", a, b)
    return apply("remainder", a, apply("valid_divisor", b))


def _has_other_sign(remainder: Expr, divisor: Expr) -> Expr:
    """Where rounding toward zero and rounding down differ."""
    return apply("ne", remainder, 0) & apply("xor", remainder < 0, divisor < 0)


def _remainder(a: Expr, b: Expr) -> Expr:
    remainder = _remainder_toward_zero(a, b)
    return where(_has_other_sign(remainder, b), remainder + b, remainder)


def _truncated_quotient(a: Expr, b: Expr) -> Expr:
    if a.dtype == "float32":
        return apply("trunc", a / b)
    return apply("quotient", a, apply("valid_divisor", b))


def _floored_quotient(a: Expr, b: Expr) -> Expr:
    is_float = a.dtype == "float32"
    remainder = _remainder_toward_zero(a, b)
    quotient = (a - remainder) / b if is_float else _truncated_quotient(a, b)
    quotient = where(_has_other_sign(remainder, b), quotient - 1, quotient)
    if not is_float:
        return quotient
    whole = apply("floor", quotient)
    whole = where(quotient - whole > 0.5, whole + 1, whole)  # The division fell just short.
    whole = where(apply("eq", quotient, 0), a / b * 0, whole)  # A zero of the quotient's sign.
    return where(apply("eq", b, 0), a / b, whole)


formula(_remainder_toward_zero, aten.fmod, is_continuous=False)
formula(_remainder, aten.remainder, is_continuous=False)


@elementwise(aten.div, aten.true_divide)
def _div(call: Call, a: Argument, b: Argument, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return call.numeric(a) / _factor(call, b)
    if call.first_result.dtype in (torch.float16, torch.bfloat16):
        raise Unsupported("eager rounds a quotient of halves in steps that differ by device")
    divide = _floored_quotient if rounding_mode == "floor" else _truncated_quotient
    return divide(call.numeric(a), call.numeric(b))


@discontinuous(aten.floor_divide)
def _floor_divide(call: Call, a: Argument, b: Argument) -> Expr:
    return _div(call, a, b, rounding_mode="floor")


# Powers and logarithms


def _times_power(x: Expr, base: float, whole: Expr) -> Expr:
    """`x * base ** whole`, in factors that each fit a float. Exact for a base of 2.

    The factors are like binary digits: `2 ** 73` is `2 ** 64 * 2 ** 8 * 2 ** 1`.
    """
    exponents = (64, 64, 32, 16, 8, 4, 2, 1) if base == 2 else (16, 16, 8, 4, 2, 1)
    remaining = absolute(whole)
    is_negative = whole < 0
    for exponent in exponents:
        power = where(is_negative, base**-exponent, base**exponent)
        x = x * where(remaining >= exponent, power, 1)
        remaining = where(remaining >= exponent, remaining - exponent, remaining)
    return x


def _exp2(x: Expr) -> Expr:
    """Whole powers, which scales for quantisation rely on, come out exact."""
    x = clamped(x, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    whole = apply("trunc", x)
    fractional_power = apply("exp", (x - whole) * math.log(2))
    return _times_power(fractional_power, 2.0, whole)


def _logarithm(base: float, x: Expr) -> Expr:
    """Taken from the nearest whole power, so that its floor and its ceiling are right."""
    per_unit = 1 / math.log(base)
    rough = clamped(apply("log", x) * per_unit, -_LARGEST_EXPONENT, _LARGEST_EXPONENT)
    whole = apply("floor", rough + 0.5)
    return whole + apply("log", _times_power(x, base, -whole)) * per_unit


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    total = apply("maximum", a, b) + apply("log1p", apply("exp", -absolute(a - b)))
    # The difference of two like infinities is NaN.
    return where(apply("eq", a, b) & is_infinite(a), a, total)


def _times_log(log: str, x: Expr, y: Expr) -> Expr:
    """`x * log(y)`, but 0 where `x` is, unless `y` is NaN."""
    return where(apply("eq", x, 0) & ~is_nan(y), 0, x * apply(log, y))


formula(_exp2, aten.exp2)
formula(partial(_logarithm, 2.0), aten.log2)
formula(partial(_logarithm, 10.0), aten.log10)
formula(_log_add_exp, aten.logaddexp)
formula(partial(_times_log, "log"), aten.xlogy)
formula(partial(_times_log, "log1p"), aten.special_xlog1py)


@elementwise(aten.pow)
def _pow(call: Call, base: Argument, exponent: Argument) -> Expr:
    x = call.numeric(base)
    constant = exponent if isinstance(exponent, int | float) else None
    if constant == 0:
        return as_value(1, x.dtype)
    if constant in (1, 2, 3, 4):
        power = x
        for _ in range(int(constant) - 1):
            power = power * x
        return power
    if x.dtype != "float32":
        raise Unsupported("only small whole powers of integers are lowered")
    match constant:
        case 0.5:
            return apply("sqrt", x)
        case -0.5:
            return apply("rsqrt", x)
        case -1:
            return 1 / x
        case -2:
            return 1 / (x * x)
    return apply("pow", x, call.numeric(exponent))


# Comparisons and logic


def _compare(op: str, call: Call, a: Argument, b: Argument) -> Expr:
    dtype = call.common_type(a, b)
    return apply(op, call.numeric(a, dtype), call.numeric(b, dtype))


def _bitwise(op: str, call: Call, a: Argument, b: Argument) -> Expr:
    return apply(op, call.convert(a), call.convert(b))


def _logical(op: str, call: Call, a: Argument, b: Argument) -> Expr:
    return apply(op, call.convert(a, torch.bool), call.convert(b, torch.bool))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _operator = getattr(aten, _name)
    discontinuous(_operator.Tensor, _operator.Scalar)(partial(_compare, _name))
for _name in ("and", "or", "xor"):
    elementwise(getattr(aten, f"bitwise_{_name}"))(partial(_bitwise, _name))
    discontinuous(getattr(aten, f"logical_{_name}"))(partial(_logical, _name))


@discontinuous(aten.logical_not)
def _logical_not(call: Call, x: Expr) -> Expr:
    return ~ex.cast(x, "bool")


@elementwise(aten.bitwise_not)
def _bitwise_not(call: Call, x: Expr) -> Expr:
    return ~x if x.dtype == "bool" else -1 - x


@discontinuous(aten.isnan)
def _isnan(call: Call, x: Expr) -> Expr:
    return is_nan(ex.cast(x, "float32"))


@discontinuous(aten.isinf)
def _isinf(call: Call, x: Expr) -> Expr:
    return is_infinite(ex.cast(x, "float32"))


# Selections, casts and copies


@elementwise(aten.where.self)
def _where(call: Call, condition: Expr, a: Argument, b: Argument) -> Expr:
    return where(ex.cast(condition, "bool"), call.convert(a), call.convert(b))


@elementwise(aten.masked_fill)
def _masked_fill(call: Call, x: Expr, mask: Expr, value: Argument) -> Expr:
    return _where(call, mask, value, x)


@elementwise(aten._to_copy, prims.convert_element_type)
def _cast(call: Call, x: Argument, *_: object, **options: object) -> Expr:
    if options.get("pin_memory"):
        raise Unsupported("it pins memory")
    if isinstance(x, Expr):
        source = call.fake_values.get(x)
        if isinstance(source, torch.Tensor):
            x = rounded(x, source.dtype)  # Widening a half must not bring back bits that it lacks.
    return call.convert(x)


@elementwise(aten.copy.default, aten.copy_.default, aten.fill.Scalar, aten.fill.Tensor)
def _overwrite(call: Call, destination: Expr, source: Argument, non_blocking: bool = False) -> Expr:
    return _cast(call, source)


@elementwise(aten.clone, aten.lift_fresh_copy)
def _clone(call: Call, x: Expr, memory_format: object = None) -> Expr:
    return x


@elementwise(aten.zero.default)
def _zero(call: Call, x: Expr) -> Expr:
    return call.convert(0)
