"""Turns `dropout(softmax(mask(scale(q @ k.T)))) @ v` into the fused operator, with its gradient.

From each softmax it walks forward to the second product and back to the first, and gathers the
steps between. It applies only if nothing else reads the scores or weights, which then never exist.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...graph import Context, match
from ...graph.nodes import argument, fake_value, is_contiguous, is_tensor, shape_of
from ...graph.scopes import Scopes, is_plain, readers, reads_values
from ...ops.attention import vendor
from ...ops.attention.dense import HIDING
from ...ops.attention.facts import EmptyRows
from . import fusing
from .fusing import Attention
from .layouts import Operand
from .masks import Masking, Term

_PRODUCTS = ("matmul", "bmm", "einsum")
_WIDE = (torch.float32, torch.float64)
_MOST_HEADS = 256  # CANN's documented limit.
_FILL_VALUE_AT = {"full": 1, "new_full": 2, "full_like": 1, "tensor": 0, "scalar_tensor": 0}


@dataclass
class _Steps:
    """What lies between the first product and the second."""

    scale: float = 1.0
    keep_prob: float = 1.0
    factors: list[tuple[Node, bool]] = field(default_factory=list)  # Tensors, and if each divides.
    addends: list[Node] = field(default_factory=list)
    fills: list[tuple[Term, float]] = field(default_factory=list)  # Each with what a score becomes.
    nodes: list[Node] = field(default_factory=list)  # From the last to the first.
    sum_type: torch.dtype = torch.float32  # The narrowest that the scores have once added to.


def run(graph: Graph, context: Context) -> Graph:
    fusing.fuse_each("softmax", _fuse, "written-out attention(s) fused", graph, context)
    return graph


def _fuse(softmax: Node, scopes: Scopes, context: Context) -> str | None:
    rank = fake_value(softmax).dim()
    if rank not in (3, 4) or argument(softmax, 1, "dim") not in (-1, rank - 1):
        return None
    steps = _Steps()
    second = _follow_weights(softmax, steps)
    first = _follow_scores(softmax, steps, scopes)
    found = _attention(first, second, steps) if first and second else None
    if first is None or found is None:
        return None

    work = [first, *steps.nodes, found.result.node]
    if len(set(map(scopes.is_in_no_grad_region, work))) > 1:
        return None  # The operator has a gradient for all of its steps or for none.

    # The operator reads all of these where the second product stood.
    read = [*first.all_input_nodes, *steps.addends]
    read += [mask for (mask, _), _ in steps.fills]
    read += [factor for factor, _ in steps.factors]
    if not all(scopes.is_settled(node, since=first) for node in read):
        return None
    description = fusing.replace(found, scopes, context)
    if description is None:
        return None
    for node in steps.nodes:  # Those that change a tensor or draw numbers would still run.
        if not node._erased and (match.is_in_place(node) or match.kind(node) == "dropout"):
            node.replace_all_uses_with(node.all_input_nodes[0])
            scopes.remove(node)
    return description


# From the softmax to the second product


def _follow_weights(node: Node, steps: _Steps) -> Node | None:
    """The product that reads the softmax's result."""
    steps.nodes.append(node)
    while len(users := readers(node)) == 1:
        (user,) = users
        if match.kind(user) in _PRODUCTS:
            return user
        if match.kind(user) == "dropout" and steps.keep_prob == 1:
            rate = fake_value(argument(user, 1, "p", 0.5))
            is_training = argument(user, 2, "training", user.kwargs.get("train", True))
            if not isinstance(rate, float | int | torch.SymFloat) or isinstance(is_training, Node):
                return None
            steps.keep_prob = 1 - float(rate) if is_training else 1.0
        elif not _passes_on(user) or user.args[0] is not node:
            return None
        steps.nodes.insert(0, user)
        node = user
    return None


def _passes_on(node: Node) -> bool:
    """Whether it gives its operand's values, but for rounding."""
    return match.is_cast(node) or match.is_same_values(node)


# From the softmax back to the first product


def _follow_scores(softmax: Node, steps: _Steps, scopes: Scopes) -> Node | None:
    """The product that makes the softmax's operand."""
    reader = softmax
    node = softmax.args[0] if softmax.args else None
    while isinstance(node, Node) and is_tensor(node) and shape_of(node) == shape_of(softmax):
        # After the statement `x.mul_(2)`, Dynamo's nodes go on reading `x`.
        other_readers = [user for user in readers(node) if user is not reader]
        for edit in sorted(other_readers, reverse=True):
            is_statement = match.is_in_place(edit) and not edit.users and edit < reader
            if not is_statement or _step(edit, steps, scopes) is not node:
                return None
        if match.kind(node) in _PRODUCTS:
            return node
        reader = node
        node = _step(node, steps, scopes)
    return None


def _step(node: Node, steps: _Steps, scopes: Scopes) -> Node | None:
    """Take in one operation on the scores, and give the scores that it was done to."""
    steps.nodes.append(node)
    kind = (match.kind(node) or "").removesuffix("_")
    if not node.args or (node.kwargs and kind != "cast"):
        return None
    if _passes_on(node):
        return node.all_input_nodes[0]
    if kind in ("masked_fill", "where") and len(node.args) == 3 and not steps.factors:
        return _fill_step(node, steps, scopes)
    if kind not in ("mul", "div", "add") or len(node.args) != 2:
        return None
    orders = [node.args]
    if kind != "div" and not match.is_in_place(node):
        orders.append(node.args[::-1])
    for scores, other in orders:
        if not (isinstance(scores, Node) and _is_scores(scores)):
            continue
        is_taken = _add_step(other, steps) if kind == "add" else _scale_step(other, kind, steps)
        if is_taken:
            return scores
    return None


def _fill_step(node: Node, steps: _Steps, scopes: Scopes) -> Node | None:
    if match.kind(node) != "where":
        where_false, mask, where_true = node.args
    elif node.op == "call_method":
        where_true, mask, where_false = node.args
    else:
        mask, where_true, where_false = node.args
    if not (isinstance(mask, Node) and is_plain(mask) and fake_value(mask).dtype == torch.bool):
        return None
    for scores, filler, visible in (
        (where_false, where_true, False),
        (where_true, where_false, True),
    ):
        value = _constant(filler, scopes)
        if value is not None and isinstance(scores, Node):
            steps.fills.append(((mask, visible), value * steps.scale))
            return scores
    return None


def _constant(value: Any, scopes: Scopes) -> float | None:
    """The number that `value` is, or that it holds everywhere."""
    if not isinstance(value, Node):
        return float(value) if isinstance(value, int | float) else None
    if not scopes.is_settled(value) or fake_value(value).requires_grad:
        return None
    node = scopes.outer(value)
    if _passes_on(node):
        number = _constant(node.args[0], scopes)
    elif (kind := match.kind(node)) in _FILL_VALUE_AT:
        number = _constant(argument(node, _FILL_VALUE_AT[kind], "fill_value"), scopes)
    else:
        return None
    dtype = fake_value(node).dtype
    overflows = number is not None and dtype.is_floating_point and number < torch.finfo(dtype).min
    return -math.inf if overflows else number


def _add_step(addend: object, steps: _Steps) -> bool:
    """Take in a mask that is added, unless the sum is scaled afterwards."""
    is_float = is_plain(addend) and fake_value(addend).is_floating_point()
    if not (isinstance(addend, Node) and is_float) or steps.scale != 1 or steps.factors:
        return False
    steps.addends.append(addend)
    softmax = next(node for node in steps.nodes if match.kind(node) == "softmax")
    sums = steps.nodes[steps.nodes.index(softmax) + 1 :]
    dtypes = (fake_value(node).dtype for node in sums)
    steps.sum_type = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    return True


def _scale_step(factor: object, kind: str, steps: _Steps) -> bool:
    """Take in a product or a quotient, if it is with one number."""
    value = fake_value(factor)
    is_one_number = is_plain(factor) and value.dim() == 0
    if isinstance(factor, Node) and is_one_number and not value.requires_grad:
        steps.factors.append((factor, kind == "div"))
        return True
    if isinstance(value, float | int | torch.SymFloat) and value > 0:
        steps.scale *= float(value) if kind == "mul" else 1 / float(value)
        return True
    return False


def _is_scores(node: Node, depth: int = 8) -> bool:
    """Whether a product lies a few steps behind it, which tells the scores from their mask."""
    if match.kind(node) in _PRODUCTS:
        return True
    alike = (x for x in node.all_input_nodes if is_tensor(x) and shape_of(x) == shape_of(node))
    return depth > 0 and reads_values(node) and any(_is_scores(x, depth - 1) for x in alike)


def _masking(steps: _Steps) -> Masking | None:
    terms = [term for term, _ in steps.fills]
    fillers = {value for _, value in steps.fills}
    if steps.addends:
        if fillers - {-math.inf}:  # A finite filler replaces a score, which no sum can do.
            return None
        return Masking(terms=terms, addends=steps.addends, sum_type=steps.sum_type)
    if not terms:
        return Masking()
    filler = fillers.pop()
    if fillers or not filler <= HIDING:
        return None
    empty_rows = EmptyRows.NAN if filler == -math.inf else EmptyRows.UNIFORM
    return Masking(terms=terms, empty_rows=empty_rows)


# The two products


class _Labelled(NamedTuple):
    """A tensor with a letter for each axis, as in `einsum`."""

    node: Any
    labels: str

    def operand(self, leading: list[str]) -> Operand | None:
        """With these axes first, and its one other axis last."""
        last = [label for label in self.labels if label not in leading]
        if len(last) != 1:
            return None
        order = tuple(self.labels.index(label) for label in leading + last)
        return Operand(self.node, order)

    def width_in(self, operand: Operand) -> str:
        return self.labels[operand.order[-1]]


def _labelled(product: Node) -> list[_Labelled] | None:
    """Both factors and the result."""
    rank = fake_value(product).dim()
    factors = product.args
    labels = [letters[-rank:] for letters in ("bhij", "bhjk", "bhik")]
    if match.kind(product) == "einsum":
        labels = str(factors[0]).replace(" ", "").replace("->", ",").split(",")
        factors = factors[1:]
    if len(factors) != 2 or len(labels) != 3 or product.kwargs:
        return None
    found = [_Labelled(*pair) for pair in zip((*factors, product), labels)]
    for node, letters in found:
        has_rank = is_plain(node) and fake_value(node).dim() == rank
        has_a_letter_an_axis = letters.isalpha() and len(set(letters)) == len(letters) == rank
        if not (has_rank and has_a_letter_an_axis):
            return None
    return found


def _query_and_key(first: Node) -> tuple[Operand, Operand] | None:
    if not (labelled := _labelled(first)):
        return None
    *factors, scores = labelled
    *outer, rows, columns = list(scores.labels)
    queries, keys = factors
    if rows in keys.labels and rows not in queries.labels:
        keys, queries = factors
    query = queries.operand([*outer, rows])
    key = keys.operand([*outer, columns])
    if not (query and key) or queries.width_in(query) != keys.width_in(key):
        return None
    return query, key


def _value_and_result(second: Node, weights_node: Node) -> tuple[Operand, Operand] | None:
    if not (labelled := _labelled(second)):
        return None
    *factors, results = labelled
    weights, values = factors
    if values.node is weights_node and weights.node is not weights_node:
        values, weights = factors
    *outer, rows, columns = list(weights.labels)
    value = values.operand([*outer, columns])
    result = results.operand([*outer, rows])
    if not (value and result) or value.node is weights.node:
        return None
    return (value, result) if values.width_in(value) == results.width_in(result) else None


def _attention(first: Node, second: Node, steps: _Steps) -> Attention | None:
    weights = steps.nodes[0]
    query_and_key = _query_and_key(first)
    value_and_result = _value_and_result(second, weights)
    masking = _masking(steps)
    if not (query_and_key and value_and_result and masking) or steps.keep_prob <= 0:
        return None
    query, key = query_and_key
    value, result = value_and_result

    if not is_contiguous(result.value):
        return None  # An `einsum` chose other strides than the operator's, on which views may rely.
    dtype = fake_value(second).dtype
    if any(fake_value(node).dtype not in (dtype, *_WIDE) for node in steps.nodes):
        return None  # It rounds on purpose, as training for quantisation does.
    if fake_value(first).dtype != dtype or shape_of(weights) != shape_of(first):
        return None
    if not _fits(query.value, key.value, value.value, dtype):
        return None
    return Attention(
        result=result,
        query=query,
        key=key,
        value=value,
        scale=steps.scale,
        keep_prob=steps.keep_prob,
        masking=masking,
        factors=steps.factors,
        is_written_out=True,
    )


def _fits(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Matmul broadcasts more freely than the operator, and takes empty tensors."""
    query_shape, key_shape, value_shape = map(shape_of, (query, key, value))
    if 0 in (*query_shape, *key_shape, *value_shape) or key_shape[:3] != value_shape[:3]:
        return False
    if query_shape[0] != key_shape[0] or query_shape[3] != key_shape[3]:
        return False
    is_documented = int(value.size(3)) <= int(key.size(3)) and int(query.size(1)) <= _MOST_HEADS
    return is_documented and vendor.can_fuse(query, key, value, dtype)
