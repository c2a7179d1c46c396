"""The operators that take one class from each row, and their gradients, which put one back.

`nll_loss`, `gather` and `x[arange(len(x)), labels]` all come to a *label* for each row, shaped like
the scores but for an extent of 1 along the classes.
"""

from typing import NamedTuple

import torch
from torch.fx import Node

from ..graph import Builder, kind
from ..graph.nodes import argument, aten, fake_value
from ..ops.class_scores import COUNTED
from .algebra import FLOAT, keepdim_shape
from .region import NLL, NLL_GRADIENTS, are_narrow_on_one_device, reduced_dims, shape

TYPES = (FLOAT, torch.float16, torch.bfloat16)
# ATen's codes for `reduction`.
NO_REDUCTION = 0
MEAN = 1


def is_pick(node: Node, axis: int) -> bool:
    """Whether it takes one class from each row of its first operand."""
    x = node.all_input_nodes[0]
    if getattr(fake_value(x), "dtype", None) not in TYPES:
        return False
    if node.target is aten.index.Tensor:
        return _indexes_rows(node, axis)
    if node.target not in (*NLL, aten.gather.default) or reduced_dims(node) != [axis]:
        return False
    if node.target in NLL:
        has_fixed_ignore_index = isinstance(node.args[4], int)
        return has_fixed_ignore_index and len(shape(x)) > 1
    return shape(argument(node, 2, "index"))[axis : axis + 1] == (1,)


def is_one_hot(node: Node, axis: int) -> bool:
    """Whether it is the gradient of a pick."""
    if node.target in NLL_GRADIENTS:
        return axis == 1 and isinstance(node.args[5], int)
    is_on_zeros = bool(node.args) and kind(node.args[0]) in ("new_zeros", "zeros")
    if node.target is aten.index_put.default:
        if not (is_on_zeros and _indexes_rows(node, axis)):
            return False
        grad = argument(node, 2, "values")
        return shape(grad) == shape(node)[:1] and are_narrow_on_one_device(grad, node)
    is_scatter = node.target is aten.scatter_add.default and is_on_zeros
    if not (is_scatter or _is_npu_gather_gradient(node)):
        return False
    grad, dim, label = _scattered(node)
    is_along_classes = dim % len(shape(node)) == axis and shape(label)[axis] == 1
    return is_along_classes and shape(grad) == shape(label) and are_narrow_on_one_device(grad, node)


def one_hot(build: Builder, node: Node, axis: int) -> tuple[Node, Node]:
    """The value and the label of each row, for a node that `is_one_hot`."""
    if node.target in NLL_GRADIENTS:
        return _nll_gradient(build, node)
    if node.target is aten.index_put.default:
        grad = build(aten.unsqueeze.default, node.args[2], -1)
        label = indexed_labels(build, node, node)
    else:
        grad, _, label = _scattered(node)
    rows = keepdim_shape(node, axis)
    return build.fitted(build.cast(grad, FLOAT), rows), build.fitted(label, rows)


def indexed_labels(build: Builder, node: Node, x: Node) -> Node:
    """The labels in `x[arange(len(x)), labels]`. A negative one counts from the end."""
    label = build(aten.unsqueeze.default, argument(node, 1, "indices")[1], 1)
    from_end = build(aten.add.Tensor, label, build.extent(x, 1))
    return build(aten.where.self, build(aten.lt.Scalar, label, 0), from_end, label)


class NllRows(NamedTuple):
    """What `nll_loss` makes of each row's target."""

    label: Node
    is_ignored: Node
    weight: Node

    def loss(self, build: Builder, picked: Node) -> Node:
        weighted = build(aten.mul.Tensor, build(aten.neg.default, picked), self.weight)
        return build(aten.masked_fill.Scalar, weighted, self.is_ignored, 0)


def nll_rows(build: Builder, x: Node, target: Node, weights: Node | None, ignored: int) -> NllRows:
    label = build.cast(build(aten.unsqueeze.default, target, 1), torch.int64)
    weight = build(COUNTED, label, build.extent(x, 1), ignored)
    is_ignored = build(aten.eq.Scalar, weight, 0)
    if weights is not None:
        (last_class,) = build.sizes([fake_value(x).shape[1] - 1])
        position = build(aten.clamp.default, label, 0, last_class)
        class_weight = build(aten.index.Tensor, weights, [position])
        weight = build(aten.mul.Tensor, weight, build.cast(class_weight, FLOAT))
        weight = build(aten.masked_fill.Scalar, weight, is_ignored, 0)
    return NllRows(label, is_ignored, weight)


def _nll_gradient(build: Builder, node: Node) -> tuple[Node, Node]:
    grad, x, target, weights, reduction, ignored, total = (argument(node, at) for at in range(7))
    rows = nll_rows(build, x, target, weights, ignored)
    grad = build.cast(grad, FLOAT)
    if reduction == NO_REDUCTION:
        grad = build(aten.unsqueeze.default, grad, 1)
    elif reduction == MEAN:
        grad = build(aten.div.Tensor, grad, build.cast(total, FLOAT))
    return rows.loss(build, grad), rows.label


def _is_npu_gather_gradient(node: Node) -> bool:
    return kind(node) == "npu_gather_backward"


def _scattered(node: Node) -> tuple[Node, int, Node]:
    """The gradient, the dimension and the labels of a `gather`'s gradient."""
    if _is_npu_gather_gradient(node):
        return argument(node, 0), argument(node, 2), argument(node, 3)
    return argument(node, 3), argument(node, 1), argument(node, 2)  # Of `scatter_add`.


def _indexes_rows(node: Node, axis: int) -> bool:
    """Whether its indices are those of `x[torch.arange(len(x)), labels]`."""
    sizes = shape(node.all_input_nodes[0])
    indices = argument(node, 1, "indices")
    if len(sizes) != 2 or axis != 1 or len(indices) != 2 or None in indices:
        return False
    if indices[0].target is not aten.arange.default:
        return False
    return all(shape(x) == sizes[:1] and fake_value(x).dtype == torch.int64 for x in indices)
