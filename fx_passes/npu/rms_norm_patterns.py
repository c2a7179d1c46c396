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

import sympy
from torch.fx import Node

from ...kernels.ir import Size
from ..graph import match
from ..graph.match import Op, Var, kind
from ..graph.nodes import argument, is_tensor, shape_of, traced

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
        rounds = match.is_cast(node) and traced(node).dtype == traced(x).dtype
        return rounds or _repeats(node) or kind(node) == "expand"

    rank = traced(x).dim()
    product = match.product_of(root, lambda n: n in atoms or traced(n).dim() < rank, is_transparent)
    tensors = product.tensors() or Counter([root])
    return product.coefficient(), Counter(match.source(n, _repeats) for n in tensors.elements())


def _is_product(root: Node, factors: list[Node], x: Node) -> bool:
    return _product(root, factors, x) == (1, Counter(factors))


def _reduced_dims(node: Node) -> set[int]:
    return {dim % max(traced(node.args[0]).dim(), 1) for dim in argument(node, 1, "dim") or ()}


def _reduces_rows(node: Node) -> bool:
    is_last = _reduced_dims(node) == {traced(node.args[0]).dim() - 1}
    return is_last and bool(argument(node, 2, "keepdim"))


def _downstream(start: Node) -> Iterator[Node]:
    return match.downstream(start, lambda node: kind(node) in _ARITHMETIC, _REACH)


def _with_final_cast(node: Node, x: Node) -> Node:
    only = next(iter(node.users)) if len(node.users) == 1 else None
    return only if only and match.is_cast(only) and traced(only).dtype == traced(x).dtype else node


def _is_weight(node: object, x: Node) -> bool:
    return is_tensor(node) and shape_of(node) == shape_of(x)[-1:]


def _is_epsilon(value: object) -> bool:
    is_host_scalar = is_tensor(value) and traced(value).is_cpu and not traced(value).dim()
    return is_host_scalar or isinstance(value, float | int)


_X = Var("x", is_tensor)
_MEAN_SQUARE = Op("mean", [Op("pow", _X, 2), Op("mul", _X, _X)], where=_reduces_rows)
_RSTD = Op("rsqrt", Op("add", _MEAN_SQUARE, Var("epsilon", _is_epsilon)))
_ROW_SUM = Op("sum", Op("mul", Var("scaled", is_tensor), _X, name="summed"), where=_reduces_rows)
_WEIGHTED = Op("mul", Var("grad", is_tensor), Var("weight"))


def forward_at(rstd: Node) -> Forward | None:
    if kind(rstd) != "rsqrt" or not (found := match.match(_RSTD, rstd, _repeats)):
        return None
    x = found["x"]
    for node in _downstream(rstd):
        if kind(node) == "mul" and shape_of(node) == shape_of(x):
            factors = _product(node, [x, rstd], x)[1]
            weight = next((factor for factor in factors if _is_weight(factor, x)), None)
            if weight and _is_product(node, [x, rstd, weight], x):
                return Forward(x, weight, found["epsilon"], _with_final_cast(node, x), rstd)
    return None


def backward_at(total: Node) -> Backward | None:
    """`total` is `sum(g * w * x)`."""
    for found in match.matches(_ROW_SUM, total, _repeats) if kind(total) == "sum" else ():
        scaled, x = found["scaled"], found["x"]
        if not shape_of(scaled) == shape_of(x) == shape_of(found["summed"]):
            continue
        is_rounded = match.is_cast(scaled) and traced(scaled).dtype == traced(x).dtype
        for pair in match.matches(_WEIGHTED, scaled.args[0] if is_rounded else scaled, _repeats):
            grad, weight = pair["grad"], pair["weight"]
            fits = _is_weight(weight, x) and shape_of(grad) == shape_of(x)
            if fits and (backward := _backward(total, scaled, grad, weight, x)):
                return backward
    return None


def _backward(total: Node, scaled: Node, grad: Node, weight: Node, x: Node) -> Backward | None:
    for node in _downstream(total):
        terms = match.terms_of(node)
        if len(terms) < 2 or not all(is_tensor(t) and shape_of(t) == shape_of(x) for t in terms):
            continue
        products = [(term, *_product(term, [total, scaled, x], x)) for term in terms]
        through_rstd = [(number, own) for _, number, own in products if total in own]
        rest = through_rstd[0][1] - Counter([total, x]) if through_rstd else Counter()
        if len(rest) != 1 or shape_of(rstd := next(iter(rest))) != shape_of(total):
            continue
        error = sympy.sympify(sum(number for number, _ in through_rstd) * shape_of(x)[-1] + 1)
        direct = [t for t, number, own in products if (number, own) == (1, Counter([scaled, rstd]))]
        is_cubic = all(own == Counter({total: 1, x: 1, rstd: 3}) for _, own in through_rstd)
        if len(direct) == 1 and is_cubic and error.is_number and abs(error) < 1e-9:
            addends = [t for t, _, own in products if total not in own and t not in direct]
            result = node if addends else _with_final_cast(node, x)
            return Backward(grad, x, weight, rstd, result, addends, _weight_grad(grad, x, rstd))
    return None


def _weight_grad(grad: Node, x: Node, rstd: Node) -> Node | None:
    for node in _downstream(rstd):
        if kind(node) == "sum" and _reduced_dims(node) == set(range(traced(x).dim() - 1)):
            summed = node.all_input_nodes[0]
            if shape_of(summed) == shape_of(x) and _is_product(summed, [grad, x, rstd], x):
                return node
    return None
