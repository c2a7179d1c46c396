"""Works out a tensor that is built from positions alone, as a formula in its own indices.

So `tril`, a comparison of two `arange`s and transformers' search for packed sequences all come to
`key <= query`. The formula holds at every size.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence

import sympy
import torch
from torch.fx import Node

from ...graph import match
from ...graph.nodes import argument, is_tensor, shape_of, traced
from .scopes import Scopes

# The index along each axis, counted from the last, as broadcasting counts them.
AXES = sympy.symbols("axis0:8", integer=True, nonnegative=True)
KEY, QUERY = AXES[:2]
HIDING = -1e4  # A score that is this far below the others gets a weight of exactly 0.

AND = ("and_", "__and__", "logical_and", "bitwise_and")
OR = ("or_", "__or__", "logical_or", "bitwise_or")
NOT = ("invert", "__invert__", "logical_not", "bitwise_not")
_ZERO = sympy.S.Zero
_CASTS = ("cast", "bool", "int", "long", "copy", "expand")
_FILLS = {"ones": 1, "new_ones": 1, "ones_like": 1, "zeros": 0, "new_zeros": 0, "zeros_like": 0}
_FILLED_WITH = {"full": 1, "new_full": 2, "full_like": 1, "tensor": 0, "scalar_tensor": 0}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_COMPARISONS = {name: getattr(sympy, name.title()) for name in ("le", "lt", "ge", "gt", "eq", "ne")}


class _Unknown(Exception):
    pass


def _require(holds: object) -> None:
    if not holds:
        raise _Unknown


def cases(number: sympy.Expr) -> list[sympy.Expr]:
    """The values that a formula chooses among."""
    return [value for value, _ in number.args] if number.is_Piecewise else [number]


def compare(relation: Callable[..., sympy.Basic], a: sympy.Expr, b: sympy.Expr) -> sympy.Basic:
    if a.is_Piecewise:
        (first, condition), *rest = a.args
        others = sympy.Piecewise(*rest)
        return sympy.ITE(condition, compare(relation, first, b), compare(relation, others, b))
    if isinstance(a, sympy.Abs) and relation in (sympy.Le, sympy.Lt):
        return relation(a.args[0], b) & relation(-a.args[0], b)
    return relation(a, b)


class Formulas:
    """Booleans are held as 0 and 1."""

    def __init__(self, scopes: Scopes, is_guess: bool = False) -> None:
        self.scopes, self._is_guess = scopes, is_guess
        self._known: dict[Node, sympy.Expr | None] = {}

    @functools.cached_property
    def guesses(self) -> Formulas:
        """What they would be if each integer input counted up from 0, as positions mostly do."""
        return Formulas(self.scopes, is_guess=True)

    def of(self, node: Node) -> sympy.Expr | None:
        if (node := self.scopes.outer(node)) not in self._known:
            self._known[node] = None
            with contextlib.suppress(_Unknown):
                self._known[node] = self._checked(node)
        return self._known[node]

    def constant(self, value: object) -> float | None:
        found = self.of(value) if isinstance(value, Node) else value
        return float(found) if isinstance(found, int | float | sympy.Number) else None

    def _value(self, value: object) -> sympy.Expr:
        if (number := match.number(value)) is not None:
            is_whole = isinstance(number, bool) or number in (0, 1)
            return sympy.sympify(int(number) if is_whole else number)
        found = self.of(value) if isinstance(value, Node) else None
        _require(found is not None)
        return found

    def _truth(self, value: object) -> sympy.Basic:
        return compare(sympy.Ne, self._value(value), _ZERO)

    def _checked(self, node: Node) -> sympy.Expr:
        _require(is_tensor(node) and self.scopes.is_settled(node))
        value, dtype = traced(node), traced(node).dtype
        _require(value.dim() <= len(AXES) and not value.requires_grad)
        _require(not {"alpha", "out"} & node.kwargs.keys())
        found = self._derived(node)
        if isinstance(found, sympy.logic.boolalg.Boolean) and not found.is_Symbol:
            found = sympy.Piecewise((1, found), (0, True))
        found = sympy.piecewise_fold(found)
        if dtype == torch.bool:
            found = sympy.Piecewise((1, compare(sympy.Ne, found, _ZERO)), (0, True))
        elif dtype in (torch.int32, torch.int64):
            _require(all(own.is_integer for own in cases(found)))
        else:  # These types round or wrap, so they may hold only what masks are made of.
            low = HIDING if dtype.is_floating_point else -sympy.oo
            for own in cases(found):
                _require(own in (0, 1) or (own.is_Number and own is not sympy.nan and own <= low))
        single = (axis for axis, size in zip(AXES, shape_of(node)[::-1]) if size == 1)
        return found.xreplace(dict.fromkeys(single, _ZERO))

    def _derived(self, node: Node) -> sympy.Basic:
        kind, args = match.kind(node), node.args
        if node.op == "placeholder" and self._is_guess:
            _require(traced(node).dtype == torch.int64)
            return AXES[0]
        if kind in _FILLS:
            return sympy.Integer(_FILLS[kind])
        if kind in _FILLED_WITH:
            return self._value(argument(node, _FILLED_WITH[kind], "fill_value"))
        _require(args)
        if kind == "arange":
            _require(len(args) < 3 and not {"start", "end", "step"} & node.kwargs.keys())
            return AXES[0] + (self._value(args[0]) if len(args) == 2 else 0)
        if kind in _CASTS:
            return self._value(args[0])
        if kind == "getitem" and is_tensor(args[0]):
            return self._indexed(node, args[1] if isinstance(args[1], tuple) else args[1:])
        if match.is_reshape(node):
            sizes = (zip(AXES, shape_of(own)[::-1]) for own in (args[0], node))
            old, new = ({axis: size for axis, size in own if size != 1} for own in sizes)
            _require(list(old.values()) == list(new.values()))
            return self._value(args[0]).xreplace(dict(zip(old, new)))
        if kind in ("tril", "triu"):
            relation = sympy.Le if kind == "tril" else sympy.Ge
            kept = relation(KEY - QUERY, self._value(argument(node, 1, "diagonal", 0)))
            return sympy.Piecewise((self._value(args[0]), kept), (0, True))
        return self._along_last_axis(node) if kind in ("diff", "cumsum") else self._pointwise(node)

    def _pointwise(self, node: Node) -> sympy.Basic:
        kind, args = match.kind(node), node.args
        if kind in (*AND, *OR, *NOT):
            _require(traced(node).dtype == torch.bool)
            join = sympy.And if kind in AND else sympy.Or if kind in OR else sympy.Not
            _require(len(args) == (1 if kind in NOT else 2))
            return join(*map(self._truth, args))
        if kind == "abs":
            return sympy.Abs(self._value(args[0]))
        if kind in _ARITHMETIC and len(args) == 2:
            return _ARITHMETIC[kind](*map(self._value, args))
        if kind in _COMPARISONS and len(args) == 2:
            a, b = map(self._value, args)
            _require(not b.is_Piecewise)
            return compare(_COMPARISONS[kind], a, b)
        _require(len(args) == 3 and kind in ("where", "masked_fill"))
        condition, chosen, other = selection(node)
        first = self._value(chosen), self._truth(condition)
        return sympy.Piecewise(first, (self._value(other), True))

    def _indexed(self, node: Node, index: Sequence[object]) -> sympy.Expr:
        source = node.args[0]
        old, new = (list(AXES[: traced(own).dim()][::-1]) for own in (source, node))
        formula, places = self._value(source), []
        if all(map(is_tensor, index)):
            _require(len(index) == len(old))
            _require(all(traced(own).dtype in (torch.int32, torch.int64) for own in index))
            places = [self._value(own) for own in index]
        else:
            skipped = len(old) - sum(own is not None and own is not ... for own in index)
            for own in index if ... in index else (*index, ...):
                if own is ...:
                    places += [new.pop(0) for _ in range(skipped)]
                elif own is None:
                    new.pop(0)
                else:
                    _require(isinstance(own, slice) and own.step in (None, 1))
                    places.append(new.pop(0) + self._value(getattr(own, "start", 0) or 0))
        _require(all(own.is_nonnegative and not own.is_Piecewise for own in places))
        return formula.xreplace(dict(zip(old, places)))

    def _along_last_axis(self, node: Node) -> sympy.Expr:
        """Only where the result is the same all along it."""
        formula = self._value(node.args[0])
        if match.kind(node) == "cumsum":
            _require(formula == 0)
            return formula
        first = node.kwargs.get("prepend")
        _require(len(node.args) == 1 and node.kwargs.keys() <= {"prepend", "dim"})
        _require(node.kwargs.get("dim", -1) == -1 and first and shape_of(first)[-1] == 1)
        step = formula.xreplace({KEY: _ZERO}) - self._value(first)
        _require(sympy.expand(formula.xreplace({KEY: KEY + 1}) - formula - step) == 0)
        return step


def selection(node: Node) -> tuple[object, object, object]:
    """A `where` or a `masked_fill`: its condition, its result where that holds, and elsewhere."""
    a, b, c = node.args
    if match.kind(node) != "where":
        return b, c, a
    return (b, a, c) if node.op == "call_method" else (a, b, c)
