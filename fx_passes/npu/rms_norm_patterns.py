"""Finds RMS norm and its gradient among the plain operators that spell them out.

Factors may come in any order and grouping, with casts between them, so products are compared as
multisets of factors. With `r = rsqrt(mean(x * x) + eps)` over rows of `n` elements:

    y  = x * r * w
    dx = g * w * r - x * r**3 * sum(g * w * x) / n
    dw = sum(g * x * r) over all rows
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from torch.fx import Node

from ...kernels.ir import Size
from ..graph import match
from ..graph.match import Op, Var, kind
from ..graph.nodes import argument, fake_value, is_tensor, shape_of

_ARITHMETIC = ("mul", "div", "add", "pow", "sum", "cast", "copy", "detach", "expand")
_REACH = 12  # Operators between the anchor of a pattern and its result.


@dataclass
class Forward:
    x: Node
    weight: Node
    epsilon: float | Node  # With `dynamic=True`, a float arrives as a 0-d CPU tensor.
    result: Node
    rstd: Node


@dataclass
class Backward:
    grad: Node
    x: Node
    weight: Node
    rstd: Node
    result: Node  # The gradient of `x`, plus `addends`.
    addends: list[Node]
    weight_grad: Node | None


def _repeats(node: Node) -> bool:
    """Whether it has exactly the values of its first operand."""
    return match.is_same_values(node) or kind(node) == "detach"


def _product(root: Node, atoms: Collection[Node], x: Node) -> tuple[Size, Counter[Node]]:
    """A coefficient and factors. It sees through rounding only to the type of `x`."""

    def is_transparent(node: Node) -> bool:
        return _rounds_like(node, x) or _repeats(node) or kind(node) == "expand"

    def is_factor(node: Node) -> bool:
        return node in atoms or fake_value(node).dim() < fake_value(x).dim()

    product = match.product_of(root, is_factor, is_transparent)
    tensors = product.tensors() or Counter([root])
    factors = Counter(match.source(factor, _repeats) for factor in tensors.elements())
    return product.coefficient(), factors


def _is_product(root: Node, factors: list[Node], x: Node) -> bool:
    return _product(root, factors, x) == (1, Counter(factors))


def _reduced_dims(node: Node) -> set[int]:
    rank = max(fake_value(node.args[0]).dim(), 1)
    dims = argument(node, 1, "dim") or ()
    return {dim % rank for dim in dims}


def _reduces_rows(node: Node) -> bool:
    is_last = _reduced_dims(node) == {fake_value(node.args[0]).dim() - 1}
    return is_last and bool(argument(node, 2, "keepdim"))


def _downstream(start: Node) -> Iterator[Node]:
    return match.downstream(start, lambda node: kind(node) in _ARITHMETIC, _REACH)


def _with_final_cast(node: Node, x: Node) -> Node:
    """The cast back to the type of `x`, if that is all that reads `node`."""
    if len(node.users) == 1:
        [user] = node.users
        if _rounds_like(user, x):
            return user
    return node


def _rounds_like(node: Node, x: Node) -> bool:
    return match.is_cast(node) and fake_value(node).dtype == fake_value(x).dtype


def _is_weight(node: object, x: Node) -> bool:
    return is_tensor(node) and shape_of(node) == shape_of(x)[-1:]


def _is_epsilon(value: object) -> bool:
    is_host_scalar = is_tensor(value) and fake_value(value).is_cpu and not fake_value(value).dim()
    return is_host_scalar or isinstance(value, float | int)


_X = Var("x", is_tensor)
_MEAN_SQUARE = Op("mean", [Op("pow", _X, 2), Op("mul", _X, _X)], where=_reduces_rows)
_RSTD = Op("rsqrt", Op("add", _MEAN_SQUARE, Var("epsilon", _is_epsilon)))
_ROW_SUM = Op("sum", Op("mul", Var("scaled", is_tensor), _X, name="summed"), where=_reduces_rows)
_WEIGHTED = Op("mul", Var("grad", is_tensor), Var("weight"))


def forward_at(rstd: Node) -> Forward | None:
    """`rstd` is `r`. Looks after it for the product that is `y`."""
    if kind(rstd) != "rsqrt" or not (found := match.match(_RSTD, rstd, _repeats)):
        return None
    x = found["x"]
    for node in _downstream(rstd):
        if kind(node) == "mul" and shape_of(node) == shape_of(x):
            _, factors = _product(node, [x, rstd], x)
            weight = next((factor for factor in factors if _is_weight(factor, x)), None)
            if weight and _is_product(node, [x, rstd, weight], x):
                return Forward(x, weight, found["epsilon"], _with_final_cast(node, x), rstd)
    return None


def backward_at(total: Node) -> Backward | None:
    """`total` is `sum(g * w * x)`."""
    if kind(total) != "sum":
        return None
    for found in match.matches(_ROW_SUM, total, _repeats):
        scaled = found["scaled"]
        x = found["x"]
        if not shape_of(scaled) == shape_of(x) == shape_of(found["summed"]):
            continue
        unrounded = scaled.args[0] if _rounds_like(scaled, x) else scaled
        for pair in match.matches(_WEIGHTED, unrounded, _repeats):
            grad = pair["grad"]
            weight = pair["weight"]
            fits = _is_weight(weight, x) and shape_of(grad) == shape_of(x)
            if fits and (backward := _backward(total, scaled, grad, weight, x)):
                return backward
    return None


class _Term(NamedTuple):
    node: Node
    coefficient: Size
    factors: Counter[Node]


def _backward(total: Node, scaled: Node, grad: Node, weight: Node, x: Node) -> Backward | None:
    """Looks after `total` for the sum that is `dx`. `scaled` is `g * w`."""
    for node in _downstream(total):
        summed = match.terms_of(node)
        is_like_x = all(is_tensor(term) and shape_of(term) == shape_of(x) for term in summed)
        if len(summed) < 2 or not is_like_x:
            continue
        terms = [_Term(term, *_product(term, [total, scaled, x], x)) for term in summed]
        rstd = _rstd_of([term for term in terms if total in term.factors], total, x)
        if rstd is None:
            continue
        others = [term for term in terms if total not in term.factors]
        direct = [
            term.node
            for term in others
            if term.coefficient == 1 and term.factors == Counter([scaled, rstd])
        ]
        if len(direct) == 1:
            addends = [term.node for term in others if term.node not in direct]
            result = node if addends else _with_final_cast(node, x)
            return Backward(grad, x, weight, rstd, result, addends, _weight_grad(grad, x, rstd))
    return None


def _rstd_of(terms: list[_Term], total: Node, x: Node) -> Node | None:
    """The `r` for which these terms add up to `-x * r**3 * total / n`."""
    if not terms:
        return None
    rest = terms[0].factors - Counter([total, x])
    if len(rest) != 1:
        return None
    [rstd] = rest
    if shape_of(rstd) != shape_of(total):
        return None
    is_cubic = all(term.factors == Counter({total: 1, x: 1, rstd: 3}) for term in terms)
    coefficient = sum(term.coefficient for term in terms)
    error = sympy.sympify(coefficient * shape_of(x)[-1] + 1)  # 0 if it is -1 / n.
    return rstd if is_cubic and error.is_number and abs(error) < 1e-9 else None


def _weight_grad(grad: Node, x: Node, rstd: Node) -> Node | None:
    """The sum that is `dw`, if the graph has one."""
    leading_dims = set(range(fake_value(x).dim() - 1))
    for node in _downstream(rstd):
        if kind(node) == "sum" and _reduced_dims(node) == leading_dims:
            summed = node.all_input_nodes[0]
            if shape_of(summed) == shape_of(x) and _is_product(summed, [grad, x, rstd], x):
                return node
    return None
