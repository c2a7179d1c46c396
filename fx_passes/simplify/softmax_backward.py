"""Rewrites every spelling of `scale * y * (grad - sum(grad * y))` to `softmax_grad_ext`.

Products are compared as bags of factors, so their order and grouping do not matter. Nothing is
removed while something else uses it, and the new node stands where the last old one did, so shared
intermediates need no special care.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from ...kernels.ir import Size
from ..graph import Context, match, nodes
from ..graph.match import Op, Product, Var, kind
from ..graph.nodes import aten, shape_of, traced
from ..ops import softmax_grad  # noqa: F401  Registers the operator.

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MAX_FACTORS = 16
_SAFE_SCALES = (1e-30, 1e30)  # Beyond these, regrouping numbers could overflow float32.
_PRODUCT = Op("mul", Var("grad"), Var("y"), name="weighted")
_WEIGHTED_SUM = Op("sum", _PRODUCT, dim=(1, Var("dims", lambda dims: len(dims or ()) == 1)))
_DIFFERENCE = Op("sub", Var("left"), Var("right"))


@dataclass
class _Match:
    top: Node  # The node to replace.
    grad: Node
    y: Node
    dim: int
    scales: list[Product]


def run(graph: Graph, context: Context) -> Graph:
    # Later matches first, or an earlier one would take a later one's `y` for its scale.
    for node in reversed(list(graph.nodes)):
        while not node._erased and (found := next(_matches(node), None)):
            _rewrite(found, context)
    return graph


def _matches(node: Node) -> Iterator[_Match]:
    if node.target is aten._softmax_backward_data.default:
        grad, y, dim, _ = node.args
        if _alike(node, grad, y):
            for top, rest in _products(node, []):
                yield _Match(top, grad, y, dim, [rest])  # type: ignore[arg-type]
    for found in match.matches(_WEIGHTED_SUM, node):
        weighted, grad, y = found["weighted"], found["grad"], found["y"]
        is_alike = _alike(weighted, grad, y) and traced(node).dtype == traced(weighted).dtype
        if not is_alike or not shape_of(weighted):
            return
        axis = found["dims"][0] % len(shape_of(weighted))
        for total in _broadcasts_back(node, shape_of(weighted), axis):
            for difference, needed, inner in _differences(total, grad, y):
                for top, rest in _products(difference, needed):
                    yield _Match(top, grad, y, axis, [inner, rest])


def _alike(first: Node, *others: object) -> bool:
    def form(node: object) -> object:
        return nodes.is_tensor(node) and (shape_of(node), traced(node).dtype, traced(node).device)

    return traced(first).dtype in _FLOATS and all(form(other) == form(first) for other in others)


def _broadcasts_back(total: Node, shape: tuple[Size, ...], dim: int) -> Iterator[Node]:
    """The sum and those of its reshapes that broadcast along the axis that was summed."""
    for node in [total, *match.downstream(total, match.is_reshape)]:
        own = shape_of(node)
        if (1,) * (len(shape) - len(own)) + own == (*shape[:dim], 1, *shape[dim + 1 :]):
            yield node
            yield from [u for u in node.users if kind(u) == "expand" and shape_of(u) == shape]


def _differences(total: Node, grad: Node, y: Node) -> Iterator[tuple[Node, list[Node], Product]]:
    """Each subtraction of the pattern, the factors that it still needs, and the scale inside it."""
    for right in [total, *_chain(total, grad)]:
        for user in list(right.users):
            if not (found := match.match(_DIFFERENCE, user, right=right)) or not _alike(grad, user):
                continue
            if right is total and found["left"] is grad:
                yield user, [y], Product()
            elif (scale := _rest(found["left"], [grad, y])) and scale == _rest(right, [total, y]):
                yield user, [], scale


def _chain(start: Node, like: Node, depth: int = _MAX_FACTORS) -> Iterator[Node]:
    """The products of which `start` is a factor, the largest first."""
    for user in list(start.users) if depth else ():
        is_factor = kind(user) == "mul" or user.args[:1] == (start,)
        if match.is_scaling(user) and is_factor and _alike(like, user):
            if len(user.users) == 1:
                yield from _chain(user, like, depth - 1)
            yield user


def _products(core: Node, needed: list[Node]) -> Iterator[tuple[Node, Product]]:
    """Products of `core` and `needed`, each with the rest of it."""
    candidates = [*_chain(core, core), core] if needed or len(core.users) == 1 else [core]
    for top in candidates:
        if top.users and (rest := _rest(top, [core, *needed])):
            yield top, rest


def _rest(product: object, wanted: list[Node]) -> Product | None:
    """What is left once each wanted factor is taken out. Parts that hold none stay whole."""
    holders = {own for factor in wanted for own in match.downstream(factor, match.is_scaling)}
    whole = match.product_of(product, lambda node: node in wanted or node not in holders)
    return whole.without(wanted)


def _rewrite(found: _Match, context: Context) -> None:
    top = found.top
    factors = [item for own in found.scales for item in own.factors.elements()]
    divisors = [item for own in found.scales for item in own.divisors.elements()]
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
    result = nodes.add_like(top, overload, found.grad, found.y, scale, found.dim)
    for target, rest in ((aten.mul.Tensor, factors), (aten.div.Tensor, divisors)):
        for operand in rest:
            result = nodes.add_like(top, target, result, operand)
    operands = f"grad={found.grad}, y={found.y}, scale={scale}, dim={found.dim}"
    context.record(f"softmax_grad_ext({operands}) replaces {top}")
    nodes.replace(top, result)
