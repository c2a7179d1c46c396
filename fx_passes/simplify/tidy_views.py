"""Collapses chains of views, and removes views and copies that change nothing."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from ..graph import nodes, storage
from ..graph.context import Context
from ..graph.nodes import (
    is_tensor,
    packet_of,
    storage_root,
    traced,
)
from ..graph.symbols import measurable_in, symbols_of

aten = torch.ops.aten

_RESHAPES = (aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
_PERMUTES = (aten.permute, aten.transpose, aten.t)
_VIEWS = (*_RESHAPES, *_PERMUTES, aten.expand, aten.slice, aten.alias, aten.detach)
_COPIES = (aten.clone, aten._to_copy)


def run(graph: Graph, context: Context) -> Graph:
    returned = set(graph.output_node().all_input_nodes)
    escaping = {storage_root(node) for node in returned}
    written = {storage_root(arg) for node in graph.nodes for arg in nodes.written_by(node)}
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
            if root in written or node in written or node.kwargs.get("pin_memory"):
                continue
            if not storage.may_be_replaced_by_source(node):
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


def _is_view(node: Node, kinds: tuple[object, ...]) -> bool:
    return packet_of(node) in kinds and node.target is not aten.view.dtype


def _shortened(node: Node) -> Node | None:
    """One view in place of this one and the one that it reads."""
    inner = nodes.argument(node, 0, "self")
    if inner.meta.get("unbacked_bindings"):
        return None
    if _is_view(node, _RESHAPES) and _is_view(inner, _RESHAPES):
        sizes = [nodes.add_size(node, size) for size in traced(node).shape]
        return nodes.add_like(node, aten.view.default, inner.args[0], sizes)
    if _is_view(node, _PERMUTES) and _is_view(inner, _PERMUTES):
        first = _order(inner)
        order = [first[dim] for dim in _order(node)]
        return nodes.add_like(node, aten.permute.default, inner.args[0], order)
    return None


def _order(node: Node) -> list[int]:
    order = list(range(traced(node).dim()))
    if packet_of(node) is aten.permute:
        return [order[dim] for dim in nodes.argument(node, 1, "dims")]
    if order:
        a, b = nodes.argument(node, 1, "dim0", 0), nodes.argument(node, 2, "dim1", -1)
        order[a], order[b] = order[b], order[a]
    return order
