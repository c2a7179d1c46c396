"""Replaces what is known to be empty, or to come from nothing, and removes the work that fed it."""

import math

from torch.fx import Graph, Node

from ..graph import Context, nodes, storage
from ..graph.nodes import argument, aten, fake_value, is_tensor, packet_of, shape_of
from ..graph.symbols import measurable_in, symbols_of

# What these give when their first operand is empty and their result is not.
_FROM_NOTHING = {
    **dict.fromkeys((aten.sum, aten.nansum, aten.any, aten.count_nonzero), 0),
    **dict.fromkeys((aten.mm, aten.bmm, aten.matmul, aten.mv, aten.dot), 0),
    **dict.fromkeys((aten.slice_backward, aten.embedding_dense_backward), 0),
    **dict.fromkeys((aten.prod, aten.all), 1),
    aten.mean: math.nan,
    aten.logsumexp: -math.inf,
}


def run(graph: Graph, context: Context) -> Graph:
    measurable = measurable_in(graph)
    for node in reversed(graph.nodes):  # From the end, so that dead work is never rewritten.
        is_computed = nodes.is_pure(node) and is_tensor(node) and node.all_input_nodes
        if not is_computed or not symbols_of(node) <= measurable:
            continue
        name = f"{nodes.op_name(node)} of shape {list(shape_of(node))}"
        if _is_empty(node):
            if node.target is not aten.empty_strided.default and not _must_stay_a_view(node):
                context.record(f"{name} is empty")
                nodes.replace(node, _empty_like(node))
        elif (number := _value_from_nothing(node)) is not None:
            context.record(f"{name} reads nothing, so it is {number} everywhere")
            nodes.replace(node, nodes.add_filled(node, number))
        elif packet_of(node) is aten.cat:
            _drop_empty_pieces(node, context)
    return graph


def _must_stay_a_view(node: Node) -> bool:
    """A view of an input costs nothing, and the caller can tell it from a new tensor."""
    root = nodes.storage_root(node)
    return root is not node and (root.op == "placeholder" or storage.is_addressed(node))


def _is_empty(node: object) -> bool:
    return is_tensor(node) and 0 in shape_of(node)


def _empty_like(node: Node) -> Node:
    value = fake_value(node)
    sizes = nodes.add_sizes(node, value.shape)
    strides = nodes.add_sizes(node, value.stride())
    options = {"dtype": value.dtype, "device": value.device}
    return nodes.add_like(node, aten.empty_strided.default, sizes, strides, **options)


def _value_from_nothing(node: Node) -> float | None:
    if not node.args or not _is_empty(node.args[0]) or fake_value(node).is_complex():
        return None
    if packet_of(node) is aten.constant_pad_nd:
        return argument(node, 2, "value", 0)
    return _FROM_NOTHING.get(packet_of(node))


def _drop_empty_pieces(node: Node, context: Context) -> None:
    pieces = nodes.argument(node, 0, "tensors")
    empty = [x for x in pieces if _is_empty(x)]
    kept = [x for x in pieces if x not in empty]
    # An empty piece still takes part in type promotion, so another must have the result's type.
    if empty and any(fake_value(x).dtype == fake_value(node).dtype for x in kept):
        context.record(f"aten.cat drops {len(empty)} empty piece(s)")
        node.update_arg(0, kept)
        nodes.remove_unused(node.graph, empty)
