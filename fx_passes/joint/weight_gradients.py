"""Gives a weight's gradient the weight's layout, so that autograd need not copy it.

On an NPU a linear layer's gradient is one `matmul_backward`. It computes the gradient of the
transposed weight, and it keeps the layer's input alive even when the weight is frozen.
"""

from __future__ import annotations

import math

import torch
from torch.fx import Graph, Node

from ..graph import match, nodes
from ..graph.builder import Builder, retrace_after
from ..graph.context import Context
from ..graph.nodes import traced

aten = torch.ops.aten

_TURNS = ("t", "transpose", "permute")


def run(joint: Graph, context: Context) -> Graph:
    count = 0
    for node in joint.find_nodes(op="call_function", target=aten.matmul_backward.default):
        grad, x, weight, (_, is_trained) = node.args  # type: ignore[misc]
        assert isinstance(grad, Node) and isinstance(x, Node) and isinstance(weight, Node)
        is_layer = traced(weight).dim() == 2 and traced(x).dim() >= 2
        is_uniform = len({traced(own).dtype for own in (grad, x, weight)}) == 1
        if is_layer and is_uniform and (not is_trained or _is_transposed(weight)):
            _split(node, grad, x, weight)
            count += 1
    if count:
        context.record(f"the gradients of {count} linear layer(s) are plain matmuls")
    return joint


def _is_transposed(weight: Node) -> bool:
    """Whether it is a parameter turned round, so that no view needs its gradient as it is now."""
    given = match.source(weight, lambda x: match.is_cast(x) or match.kind(x) in _TURNS)
    down, across = nodes.strides_of(weight)
    return given.op == "placeholder" and down == 1 and across != 1


def _split(node: Node, grad: Node, x: Node, weight: Node) -> None:
    add = Builder(node)

    def rows_of(tensor: Node) -> Node:
        *leading, width = traced(tensor).shape
        return add.reshape(tensor, [math.prod(leading), width])

    for item in [user for user in node.users if nodes.is_tensor(user)]:
        if item.args[1] == 0:
            product = add(aten.mm.default, rows_of(grad), add(aten.t.default, weight))
            nodes.replace(item, add.reshape(product, traced(item).shape))
        else:
            product = add(aten.mm.default, add(aten.t.default, rows_of(grad)), rows_of(x))
            nodes.replace(item, turned := add(aten.t.default, product))
            retrace_after(turned)
    nodes.remove_unused(node.graph, [*node.users, node])
