"""Turns a linear layer's `matmul` and `matmul_backward`, which torch_npu keeps whole, into `mm`.

`matmul_backward` computes the gradient of the transposed weight, which autograd must then copy, and
it keeps the layer's input alive even when the weight is frozen.
"""

import math
from functools import partial

from torch.fx import Graph, Node

from ..graph import Context, match, nodes
from ..graph.builder import Builder, retrace_after
from ..graph.nodes import argument, aten, traced

_TURNS = ("t", "transpose", "permute")


def run(joint: Graph, context: Context) -> Graph:
    count = 0
    for node in joint.find_nodes(op="call_function", target=aten.matmul_backward.default):
        grad, x, weight, (_, is_trained) = node.args
        is_layer = traced(weight).dim() == 2 and traced(x).dim() >= 2
        is_uniform = len({traced(own).dtype for own in (grad, x, weight)}) == 1
        if is_layer and is_uniform and (not is_trained or _is_transposed(weight)):
            split_gradient(node)
            count += 1
    if count:
        context.record(f"the gradients of {count} linear layer(s) are plain matmuls")
    return joint


def _is_transposed(weight: Node) -> bool:
    """Whether it is a parameter turned round, so that no view needs its gradient as it is now."""
    given = match.source(weight, lambda x: match.is_cast(x) or match.kind(x) in _TURNS)
    down, across = nodes.strides_of(weight)
    return given.op == "placeholder" and down == 1 and across != 1


def _rows(build: Builder, x: Node) -> Node:
    *leading, width = traced(x).shape
    return build.reshape(x, [math.prod(leading), width])


def flatten(matmul: Node) -> None:
    build = Builder(matmul)
    product = build(aten.mm.default, _rows(build, argument(matmul, 0)), matmul.args[1])
    sizes = build.sizes(traced(matmul).shape)
    nodes.replace(matmul, build(aten._unsafe_view.default, product, sizes))


def split_gradient(node: Node) -> None:
    build, (grad, x, weight) = Builder(node), (argument(node, n) for n in range(3))
    mm, turn = (partial(build, op) for op in (aten.mm.default, aten.t.default))
    rows = _rows(build, grad)
    for result in [user for user in node.users if user.users and nodes.is_tensor(user)]:
        is_turned_back = all(match.kind(user) == "t" for user in result.users)
        if result.args[1] == 0:
            build.replace(result, mm(rows, turn(weight)))
        elif _is_transposed(weight) or (is_turned_back and not nodes.is_contiguous(weight)):
            # Laid out as the weight is, its gradient needs no copy, and each slice is contiguous.
            nodes.replace(result, turned := turn(mm(turn(rows), _rows(build, x))))
            retrace_after(turned)
        else:
            build.replace(result, mm(turn(_rows(build, x)), rows))
    nodes.remove_unused(node.graph, [*node.users, node])
