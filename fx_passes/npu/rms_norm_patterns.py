"""Finds RMS norm and its gradient among the plain operators that spell them out.

Factors may come in any order and grouping, with casts between them, so products are compared as
multisets of factors. With `r = rsqrt(mean(x * x) + eps)` over rows of `n` elements:

    y  = x * r * w
    dx = g * w * r - x * r**3 * sum(g * w * x) / n
    dw = sum(g * x * r) over all rows
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.fx import Node

from ..graph import nodes
from ..graph.nodes import argument, is_tensor, packet_of, shape_of, traced

aten = torch.ops.aten

_SAME_VALUES = (aten.detach, aten.alias, aten.clone, aten.expand)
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


@dataclass
class _Product:
    coefficient: Any = 1
    factors: Counter[Node] = field(default_factory=Counter)


def _is_cast(node: Any) -> bool:
    if packet_of(node) is not aten._to_copy:
        return False
    result, source = traced(node), traced(node.args[0])
    floats = result.is_floating_point() and source.is_floating_point()
    return floats and result.device == source.device


def _source(node: Any) -> Any:
    """The node whose values this one repeats exactly."""
    while packet_of(node) in _SAME_VALUES or _is_cast(node):
        is_exact = traced(node).dtype in (torch.float32, traced(node.args[0]).dtype)
        if not is_exact or shape_of(node) != shape_of(node.args[0]):
            break
        node = node.args[0]
    return node


def _number(value: Any) -> Any:
    if isinstance(traced(value), torch.SymInt):
        return nodes.size_of(traced(value))
    return value if isinstance(value, int | float) else None


def _product(root: Node, atoms: Collection[Node], x: Node) -> _Product:
    """Rounding is looked through only if it is to the type of `x`, as a norm's own is."""
    product, pending = _Product(), [(root, 1)]
    for _ in range(8 * _REACH):
        if not pending:
            return product
        node, power = pending.pop()
        packet = packet_of(node)
        args: Any = getattr(node, "args", None)
        if (number := _number(node)) is not None:
            product.coefficient *= number**power
        elif node in atoms or not is_tensor(node) or traced(node).dim() < traced(x).dim():
            product.factors[_source(node)] += power
        elif packet is aten.mul:
            pending += [(args[0], power), (args[1], power)]
        elif packet is aten.div and _number(args[1]) and not node.kwargs.get("rounding_mode"):
            product.coefficient /= _number(args[1]) ** power
            pending.append((args[0], power))
        elif packet is aten.pow and args[1] in (1, 2, 3):
            pending.append((args[0], power * int(args[1])))
        elif packet in _SAME_VALUES or (
            _is_cast(node) and traced(node).dtype in (torch.float32, traced(x).dtype)
        ):
            pending.append((args[0], power))
        else:
            product.factors[node] += power
    return _Product(factors=Counter([root]))


def _reduced_dims(node: Any, packet: Any) -> set[int] | None:
    if packet_of(node) is not packet or not (dims := argument(node, 1, "dim")):
        return None
    return {dim % max(traced(node.args[0]).dim(), 1) for dim in dims}


def _reduces_rows(node: Any, packet: Any) -> bool:
    dims = _reduced_dims(node, packet)
    is_last = dims is not None and dims == {traced(node.args[0]).dim() - 1}
    return is_last and bool(argument(node, 2, "keepdim"))


def _downstream(start: Node) -> Iterator[Node]:
    """Nearest first, through the operators that a pattern may hold."""
    level, seen = [start], {start}
    arithmetic = (aten.mul, aten.div, aten.add, aten.pow, aten.sum, aten._to_copy, *_SAME_VALUES)
    for _ in range(_REACH):
        users = dict.fromkeys(user for node in level for user in node.users)
        level = [user for user in users if user not in seen and packet_of(user) in arithmetic]
        seen.update(level)
        yield from level


def _with_final_cast(node: Node, x: Node) -> Node:
    only = next(iter(node.users)) if len(node.users) == 1 else None
    return only if only and _is_cast(only) and traced(only).dtype == traced(x).dtype else node


def _is_plain_add(node: Any) -> bool:
    return packet_of(node) is aten.add and argument(node, 2, "alpha", 1) == 1


def _is_weight(node: Any, x: Node) -> bool:
    return is_tensor(node) and shape_of(node) == shape_of(x)[-1:]


def _is_host_scalar(node: Node) -> bool:
    return is_tensor(node) and traced(node).is_cpu and not traced(node).dim()


def forward_at(rstd: Node) -> Forward | None:
    if packet_of(rstd) is not aten.rsqrt or not _is_plain_add(shifted := rstd.all_input_nodes[0]):
        return None
    mean, epsilon = shifted.args[:2]
    if not _reduces_rows(mean, aten.mean) or not isinstance(epsilon, Node | float | int):
        return None
    if isinstance(epsilon, Node) and not _is_host_scalar(epsilon):
        return None
    square = _source(mean.args[0])  # type: ignore[union-attr]
    if packet_of(square) not in (aten.pow, aten.mul) or not is_tensor(square.args[0]):
        return None
    x = _source(square.args[0])
    if _product(square, [x], x) != _Product(1, Counter({x: 2})):
        return None
    for node in _downstream(rstd):
        if packet_of(node) is aten.mul and shape_of(node) == shape_of(x):
            product = _product(node, [x, rstd], x)
            weight = next((factor for factor in product.factors if _is_weight(factor, x)), None)
            if weight and product == _Product(1, Counter([x, rstd, weight])):
                return Forward(x, weight, epsilon, _with_final_cast(node, x), rstd)
    return None


def backward_at(total: Node) -> Backward | None:
    """`total` is `sum(g * w * x)`."""
    if not _reduces_rows(total, aten.sum) or packet_of(summed := total.args[0]) is not aten.mul:
        return None
    operands = [_source(arg) for arg in summed.args]  # type: ignore[union-attr]
    if not all(is_tensor(own) and shape_of(own) == shape_of(summed) for own in operands):
        return None
    for scaled, x in (operands, operands[::-1]):
        is_rounded = _is_cast(scaled) and traced(scaled).dtype == traced(x).dtype
        product = scaled.args[0] if is_rounded else scaled
        pair = [_source(arg) for arg in product.args] if packet_of(product) is aten.mul else []
        for grad, weight in (pair, pair[::-1]) if pair else ():
            fits = _is_weight(weight, x) and is_tensor(grad) and shape_of(grad) == shape_of(x)
            if fits and (found := _backward(total, scaled, grad, weight, x)):
                return found
    return None


def _terms(node: Node) -> list[Node]:
    terms: list[Node] = []
    pending = list(node.args[:2])
    while pending:
        term: Any = pending.pop()
        if _is_plain_add(term) and len(term.users) == 1 and len(terms) < _REACH:
            pending += term.args[:2]
        else:
            terms.append(term)
    return terms


def _backward(total: Node, scaled: Node, grad: Node, weight: Node, x: Node) -> Backward | None:
    for node in _downstream(total):
        if not _is_plain_add(node) or shape_of(node) != shape_of(x):
            continue
        if not all(is_tensor(term) and shape_of(term) == shape_of(x) for term in _terms(node)):
            continue
        products = [(term, _product(term, [total, scaled, x], x)) for term in _terms(node)]
        through_rstd = [own for _, own in products if total in own.factors]
        rest = through_rstd[0].factors - Counter([total, x]) if through_rstd else Counter()
        if len(rest) != 1 or shape_of(rstd := next(iter(rest))) != shape_of(total):
            continue
        expected = Counter({total: 1, x: 1, rstd: 3})
        error = sympy.sympify(sum(own.coefficient for own in through_rstd) * shape_of(x)[-1] + 1)
        direct = [term for term, own in products if own == _Product(1, Counter([scaled, rstd]))]
        if (
            len(direct) == 1
            and all(own.factors == expected for own in through_rstd)
            and error.is_number
            and abs(error) < 1e-9
        ):
            addends = [t for t, own in products if total not in own.factors and t not in direct]
            result = node if addends else _with_final_cast(node, x)
            return Backward(grad, x, weight, rstd, result, addends, _weight_grad(grad, x, rstd))
    return None


def _weight_grad(grad: Node, x: Node, rstd: Node) -> Node | None:
    wanted = _Product(1, Counter([grad, x, rstd]))
    for node in _downstream(rstd):
        if _reduced_dims(node, aten.sum) == set(range(traced(x).dim() - 1)):
            summed: Any = node.args[0]
            if shape_of(summed) == shape_of(x) and _product(summed, [grad, x, rstd], x) == wanted:
                return node
    return None
