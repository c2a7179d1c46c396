"""The operator table. Both emitters read it, so a new pointwise operator is one row.

A template's `{0}`, `{1}`, `{2}` are names of operands and `{type}` is the result's type. Operands
have one type, except for the condition of `where`, `valid_label` and `cast`'s operand. Functions
that C lacks, or cannot vectorise, are in `c_math.h`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

FLOAT32_MAX = 2.0**128 - 2.0**104
FLOAT32_OVERFLOW = 2.0**128 - 2.0**103  # From here on, a number rounds to infinity.
CONDITIONS = {"where": 0, "valid_label": 1}  # The position of the operand that is a bool.


@dataclass(frozen=True)
class Op:
    c: str
    triton: str | None  # None: Ascend has no fast and exact form, so the operator stays in eager.
    cost: int = 1  # In additions.
    gives_bool: bool = False


class KernelError(NamedTuple):
    """An error that a host kernel reports by setting `bit` in its result."""

    bit: int
    exception: type[Exception]
    message: str


# The last two are named for the rows of OPS that make the checks, whose C has the bit written out.
ERRORS = {
    "memory": KernelError(1, MemoryError, "a kernel could not allocate its row buffers"),
    "valid_label": KernelError(2, IndexError, "Target is out of bounds."),
    "valid_divisor": KernelError(4, RuntimeError, "ZeroDivisionError"),
}


def _infix(symbol: str, gives_bool: bool = False) -> Op:
    """An operator that C and Triton spell alike."""
    template = f"{{0}} {symbol} {{1}}"
    return Op(template, template, gives_bool=gives_bool)


OPS = {
    "add": _infix("+"),
    "sub": _infix("-"),
    "mul": _infix("*"),
    "and": _infix("&"),
    "or": _infix("|"),
    "xor": _infix("^"),
    "eq": _infix("==", gives_bool=True),
    "ne": _infix("!=", gives_bool=True),
    "lt": _infix("<", gives_bool=True),
    "le": _infix("<=", gives_bool=True),
    "gt": _infix(">", gives_bool=True),
    "ge": _infix(">=", gives_bool=True),
    "neg": Op("-{0}", "{0} * -1"),  # Triton's `-x` is `0 - x`, which loses the sign of 0.
    "not": Op("{0} ^ 1", "{0} ^ True"),  # Of a bool.
    "where": Op("{0} ? {1} : {2}", "tl.where({0}, {1}, {2})"),
    "maximum": Op("MAXIMUM({0}, {1})", "maximum({0}, {1})", 2),  # NaN wins.
    "minimum": Op("MINIMUM({0}, {1})", "minimum({0}, {1})", 2),
    "cast": Op("({type}){0}", "{0}.to({type})"),  # Never to bool: that is `ne`.
    # Floats only.
    "round_float16": Op("from_float16(to_float16({0}))", "rounded({0}, tl.float16)", 4),
    "round_bfloat16": Op("round_bfloat16({0})", "rounded({0}, tl.bfloat16)", 4),
    "div": Op("{0} / {1}", "{0} / {1}", 4),
    "abs": Op("__builtin_fabsf({0})", "tl.abs({0})"),
    "floor": Op("__builtin_floorf({0})", "tl.floor({0})"),
    "ceil": Op("__builtin_ceilf({0})", "tl.ceil({0})"),
    "trunc": Op("__builtin_truncf({0})", "tl.where({0} < 0, tl.ceil({0}), tl.floor({0}))"),
    "round": Op("__builtin_rintf({0})", "round_to_even({0})"),
    "sqrt": Op("__builtin_sqrtf({0})", "tl.sqrt({0})", 6),
    "rsqrt": Op("1.0f / __builtin_sqrtf({0})", "tl.rsqrt({0})", 10),
    "exp": Op("exp_f({0})", "tl.exp({0})", 16),
    "expm1": Op("expm1_f({0})", "expm1({0})", 24),
    "log": Op("log_f({0})", "tl.log({0})", 20),
    "log1p": Op("log1p_f({0})", "log1p({0})", 28),
    "tanh": Op("tanh_f({0})", "tanh({0})", 28),
    "erf": Op("erf_f({0})", "tl.erf({0})", 32),
    "sin": Op("sin_f({0})", "tl.sin({0})", 80),
    "cos": Op("cos_f({0})", "tl.cos({0})", 80),
    "pow": Op("__builtin_powf({0}, {1})", None, 300),
    "fmod": Op("__builtin_fmodf({0}, {1})", None, 300),
    # Integers only. Both round toward zero.
    "quotient": Op("{1} == -1 ? -{0} : {0} / {1}", None, 40),
    "remainder": Op("{1} == -1 ? 0 : {0} % {1}", None, 40),
    # Checks. An NPU cannot raise without stalling, so there a bad label makes the loss NaN.
    "valid_label": Op("(status |= {1} ? 0 : 2, {0})", 'tl.where({1}, {0}, float("nan"))'),
    "valid_divisor": Op("(status |= {0} ? 0 : 4, {0} ? {0} : 1)", None),
}


class ReductionOp(NamedTuple):
    combine: str  # A row of OPS.
    triton: str  # `{0}` is a block and `{1}` an axis of it.


# No reduction is over bools: `any` and `all` are `max` and `min` of int32.
REDUCTIONS = {
    "sum": ReductionOp("add", "tl.sum({0}, {1})"),
    "prod": ReductionOp("mul", "product({0}, {1})"),
    "max": ReductionOp("maximum", "largest({0}, {1})"),  # NaN wins.
    "min": ReductionOp("minimum", "smallest({0}, {1})"),
}


def identity(reduction: str, dtype: str) -> int | float:
    """The result of reducing nothing, which also changes no other result."""
    if reduction in ("sum", "prod"):
        number = 1 if reduction == "prod" else 0
        return float(number) if dtype == "float32" else number
    if dtype == "float32":
        return -math.inf if reduction == "max" else math.inf
    limit = 2 ** (31 if dtype == "int32" else 63)
    return -limit if reduction == "max" else limit - 1
