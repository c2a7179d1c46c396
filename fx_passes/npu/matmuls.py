"""Turns a linear layer's `matmul` and `matmul_backward`, which torch_npu keeps, into `mm`."""

import math

from torch.fx import Node

from ..graph import match, nodes
from ..graph.builder import Builder, retrace_after
from ..graph.nodes import argument, aten, fake_value

_TRANSPOSES = ("t", "transpose", "permute")


def flatten(matmul: Node) -> None:
    build = Builder(matmul)
    product = build(aten.mm.default, _rows(build, argument(matmul, 0)), matmul.args[1])
    sizes = build.sizes(fake_value(matmul).shape)
    nodes.replace(matmul, build(aten._unsafe_view.default, product, sizes))


def split_gradient(node: Node) -> None:
    """Give each gradient that a `matmul_backward` computes an `mm` of its own."""
    build = Builder(node)
    grad = argument(node, 0)
    x = argument(node, 1)
    weight = argument(node, 2)
    grad_rows = _rows(build, grad)

    def mm(left: Node, right: Node) -> Node:
        return build(aten.mm.default, left, right)

    def transposed(matrix: Node) -> Node:
        return build(aten.t.default, matrix)

    used_results = [user for user in node.users if user.users and nodes.is_tensor(user)]
    for result in used_results:
        is_for_x = result.args[1] == 0
        if is_for_x:
            build.replace(result, mm(grad_rows, transposed(weight)))
        elif _is_wanted_transposed(result, weight):
            # Laid out as the weight is, its gradient needs no copy, and each slice is contiguous.
            gradient = transposed(mm(transposed(grad_rows), _rows(build, x)))
            nodes.replace(result, gradient)
            retrace_after(gradient)
        else:
            build.replace(result, mm(transposed(_rows(build, x)), grad_rows))
    nodes.remove_unused(node.graph, [*node.users, node])


def _is_wanted_transposed(gradient: Node, weight: Node) -> bool:
    is_transposed_back = all(match.kind(user) == "t" for user in gradient.users)
    return is_transposed_input(weight) or (is_transposed_back and not nodes.is_contiguous(weight))


def is_transposed_input(weight: Node) -> bool:
    """Whether it is a parameter turned round, so that no view needs its gradient as it is now."""
    given = match.source(weight, lambda x: match.is_cast(x) or match.kind(x) in _TRANSPOSES)
    row_stride, column_stride = nodes.strides_of(weight)
    return given.op == "placeholder" and row_stride == 1 and column_stride != 1


def _rows(build: Builder, x: Node) -> Node:
    *leading, width = fake_value(x).shape
    return build.reshape(x, [math.prod(leading), width])
