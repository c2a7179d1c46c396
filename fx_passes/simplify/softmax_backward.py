"""Rewrites every spelling of `scale * y * (grad - sum(grad * y))` to `softmax_grad_ext`.

Products are compared as bags of factors, so their order and grouping do not matter. Nothing is
removed while something else uses it, and the new node stands where the last old one did, so shared
intermediates need no special care.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node

from ..graph import nodes
from ..graph.context import Context
from ..graph.nodes import argument, packet_of, shape_of, traced
from ..ops import softmax_grad  # noqa: F401  Registers the operator.

aten = torch.ops.aten
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
_MAX_FACTORS = 16
_SAFE_SCALES = (1e-30, 1e30)  # Beyond these, regrouping numbers could overflow float32.


@dataclass
class _Match:
    top: Node  # The node to replace.
    grad: Node
    y: Node
    dim: int
    factors: list[Any] = field(default_factory=list)
    divisors: list[Any] = field(default_factory=list)


def run(graph: Graph, context: Context) -> Graph:
    # Later matches first, or an earlier one would take a later one's `y` for its scale.
    for node in reversed(list(graph.nodes)):
        while not node._erased and (match := next(_matches(node), None)):
            _rewrite(match, context)
    return graph


def _matches(node: Node) -> Iterator[_Match]:
    if node.target is aten._softmax_backward_data.default:
        grad, y, dim, _ = node.args
        if _alike(node, grad, y):
            for top, factors, divisors in _products(node, []):
                yield _Match(top, grad, y, dim, factors, divisors)  # type: ignore[arg-type]
    if node.target is not aten.sum.dim_IntList or len(argument(node, 1, "dim") or ()) != 1:
        return
    weighted: Any = node.args[0]
    if weighted.target is not aten.mul.Tensor or not _alike(weighted, *weighted.args):
        return
    if not shape_of(weighted) or traced(node).dtype != traced(weighted).dtype:
        return
    dim = argument(node, 1, "dim")[0] % len(shape_of(weighted))
    for total in _broadcasts_back(node, shape_of(weighted), dim):
        for grad, y in (weighted.args, weighted.args[::-1]):
            for difference, needed, inner, divided in _differences(total, grad, y):
                for top, factors, divisors in _products(difference, needed):
                    yield _Match(top, grad, y, dim, inner + factors, divided + divisors)


def _alike(first: Node, *others: Any) -> bool:
    def kind(node: Any) -> Any:
        return nodes.is_tensor(node) and (shape_of(node), traced(node).dtype, traced(node).device)

    return traced(first).dtype in _FLOATS and all(kind(other) == kind(first) for other in others)


def _broadcasts_back(total: Node, shape: tuple[Any, ...], dim: int) -> Iterator[Node]:
    """The sum and those of its reshapes that broadcast along the axis that was summed."""
    own = shape_of(total)
    if (1,) * (len(shape) - len(own)) + own == (*shape[:dim], 1, *shape[dim + 1 :]):
        yield total
        yield from (u for u in total.users if packet_of(u) is aten.expand and shape_of(u) == shape)
    for user in list(total.users):
        if user.target in _RESHAPES:
            yield from _broadcasts_back(user, shape, dim)


def _differences(total: Node, grad: Node, y: Node) -> Iterator[tuple[Node, list[Node], list, list]]:
    """Each subtraction of the pattern, the factors that it still needs, and the scale inside it."""
    for user in list(total.users):
        if _subtracts(user, total) and user.args[0] is grad and _alike(grad, user):
            yield user, [y], [], []
    for product in _chain(total, grad):
        for user in list(product.users):
            if _subtracts(product=product, node=user) and _alike(grad, user):
                left, right = _split(user.args[0], [grad, y]), _split(product, [total, y])
                if left and right and all(map(_same_bag, left, right)):
                    yield user, [], *left


def _subtracts(node: Node, product: Node) -> bool:
    is_plain = node.target is aten.sub.Tensor and argument(node, 2, "alpha", 1) == 1
    return is_plain and node.args[1] is product


def _same_bag(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(a.count(item) == b.count(item) for item in a)


def _is_product(node: Any) -> bool:
    return getattr(node, "target", None) in (aten.mul.Tensor, aten.mul.Scalar)


def _is_quotient(node: Any) -> bool:
    return getattr(node, "target", None) in (aten.div.Tensor, aten.div.Scalar)


def _chain(start: Node, like: Node, depth: int = _MAX_FACTORS) -> Iterator[Node]:
    """The products of which `start` is a factor, the largest first."""
    for user in list(start.users) if depth else ():
        scales = _is_product(user) or (_is_quotient(user) and user.args[0] is start)
        if scales and _alike(like, user):
            if len(user.users) == 1:
                yield from _chain(user, like, depth - 1)
            yield user


def _products(core: Node, needed: list[Node]) -> Iterator[tuple[Node, list[Any], list[Any]]]:
    """Products of `core` and `needed`, each with its other factors and its divisors."""
    candidates = [*_chain(core, core), core] if needed or len(core.users) == 1 else [core]
    for top in candidates:
        if top.users and (rest := _split(top, [core, *needed])):
            yield top, *rest


def _split(product: Any, wanted: list[Node]) -> tuple[list[Any], list[Any]] | None:
    """What is left of a product once each wanted factor is taken out: factors, then divisors."""
    missing, budget = list(wanted), iter(range(4 * _MAX_FACTORS))

    def take(node: Any) -> tuple[list[Any], list[Any]]:
        if any(node is factor for factor in missing):
            missing.remove(node)
            return [], []
        count = len(missing)
        if missing and (_is_product(node) or _is_quotient(node)) and next(budget, None) is not None:
            left = take(node.args[0])
            right = take(node.args[1]) if _is_product(node) else ([], [node.args[1]])
            if len(missing) < count:
                return left[0] + right[0], left[1] + right[1]
        return [node], []

    rest = take(product)
    return None if missing else rest


def _rewrite(match: _Match, context: Context) -> None:
    top, factors, divisors = match.top, list(match.factors), list(match.divisors)
    scale: Any = None
    for numbers, power in ((factors, 1), (divisors, -1)):
        for number in [n for n in numbers if isinstance(n, int | float) and n != 0]:
            if _SAFE_SCALES[0] < abs(combined := (scale or 1) * number**power) < _SAFE_SCALES[1]:
                scale = float(combined)
                numbers.remove(number)
    if scale is None and (tensor := next(filter(nodes.is_tensor, factors), None)):
        scale = factors.pop(factors.index(tensor))
    op = torch.ops.ascend.softmax_grad_ext
    overload = op.Scalar if isinstance(scale, float) else op.default
    result = nodes.add_like(top, overload, match.grad, match.y, scale, match.dim)
    for target, operands in ((aten.mul.Tensor, factors), (aten.div.Tensor, divisors)):
        for operand in operands:
            result = nodes.add_like(top, target, result, operand)
    context.record(
        f"softmax_grad_ext(grad={match.grad}, y={match.y}, scale={scale}, dim={match.dim}) "
        f"replaces {top}"
    )
    nodes.replace(top, result)
