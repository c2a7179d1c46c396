"""Collapses chains of views, and removes views and copies that change nothing."""

from torch.fx import Graph, Node

from ..graph import Context, nodes, storage
from ..graph.nodes import aten, is_tensor, packet_of, storage_root, traced
from ..graph.symbols import measurable_in, symbols_of

_RESHAPES = (aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
_VIEWS = (*_RESHAPES, *nodes.PERMUTES, aten.expand, aten.slice, aten.alias, aten.detach)
_COPIES = (aten.clone, aten._to_copy)
_PARTITIONER_TAGS = ("partitioner_tag", "recompute", "ac_graph_id")


def run(graph: Graph, context: Context) -> Graph:
    returned = set(graph.output_node().all_input_nodes)
    escaping, written = nodes.returned_from(graph), nodes.written_in(graph)
    measurable = measurable_in(graph)
    views = copies = 0
    for node in graph.nodes:
        source = nodes.argument(node, 0, "self")
        if not (is_tensor(node) and is_tensor(source)) or node.meta.get("unbacked_bindings"):
            continue
        if _is_view(node, _VIEWS):
            if symbols_of(node) <= measurable and (shorter := _shortened(node)):
                is_returned = node in returned
                nodes.replace(node, shorter)
                node, source, views = shorter, shorter.args[0], views + 1
                returned.update([node] if is_returned else [])
            # What the graph returns stays an object of its own, as autograd expects.
            if node not in returned and nodes.same_layout(node, source):
                nodes.replace(node, source)
                views += 1
        elif packet_of(node) in _COPIES and nodes.same_layout(node, source):
            root = storage_root(source)
            is_pinned = node.kwargs.get("pin_memory")
            if written & {root, node} or is_pinned or not storage.may_be_replaced_by_source(node):
                continue
            if node in escaping:
                is_spare = root not in escaping and storage.is_fresh(root)
                if not is_spare or storage.is_scatter(root) or not nodes.same_layout(node, root):
                    continue
                escaping.add(root)
                returned.update([source] if node in returned else [])
            nodes.replace(node, source)
            copies += 1
    if views:
        context.record(f"collapsed or removed {views} view(s)")
    if copies:
        context.record(f"removed {copies} copy(ies) that changed nothing")
    return graph


def remove_inner_copies(joint: Graph, context: Context) -> Graph:
    """On the joint graph, so that a tensor and its copy are not both saved.

    A copy from an input or into an output stays: the caller may change either before the backward.
    """
    visible = nodes.returned_from(joint) | nodes.written_in(joint)
    for node in joint.find_nodes(op="call_function", target=aten.clone.default):
        root = storage_root(source := node.args[0])
        is_inner = storage.is_fresh(root) and not visible & {node, root}
        same_policy = all(node.meta.get(tag) == root.meta.get(tag) for tag in _PARTITIONER_TAGS)
        is_same = is_tensor(node) and all(nodes.same_layout(node, x) for x in (source, root))
        if is_inner and same_policy and is_same and storage.may_be_replaced_by_source(node):
            nodes.replace(node, source)
    return joint


def _is_view(node: Node, kinds: tuple[object, ...]) -> bool:
    return packet_of(node) in kinds and node.target is not aten.view.dtype


def _shortened(node: Node) -> Node | None:
    """One view in place of this one and the one that it reads."""
    inner = nodes.argument(node, 0, "self")
    if inner.meta.get("unbacked_bindings"):
        return None
    if _is_view(node, _RESHAPES) and _is_view(inner, _RESHAPES):
        sizes = nodes.add_sizes(node, traced(node).shape)
        return nodes.add_like(node, aten.view.default, inner.args[0], sizes)
    if _is_view(node, nodes.PERMUTES) and _is_view(inner, nodes.PERMUTES):
        first = nodes.order_of(inner)
        order = [first[dim] for dim in nodes.order_of(node)]
        return nodes.add_like(node, aten.permute.default, inner.args[0], order)
    return None
