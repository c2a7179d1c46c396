"""Rewrites every spelling of `scale * y * (grad - sum(grad * y))` to `softmax_grad_ext`.

A match starts at the sum, and follows its users: back to the full shape, then to the subtraction,
and then through as many products as there are. What is left of those, once `y` is taken out, is the
scale. Products are compared as bags of factors, so their order and grouping do not matter.

Nothing is removed while something else uses it, and the new node stands where the last old one did,
so shared intermediates need no special care.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from ...kernels.ir import Size
from ..graph import Context, match, nodes
from ..graph.match import Op, Product, Var, kind
from ..graph.nodes import aten, fake_value, shape_of
from ..ops import softmax_grad  # noqa: F401  Registers the operator.

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_MAX_FACTORS = 16
# Beyond these, regrouping numbers could overflow float32.
_SMALLEST_SCALE = 1e-30
_LARGEST_SCALE = 1e30

_PRODUCT = Op("mul", Var("grad"), Var("y"), name="weighted")
_WEIGHTED_SUM = Op("sum", _PRODUCT, dim=(1, Var("dims", lambda dims: len(dims or ()) == 1)))
_DIFFERENCE = Op("sub", Var("left"), Var("right"))


@dataclass
class _Match:
    top: Node  # The node to replace.
    grad: Node
    y: Node
    dim: int
    scales: list[Product]  # All else that multiplies or divides it.


class _Difference(NamedTuple):
    """`grad - total`, which still needs `y`; or `scale * grad * y - scale * total * y`."""

    node: Node
    missing_factors: list[Node]
    scale: Product


def run(graph: Graph, context: Context) -> Graph:
    # Later matches first, or an earlier one would take a later one's `y` for its scale.
    for node in reversed(list(graph.nodes)):
        while not node._erased and (found := next(_matches(node), None)):
            _rewrite(found, context)
    return graph


def _matches(node: Node) -> Iterator[_Match]:
    """The matches that start at this node, which is autograd's own operator or the sum."""
    if node.target is aten._softmax_backward_data.default:
        grad, y, dim, _ = node.args
        if _alike(node, grad, y):
            for top, rest in _products(node, []):
                yield _Match(top, grad, y, dim, [rest])  # type: ignore[arg-type]
    for found in match.matches(_WEIGHTED_SUM, node):
        weighted = found["weighted"]
        if not _alike(weighted, found["grad"], found["y"]):
            return
        shape = shape_of(weighted)
        if not shape or fake_value(node).dtype != fake_value(weighted).dtype:
            return
        yield from _matches_of_sum(node, found["grad"], found["y"], found["dims"][0] % len(shape))


def _matches_of_sum(summed: Node, grad: Node, y: Node, dim: int) -> Iterator[_Match]:
    for total in _broadcasts_back(summed, shape_of(grad), dim):
        for difference in _differences(total, grad, y):
            for top, rest in _products(difference.node, difference.missing_factors):
                yield _Match(top, grad, y, dim, [difference.scale, rest])


def _alike(first: Node, *others: object) -> bool:
    """Whether all are float tensors of one shape, type and device."""
    if fake_value(first).dtype not in _FLOATS:
        return False
    return all(_form_of(other) == _form_of(first) for other in others)


def _form_of(node: object) -> object:
    if not nodes.is_tensor(node):
        return None
    value = fake_value(node)
    return shape_of(node), value.dtype, value.device


def _broadcasts_back(total: Node, shape: tuple[Size, ...], dim: int) -> Iterator[Node]:
    """The sum and those of its reshapes that broadcast along the axis that was summed."""
    kept_shape = (*shape[:dim], 1, *shape[dim + 1 :])
    for node in [total, *match.downstream(total, match.is_reshape)]:
        leading_ones = (1,) * (len(shape) - len(shape_of(node)))
        if leading_ones + shape_of(node) != kept_shape:
            continue
        yield node
        for user in list(node.users):
            if kind(user) == "expand" and shape_of(user) == shape:
                yield user


def _differences(total: Node, grad: Node, y: Node) -> Iterator[_Difference]:
    """Each subtraction of the pattern that `total`, or a product of it, is taken away in."""
    for right in [total, *_chain(total, grad)]:
        for user in list(right.users):
            found = match.match(_DIFFERENCE, user, right=right)
            if not found or not _alike(grad, user):
                continue
            if right is total and found["left"] is grad:
                yield _Difference(user, [y], Product())
                continue
            scale = _rest(found["left"], [grad, y])
            if scale and scale == _rest(right, [total, y]):
                yield _Difference(user, [], scale)


def _chain(start: Node, like: Node, depth: int = _MAX_FACTORS) -> Iterator[Node]:
    """The products of which `start` is a factor, the largest first."""
    if depth == 0:
        return
    for user in list(start.users):
        is_factor = kind(user) == "mul" or user.args[:1] == (start,)  # Not a divisor.
        if match.is_scaling(user) and is_factor and _alike(like, user):
            if len(user.users) == 1:
                yield from _chain(user, like, depth - 1)
            yield user


def _products(core: Node, needed: list[Node]) -> Iterator[tuple[Node, Product]]:
    """Products of `core` and `needed`, each with the rest of it."""
    candidates = [core]
    # A finished result that others read too is not taken further, or it would be computed twice.
    if needed or len(core.users) == 1:
        candidates = [*_chain(core, core), core]
    for top in candidates:
        rest = _rest(top, [core, *needed]) if top.users else None
        if rest:
            yield top, rest


def _rest(product: object, wanted: list[Node]) -> Product | None:
    """What is left once each wanted factor is taken out. Parts that hold none stay whole."""
    holders = {node for factor in wanted for node in match.downstream(factor, match.is_scaling)}
    whole = match.product_of(product, is_whole=lambda node: node in wanted or node not in holders)
    return whole.without(wanted)


def _rewrite(found: _Match, context: Context) -> None:
    top = found.top
    factors = [item for product in found.scales for item in product.factors.elements()]
    divisors = [item for product in found.scales for item in product.divisors.elements()]
    scale = _take_scale(factors, divisors)

    op = torch.ops.ascend.softmax_grad_ext
    overload = op.Scalar if isinstance(scale, float) else op.default
    result = nodes.add_like(top, overload, found.grad, found.y, scale, found.dim)
    for factor in factors:
        result = nodes.add_like(top, aten.mul.Tensor, result, factor)
    for divisor in divisors:
        result = nodes.add_like(top, aten.div.Tensor, result, divisor)
    operands = f"grad={found.grad}, y={found.y}, scale={scale}, dim={found.dim}"
    context.record(f"softmax_grad_ext({operands}) replaces {top}")
    nodes.replace(top, result)


def _take_scale(factors: list[Any], divisors: list[Any]) -> float | Node | None:
    """Remove from the lists what the operator's `scale` can stand for: numbers, or one tensor."""
    scale = None
    for items, power in ((factors, 1), (divisors, -1)):
        numbers = [item for item in items if isinstance(item, int | float) and item != 0]
        for number in numbers:
            combined = (scale or 1) * number**power
            if _SMALLEST_SCALE < abs(combined) < _LARGEST_SCALE:
                scale = float(combined)
                items.remove(number)
    if scale is not None:
        return scale
    for position, factor in enumerate(factors):
        if nodes.is_tensor(factor):
            return factors.pop(position)
    return None
