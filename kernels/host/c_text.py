"""The small pieces of C that both halves of the emitter write: types, numbers and loops."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager

from .. import ir
from ..ir.ops import identity
from ..ir.printer import Code, product_text

# The short names are typedefs in `c_math.h`.
VALUE_TYPES = {"bool": "i32", "int32": "i32", "int64": "i64", "float32": "float"}
MEMORY_TYPES = VALUE_TYPES | {"bool": "u8", "float16": "u16", "bfloat16": "u16"}


class CCode(Code):
    def block(self, head: str = "") -> AbstractContextManager[None]:
        return self.under(f"{head} {{".lstrip(), "}")

    def loop(self, name: object, start: object, end: object) -> AbstractContextManager[None]:
        return self.block(f"for (i64 {name} = {start}; {name} < {end}; {name}++)")


def literal(number: bool | int | float, dtype: str) -> str:
    if dtype != "float32":
        if number <= -(2**31):  # C reads the magnitude first, and the least integer's overflows.
            return f"(-{-number - 1}LL - 1)"
        return str(int(number))
    if math.isnan(number):
        return "NAN_F"
    if math.isinf(number):
        return "INF" if number > 0 else "-INF"
    return f"(float){float(number)!r}"


def neutral(reduction: str, dtype: str) -> str:
    return literal(identity(reduction, dtype), dtype)


def times(factors: Iterable[ir.Size]) -> str:
    """A product that can be a divisor: it is in brackets if it has several factors."""
    text = product_text(factors)
    return f"({text})" if " * " in text else text
