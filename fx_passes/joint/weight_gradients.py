"""Computes a linear layer's gradients with plain matmuls, where torch_npu has `matmul_backward`.

That computes the gradient of the transposed weight, which autograd must then copy, and it keeps the
layer's input alive even when the weight is frozen.
"""

from torch.fx import Graph, Node

from ..graph import Context
from ..graph.nodes import argument, aten, fake_value
from ..npu import matmuls


def run(joint: Graph, context: Context) -> Graph:
    gradients = joint.find_nodes(op="call_function", target=aten.matmul_backward.default)
    count = 0
    for node in gradients:
        if _gains_by_splitting(node):
            matmuls.split_gradient(node)
            count += 1
    if count:
        context.record(f"the gradients of {count} linear layer(s) are plain matmuls")
    return joint


def _gains_by_splitting(node: Node) -> bool:
    grad, x, weight, (_, is_trained) = (argument(node, position) for position in range(4))
    if fake_value(weight).dim() != 2 or fake_value(x).dim() < 2:
        return False
    if len({fake_value(operand).dtype for operand in (grad, x, weight)}) > 1:
        return False
    return not is_trained or matmuls.is_transposed_input(weight)
