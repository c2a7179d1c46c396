"""Spells numbers so that Triton gives them the type and the value that the IR does."""

from __future__ import annotations

import math

from ...ir import Constant, Value
from ...ir.ops import FLOAT32_MAX
from .tile import TYPES

# Of float32. Triton takes a bare number outside this range for a float64, which Ascend lacks.
_SMALLEST_NORMAL = 2.0**-126
_ROUNDS_TO_INFINITY = 2.0**128 - 2.0**103


def literal(constant: float) -> str:
    return repr(constant) if math.isfinite(constant) else f'float("{constant}")'


def typed_constant(constant: float, dtype: str) -> str:
    if dtype == "bool":  # Triton's interpreter cannot fill an int1.
        return f"(tl.full((), {int(constant)}, tl.int32) != 0)"
    if dtype != "float32":
        return f"tl.full((), {int(constant)}, {TYPES[dtype]})"
    if abs(constant) >= _ROUNDS_TO_INFINITY:
        constant *= math.inf
    if constant == 0 and math.copysign(1, constant) < 0:
        return "(tl.full((), 0.0, tl.float32) * -1)"  # Triton drops the sign of a zero.
    return f"tl.full((), {literal(constant)}, tl.float32)"


def bare_constant(value: Value, dtype: str) -> str | None:
    """The value as a Python number, if it is one that Triton gives no wider a type."""
    if not isinstance(value, Constant):
        return None
    if dtype != "float32":
        return str(int(value.number)) if abs(value.number) < 2**31 else None
    constant = float(value.number)
    is_plain = _SMALLEST_NORMAL <= abs(constant) <= FLOAT32_MAX or repr(constant) == "0.0"
    return literal(constant) if is_plain or not math.isfinite(constant) else None
