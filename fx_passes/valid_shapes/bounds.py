"""What is known about valid extents, so that kernels and passes can compare them with no guard.

An extent `u0` of a tile with 8 rows is known to lie from 0 to 8. To prove `u0 + 2 <= 10`, the gap
`8 - u0` is taken at whichever end of that range makes it least, and is found not to be negative.
"""

import functools
from collections import defaultdict

import sympy

from ...kernels.ir import Size
from ...kernels.ir.sizes import Shapes, tidy
from ..graph.symbols import symbols_in


class Bounds:
    """Extends what is known about sizes with the limits of extents, none of which is negative.

    A limit mentions only older symbols, so it holds wherever its own symbol has a value.
    """

    def __init__(self, base: Shapes) -> None:
        self._base = base
        self.hints: dict[sympy.Symbol, int] = {}  # A likely value for each extent, oldest first.
        self._limits: dict[sympy.Symbol, dict[Size, None]] = defaultdict(dict)  # Ordered sets.

    def limit(self, extent: Size, highest: Size) -> None:
        """Note that `extent <= highest`, if `extent` is one of ours and `highest` is older."""
        if extent not in self.hints:
            return
        extents = list(self.hints)
        not_older = extents[extents.index(extent) :]
        if symbols_in([highest]).isdisjoint(not_older):
            self._limits[extent][highest] = None

    def shapes(self) -> Shapes:
        """For the passes that follow."""
        return Shapes(functools.cache(self._proves), functools.cache(self._estimate))

    def at_most(self, low: Size, high: Size) -> bool:
        """Whether `low <= high` is proved, by taking the extents out one by one, newest first."""
        gap = tidy(high - low)
        present = [symbol for symbol in self.hints if symbol in symbols_in([gap])]
        if not present:
            return self._base.at_most(0, gap)
        newest = present[-1]
        at_zero = tidy(gap.subs(newest, 0))
        slope = tidy(gap.coeff(newest))
        if tidy(at_zero + slope * newest) != gap:
            return False  # It is not linear.
        if self.at_most(0, slope):
            return self.at_most(0, at_zero)
        if not self.at_most(slope, 0):
            return False
        return any(self.at_most(0, at_zero + slope * highest) for highest in self._limits[newest])

    def _proves(self, claim: sympy.Basic) -> bool:
        if isinstance(claim, sympy.Ge) and claim.free_symbols & self.hints.keys():
            return self.at_most(claim.rhs, claim.lhs)
        return self._base.proves(claim)

    def _estimate(self, size: sympy.Expr) -> int:
        if not size.free_symbols & self.hints.keys():
            return self._base.estimate(size)
        return max(1, self._base.hint(tidy(size.subs(self.hints))))
