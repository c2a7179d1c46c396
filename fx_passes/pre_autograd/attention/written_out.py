"""Turns `dropout(softmax(mask(scale(q @ k.T)))) @ v` into the fused operator, with its gradient.

Only if nothing else reads the scores or the weights, which then never exist.
"""

import dataclasses
import math
import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...graph import Context, match
from ...graph.nodes import argument, is_tensor, shape_of, traced
from ...ops import attention as ops
from . import formulas, fused
from .formulas import Formulas
from .fused import Attention, Operand
from .masks import Masking, Masks, Term
from .scopes import add, is_plain, readers, reads_values

_PRODUCTS = ("matmul", "bmm", "einsum")
_MOST_HEADS = 256  # CANN's documented limit.


@dataclass
class _Steps:
    """What lies between the first product and the second."""

    scale: float = 1.0
    keep_prob: float = 1.0
    factors: list[tuple[Node, bool]] = field(default_factory=list)  # Tensors, and if each divides.
    addends: list[Node] = field(default_factory=list)
    fills: list[tuple[Term, float]] = field(default_factory=list)  # Each with what a score becomes.
    nodes: list[Node] = field(default_factory=list)  # From the last to the first.


def run(graph: Graph, context: Context) -> Graph:
    return fused.each("softmax", _fuse, "written-out attention(s) fused", graph, context)


def _fuse(softmax: Node, known: Formulas, context: Context) -> str | None:
    rank, steps, scopes = traced(softmax).dim(), _Steps(), known.scopes
    if rank not in (3, 4) or argument(softmax, 1, "dim") not in (-1, rank - 1):
        return None
    second, first = _follow_weights(softmax, steps), _follow_scores(softmax, steps, known)
    if not (first and second and (found := _attention(first, second, steps))):
        return None
    read = [*first.all_input_nodes, *steps.addends, *(mask for (mask, _), _ in steps.fills)]
    read += [factor for factor, _ in steps.factors]
    if not all(scopes.is_settled(node, since=first) for node in read):
        return None
    masks = Masks(known, context, second, found.sizes)
    if not (masking := _masking(steps, masks, traced(second).dtype)):
        return None
    for factor, divides in steps.factors:  # The operator's own scale is a number.
        query, *others = found.operands
        scaling = operator.truediv if divides else operator.mul
        (scaled,) = add(second, second, scaling, query.node, factor)
        found = dataclasses.replace(found, operands=(Operand(scaled, query.order), *others))
    description = fused.replace(found, masking, scopes)
    for node in steps.nodes:  # Those that change a tensor or draw numbers would still run.
        if not node._erased and (match.is_in_place(node) or match.kind(node) == "dropout"):
            node.replace_all_uses_with(node.all_input_nodes[0])
            scopes.remove(node)
    return description


def _follow_weights(node: Node, steps: _Steps) -> Node | None:
    """The product that reads the softmax's result."""
    steps.nodes.append(node)
    while len(users := readers(node)) == 1:
        (user,) = users
        if match.kind(user) in _PRODUCTS:
            return user
        if match.kind(user) == "dropout" and steps.keep_prob == 1:
            rate = traced(argument(user, 1, "p", 0.5))
            is_training = argument(user, 2, "training", user.kwargs.get("train", True))
            if not isinstance(rate, float | int | torch.SymFloat) or isinstance(is_training, Node):
                return None
            steps.keep_prob = 1 - float(rate) if is_training else 1.0
        elif not _passes_on(user) or user.args[0] is not node:
            return None
        steps.nodes.insert(0, node := user)
    return None


def _passes_on(node: Node) -> bool:
    return match.is_cast(node) or match.is_same_values(node)


def _follow_scores(softmax: Node, steps: _Steps, known: Formulas) -> Node | None:
    """The product that makes the softmax's operand."""
    reader, node = softmax, softmax.args[0] if softmax.args else None
    while isinstance(node, Node) and is_tensor(node) and shape_of(node) == shape_of(softmax):
        # After the statement `x.mul_(2)`, Dynamo's nodes go on reading `x`.
        for edit in sorted((user for user in readers(node) if user is not reader), reverse=True):
            is_statement = match.is_in_place(edit) and not edit.users and edit < reader
            if not is_statement or _step(edit, steps, known) is not node:
                return None
        if match.kind(node) in _PRODUCTS:
            return node
        reader, node = node, _step(node, steps, known)
    return None


def _step(node: Node, steps: _Steps, known: Formulas) -> Node | None:
    """Take in one operation on the scores, and give the scores that it was done to."""
    steps.nodes.append(node)
    kind = (match.kind(node) or "").removesuffix("_")
    if not node.args or (node.kwargs and kind != "cast"):
        return None
    if _passes_on(node):
        return node.all_input_nodes[0]
    if kind in ("masked_fill", "where") and len(node.args) == 3 and not steps.factors:
        mask, chosen, other = formulas.selection(node)
        for scores, filler, visible in ((other, chosen, False), (chosen, other, True)):
            value = known.constant(filler)
            if value is not None and isinstance(scores, Node) and isinstance(mask, Node):
                steps.fills.append(((mask, visible), value * steps.scale))
                return scores if traced(mask).dtype == torch.bool else None
    if kind not in ("mul", "div", "add") or len(node.args) != 2:
        return None
    commutes = kind != "div" and not match.is_in_place(node)
    for scores, other in (node.args, node.args[::-1])[: 1 + commutes]:
        if not (isinstance(scores, Node) and _is_scores(scores)):
            continue
        if isinstance(other, Node) and is_plain(other):
            if kind == "add" and steps.scale == 1 and not steps.factors:
                steps.addends.append(other)
                return scores
            if kind != "add" and traced(other).dim() == 0 and not traced(other).requires_grad:
                steps.factors.append((other, kind == "div"))
                return scores
        factor = traced(other)
        if kind != "add" and isinstance(factor, float | int | torch.SymFloat) and factor > 0:
            steps.scale *= float(factor) if kind == "mul" else 1 / float(factor)
            return scores
    return None


def _is_scores(node: Node, depth: int = 8) -> bool:
    """Whether a product lies a few steps behind it, which tells the scores from their mask."""
    if match.kind(node) in _PRODUCTS:
        return True
    alike = (x for x in node.all_input_nodes if is_tensor(x) and shape_of(x) == shape_of(node))
    return depth > 0 and reads_values(node) and any(_is_scores(x, depth - 1) for x in alike)


def _masking(steps: _Steps, masks: Masks, dtype: torch.dtype) -> Masking | None:
    terms, values = [term for term, _ in steps.fills], {value for _, value in steps.fills}
    if steps.addends:
        return masks.of_sum(steps.addends, terms, dtype) if values <= {-math.inf} else None
    if not terms:
        return masks.of_band(ops.Band())
    value = values.pop()
    if values or not value <= formulas.HIDING:
        return None
    masking = masks.of_booleans(terms, blind_rows_are_zero=False)
    # Eager weighs all keys alike for a query that has none, or gives NaN. So does such a query.
    masking.blind_query = math.nan if value == -math.inf else 0.0
    return masking


def _attention(first: Node, second: Node, steps: _Steps) -> Attention | None:
    scores, mixed = _labelled(first), _labelled(second)
    if not (scores and mixed) or steps.keep_prob <= 0:
        return None
    *outer, rows, columns = list(scores.pop()[1])
    scores.sort(key=lambda own: rows not in own[1])
    query, key = (_operand(*own, [*outer, length]) for own, length in zip(scores, (rows, columns)))
    (weights, labels), values = sorted(mixed[:2], key=lambda own: own[0] is not steps.nodes[0])
    *outer, rows, columns = list(labels)
    value, result = _operand(*values, [*outer, columns]), _operand(*mixed[2], [*outer, rows])
    if not (query and key and value and result) or value.node is weights:
        return None
    widths = [own[1][x.order[-1]] for own, x in zip((*scores, values), (query, key, value))]
    if widths[0] != widths[1] or widths[2] != mixed[2][1][result.order[-1]]:
        return None
    trains = traced(query.node).requires_grad or traced(key.node).requires_grad
    if traced(second).requires_grad and traced(weights).requires_grad != trains:
        return None  # A part of it ran under `no_grad`.
    found = Attention(result, (query, key, value), steps.scale, steps.keep_prob)
    dtype = traced(second).dtype
    is_alike = traced(first).dtype == dtype and shape_of(weights) == shape_of(first)
    return found if is_alike and _fits(query.value, key.value, value.value, dtype) else None


def _labelled(product: Node) -> list[tuple[Node, str]] | None:
    """Both factors and the result, each with a letter for each axis, as in `einsum`."""
    rank, factors = traced(product).dim(), product.args
    equation = ",".join(own[-rank:] for own in ("bhij", "bhjk", "bhik"))
    if match.kind(product) == "einsum":
        equation, factors = str(factors[0]).replace(" ", "").replace("->", ","), factors[1:]
    found: list[tuple[Any, str]] = list(zip((*factors, product), equation.split(",")))
    has_rank = (is_plain(node) and traced(node).dim() == rank for node, _ in found)
    is_known = all(has_rank) and all(x.isalpha() and len({*x}) == len(x) == rank for _, x in found)
    is_binary = len(found) == len(factors) + 1 == 3 and not product.kwargs
    return found if is_known and is_binary else None


def _operand(node: Node, labels: str, leading: list[str]) -> Operand | None:
    """With these axes first, and its one other axis last."""
    last = [own for own in labels if own not in leading]
    return Operand(node, tuple(map(labels.index, leading + last))) if len(last) == 1 else None


def _fits(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Matmul broadcasts more freely than the operator, and takes empty tensors."""
    q, k, v = map(shape_of, (query, key, value))
    if 0 in (*q, *k, *v) or k[:3] != v[:3] or (q[0], q[3]) != (k[0], k[3]):
        return False
    is_known = int(value.size(3)) <= int(key.size(3)) and int(query.size(1)) <= _MOST_HEADS
    return is_known and ops.can_fuse(query, key, value, dtype)
