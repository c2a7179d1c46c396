"""Recognises the operators that need only some rows of an operand, and says which.

    (loss * mask).sum()               those where the mask is not 0
    where(mask, loss, 0)              the same, and likewise for `masked_fill`
    cross_entropy(logits, labels)     those that have a label
    hidden[:, 0]                      those that it picks

The mask, labels or index must be known before the graph runs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...graph import match
from ...graph.nodes import argument, fake_value, is_tensor, shape_of
from ...graph.scopes import Scopes
from .axes import Axes, rows_first, size_at
from .known import Known
from .row_wise import LOSSES, RowWise, kind_of

# Gives (batch, length) truth values: which rows are needed. It is called with the condition's axes,
# that shape inside their window, and the condition's values.
Test = Callable[..., Tensor]


@dataclass(frozen=True, eq=False)
class Condition:
    """`reader` needs the rows for which `test` holds."""

    reader: Node
    axes: Axes
    test: Test | None = None  # None for a result, of which the rows that are no padding are needed.
    values: tuple[Any, ...] = ()  # Nodes and constants. The test is given each batch's.

    @property
    def is_result(self) -> bool:
        return self.test is None


@dataclass(frozen=True)
class AllRows:
    """`reader` needs every row."""

    reader: Node
    is_result = False


Need = frozenset[Condition | AllRows]  # A row is needed if any of these says so.


def _differs(axes: Axes, shape: torch.Size, x: Tensor, number: int) -> Tensor:
    return _in_any_column(x != number, axes, shape)


def _equals(axes: Axes, shape: torch.Size, x: Tensor, number: int) -> Tensor:
    return _in_any_column(x == number, axes, shape)


def _in_any_column(truths: Tensor, axes: Axes, shape: torch.Size) -> Tensor:
    return rows_first(truths, truths.dim(), axes.dims, *shape).reshape(*shape, -1).any(-1)


def _picked(axes: Axes, shape: torch.Size, *index: Any) -> Tensor:
    picked = torch.zeros(shape, dtype=torch.bool, device="cpu")
    picked[index] = True
    return picked


def condition_on(
    operand: Node, axes: Axes, node: Node, rule: RowWise | None, known: Known
) -> Condition | None:
    """The rows of `operand` that `node` needs, in order to be right in all of its own."""
    kind = kind_of(node)
    if kind == "getitem" and rule is None:
        return _of_index(operand, axes, node, known)
    if rule is None or rule.operands.get(operand) != axes:
        return None
    if kind in LOSSES:
        return _of_labels(operand, node, rule, known)
    return _of_mask(operand, axes, node, known)


def _of_mask(operand: Node, axes: Axes, node: Node, known: Known) -> Condition | None:
    kind = kind_of(node)
    if node.args.count(operand) != 1 or node.kwargs:
        return None
    if kind == "mul":
        mask = node.args[1] if node.args[0] is operand else node.args[0]
        test = _differs
    elif kind == "masked_fill" and node.args[0] is operand:
        mask = node.args[1]
        test = _equals
    elif kind == "where" and node.op == "call_function" and node.args[0] is not operand:
        mask = node.args[0]
        test = _differs if node.args[1] is operand else _equals
    else:
        return None
    if not (isinstance(mask, Node) and is_tensor(mask) and known.has(mask, node)):
        return None
    mask = match.source(mask, lambda x: _keeps_zeros(x, known.scopes))
    if has_one_value_a_row(mask, axes) and known.has(mask, node):
        return Condition(node, axes, test, (mask, 0))
    return None


def _keeps_zeros(node: Node, scopes: Scopes) -> bool:
    """Whether it is 0 just where its operand is, and remains so."""
    if match.kind(node) not in ("expand", "copy", "cast") or not node.args:
        return False
    source = node.all_input_nodes[0]
    dtype = fake_value(node).dtype
    # A narrower type can make 0 of 0.5, or of 256.
    is_wide_enough = torch.promote_types(fake_value(source).dtype, dtype) == dtype
    return (is_wide_enough or dtype == torch.bool) and scopes.stays_equal(node, source)


def has_one_value_a_row(mask: Node, axes: Axes) -> bool:
    shape = shape_of(mask)
    others = (shape[axis] for axis in range(-len(shape), 0) if axis not in axes.dims)
    return size_at(shape, axes.position) != 1 and all(size == 1 for size in others)


def _of_labels(scores: Node, loss: Node, rule: RowWise, known: Known) -> Condition | None:
    labels = argument(loss, 1, "target")
    ignored = argument(loss, 4, "ignore_index", -100)
    if scores is labels or not known.has((labels, ignored), loss):
        return None
    return Condition(loss, rule.operands[labels], _differs, (labels, ignored))


def _of_index(operand: Node, axes: Axes, node: Node, known: Known) -> Condition | None:
    """For `hidden[sequences, positions]`, with any slices of the features after those."""
    # The result may be a view. A write through it, here or by the caller, would change only a copy.
    if not known.scopes.is_settled(operand, since=node) or known.scopes.is_seen_twice(node):
        return None
    index = node.args[1]
    if not isinstance(index, tuple) or len(index) < 2:
        return None
    if node.args[0] is not operand or operand in index:
        return None
    shape = shape_of(operand)
    has_batch_first = shape[0] == 1 if known.grid.batch == 1 else axes.batch == -len(shape)
    has_positions_second = axes.position == 1 - len(shape)
    if not (has_batch_first and has_positions_second):
        return None

    def takes_one_axis(item: object) -> bool:
        if is_tensor(item):
            return bool(fake_value(item).dtype == torch.int64)
        return type(item) in (int, slice)

    if all(map(takes_one_axis, index[:2])) and known.has(index[:2], node):
        return Condition(node, axes, _picked, index[:2])
    return None
