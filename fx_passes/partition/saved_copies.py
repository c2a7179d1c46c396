"""Keeps the backward from reading a tensor that the caller is free to change.

Between a forward and its backward, eager lets the caller change any input or output that autograd
did not save. We save other tensors than autograd does, and compute the rest again:

    loss = cross_entropy(logits + prior, labels)      # Eager saves only the log-probabilities.
    return loss, logits

Here our backward reads `logits` and `prior`. If the caller then changed either, it would raise or,
after a change through `.data`, silently give a wrong gradient. So it is given copies, which the
kernels that read those tensors anyway can write.

Outside a head, an input that requires a gradient is saved as it is, as by any `torch.compile`. It
is a weight or an activation, which programs seldom change, and every norm would pay for its copy.
"""

import torch
from torch.fx import Graph, GraphModule, Node

from ..._torch_private import tree_leaves
from ..graph import Builder, nodes
from ..graph.nodes import aten, is_tensor, storage_root
from ..head.region import regions_of

# These are set in the `meta` of the node that owns the memory.
_SAVED_IN_EAGER = "ascend_saved_in_eager"
_TRAINED = "ascend_trained"


def mark_what_eager_saves(joint: Graph, returned: int) -> None:
    """The graph must be as it was traced. Its first `returned` outputs are the forward's."""
    outputs = tree_leaves(joint.output_node().args)
    forward = _needed_for(outputs[:returned])
    for node in _needed_for(outputs[returned:]):
        if node not in forward and nodes.tensors_of(node):
            read = node.all_input_nodes
        elif "recompute" in node.meta:  # A checkpoint reads its inputs again.
            read = [x for x in node.all_input_nodes if "recompute" not in x.meta]
        else:
            continue
        for operand in read:
            storage_root(operand).meta[_SAVED_IN_EAGER] = True


def mark_trained_inputs(joint: Graph) -> None:
    """Mark the inputs that have a gradient, and need no copy. The joint passes must have run."""
    around_heads = (node for region in regions_of(joint) for node in region.axes)
    read = (x for node in around_heads for x in (node, *node.all_input_nodes))
    read_by_heads = set(map(storage_root, read))
    for node in joint.find_nodes(op="placeholder"):
        requires_grad = getattr(node.meta.get("tensor_meta"), "requires_grad", False)
        # Tracing copies an input that the graph changes, if the backward needs its old values.
        is_changed = any(user.target is aten.clone.default for user in node.users)
        if requires_grad and not is_changed and node not in read_by_heads:
            node.meta[_TRAINED] = True


def needs_no_copy(node: Node) -> bool:
    meta = storage_root(node).meta
    return _SAVED_IN_EAGER in meta or _TRAINED in meta


def copy_changeable(forward: GraphModule, returned: int) -> None:
    """Have `forward` save a copy of each tensor that the caller may change."""
    output = forward.graph.output_node()
    outputs = list(nodes.argument(output, 0))
    visible = {storage_root(x) for x in outputs[:returned] if isinstance(x, Node)}
    visible.update(forward.graph.find_nodes(op="placeholder"))
    written = nodes.written_in(forward.graph)
    for position, saved in enumerate(outputs):
        if position < returned or not is_tensor(saved) or _is_python_number(saved):
            continue
        if storage_root(saved) in visible and not needs_no_copy(saved):
            # At the end it cannot part the readers, and the fuser still adds it to their kernel.
            place = min(saved.users) if storage_root(saved) in written else output
            outputs[position] = _copy_of(saved, before=place)
    output.args = (tuple(outputs),)
    forward.recompile()


def _needed_for(outputs: list[object]) -> set[Node]:
    """The nodes that compute these. A tensor that is only asked for its size is not needed."""

    def operands(node: Node) -> list[Node]:
        is_size = isinstance(nodes.fake_value(node), torch.SymInt)
        return [] if is_size else node.all_input_nodes

    return nodes.reached((x for x in outputs if isinstance(x, Node)), operands)


def _is_python_number(node: Node) -> bool:
    """Dynamo passes a float that varies as a new tensor, which nobody else holds."""
    value = nodes.fake_value(node)
    return value.is_cpu and value.dtype == torch.float64 and value.dim() == 0


def _copy_of(saved: Node, before: Node) -> Node:
    copy = Builder(before, saved)(aten.clone.default, saved)
    copy.meta = saved.meta | {"val": nodes.fake_value(copy)}
    return copy
