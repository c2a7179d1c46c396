"""Collapses chains of views, and removes views and copies that change nothing.

A copy has its source's values, but it can still be told from it: by a write to either, by its place
in storage, or by the caller, who may count on two results sharing no memory. Then it stays.
"""

from torch.fx import Graph, Node

from ..graph import Context, nodes, storage
from ..graph.nodes import aten, fake_value, is_tensor, packet_of, storage_root
from ..graph.symbols import measurable_in, symbols_of

_RESHAPES = (aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze)
_VIEWS = (*_RESHAPES, *nodes.PERMUTES, aten.expand, aten.slice, aten.alias, aten.detach)
_COPIES = (aten.clone, aten._to_copy)


def run(graph: Graph, context: Context) -> Graph:
    tidier = _Tidier(graph)
    for node in graph.nodes:
        source = nodes.argument(node, 0, "self")
        if not (is_tensor(node) and is_tensor(source)) or node.meta.get("unbacked_bindings"):
            continue
        if _is_view(node, _VIEWS):
            tidier.tidy_view(node)
        elif packet_of(node) in _COPIES:
            tidier.tidy_copy(node, source)
    if tidier.views:
        context.record(f"collapsed or removed {tidier.views} view(s)")
    if tidier.copies:
        context.record(f"removed {tidier.copies} copy(ies) that changed nothing")
    return graph


class _Tidier:
    def __init__(self, graph: Graph) -> None:
        self.views = 0  # How many have gone.
        self.copies = 0
        self._outputs = set(graph.output_node().all_input_nodes)
        self._returned_memory = nodes.returned_from(graph)
        self._written_memory = nodes.written_in(graph)
        self._measurable = measurable_in(graph)

    def tidy_view(self, view: Node) -> None:
        if symbols_of(view) <= self._measurable and (shorter := _shortened(view)):
            self._replace(view, shorter)
            self.views += 1
            view = shorter
        source = nodes.argument(view, 0, "self")
        # What the graph returns stays an object of its own, as autograd expects.
        if view not in self._outputs and nodes.same_layout(view, source):
            self._replace(view, source)
            self.views += 1

    def tidy_copy(self, copy: Node, source: Node) -> None:
        root = storage_root(source)
        if not nodes.same_layout(copy, source) or copy.kwargs.get("pin_memory"):
            return
        if self._written_memory & {root, copy} or not storage.may_be_replaced_by_source(copy):
            return
        if copy in self._returned_memory:
            if not self._may_be_returned_instead(root, copy):
                return
            self._returned_memory.add(root)
        self._replace(copy, source)
        self.copies += 1

    def _may_be_returned_instead(self, root: Node, copy: Node) -> bool:
        """Whether the caller would have it to itself, and find it just as it would the copy."""
        is_unshared = root not in self._returned_memory and storage.is_fresh(root)
        return is_unshared and not storage.is_scatter(root) and nodes.same_layout(copy, root)

    def _replace(self, old: Node, new: Node) -> None:
        if old in self._outputs:
            self._outputs.add(new)
        nodes.replace(old, new)


def _is_view(node: Node, kinds: tuple[object, ...]) -> bool:
    return packet_of(node) in kinds and node.target is not aten.view.dtype


def _shortened(node: Node) -> Node | None:
    """One view in place of this one and the one that it reads."""
    inner = nodes.argument(node, 0, "self")
    if inner.meta.get("unbacked_bindings"):
        return None
    if _is_view(node, _RESHAPES) and _is_view(inner, _RESHAPES):
        sizes = nodes.add_sizes(node, fake_value(node).shape)
        return nodes.add_like(node, aten.view.default, inner.args[0], sizes)
    if _is_view(node, nodes.PERMUTES) and _is_view(inner, nodes.PERMUTES):
        first = nodes.order_of(inner)
        order = [first[dim] for dim in nodes.order_of(node)]
        return nodes.add_like(node, aten.permute.default, inner.args[0], order)
    return None
