"""Arithmetic on sizes that are ints or sympy expressions. Nothing here adds a guard."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import sympy

from . import Axis, Size


def tidy(size: Size) -> Size:
    """An int if possible, else the one form in which equal polynomials compare equal."""
    return size if isinstance(size, int) else _expanded(size)


@functools.lru_cache(maxsize=4096)
def _expanded(size: sympy.Expr) -> Size:
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


def ceil_div(size: int, unit: int) -> int:
    """How many of `unit` it takes to cover `size`."""
    return -(-size // unit)


def round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is provably whole."""
    if isinstance(size, int) and isinstance(divisor, int):
        is_whole = divisor != 0 and size % divisor == 0
        return size // divisor if is_whole else None
    return _symbolic_quotient(size, divisor)


@functools.lru_cache(maxsize=4096)
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    if divisor == 0:
        return None
    ratio = sympy.sympify(size) / divisor
    if isinstance(divisor, sympy.Add):  # Other divisors cancel by themselves, and this is slow.
        ratio = sympy.cancel(ratio)
    numerator, denominator = ratio.as_numer_denom()
    return tidy(numerator) if denominator == 1 else None


def dense_strides(shape: Sequence[Size]) -> tuple[Size, ...]:
    """The strides of a contiguous tensor of this shape."""
    return tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))


def is_dense(shape: Sequence[Size], strides: Sequence[Size]) -> bool:
    """Whether the layout is contiguous. The stride of a dimension of size 1 does not matter."""
    dims = zip(shape, strides, dense_strides(shape))
    return all(size == 1 or stride == dense for size, stride, dense in dims)


@dataclass(frozen=True)
class Shapes:
    """What tracing knows about symbolic sizes: what it can prove, and their values in this call."""

    proves: Callable[[sympy.Basic], bool]
    estimate: Callable[[sympy.Expr], int]  # Guides choices of speed, never of correctness.

    def at_most(self, low: Size, high: Size) -> bool:
        """Whether `low <= high` is proved. False may mean only that it is not known."""
        gap = tidy(high - low)
        return gap >= 0 if isinstance(gap, int) else self.proves(sympy.Ge(gap, 0))

    def hint(self, size: Size) -> int:
        """The size in the call that is being compiled."""
        return size if isinstance(size, int) else self.estimate(size)

    def points(self, axes: Iterable[Axis]) -> int:
        """About how many times a loop over these axes runs."""
        return math.prod(self.hint(axis.size) for axis in axes)
