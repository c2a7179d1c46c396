"""Removes copies from the joint graph, so that a tensor and its copy are not both saved.

A copy from an input or into an output stays: the caller may change either before the backward.
"""

from torch.fx import Graph, Node

from ..graph import Context, nodes, storage
from ..graph.nodes import aten, is_tensor, storage_root

_PARTITIONER_NOTES = ("partitioner_tag", "recompute", "ac_graph_id")


def run(joint: Graph, context: Context) -> Graph:
    visible = nodes.returned_from(joint) | nodes.written_in(joint)
    for copy in joint.find_nodes(op="call_function", target=aten.clone.default):
        source = nodes.argument(copy, 0)
        root = storage_root(source)
        is_inner = storage.is_fresh(root) and visible.isdisjoint((copy, root))
        if is_inner and _is_interchangeable(copy, source, root):
            nodes.replace(copy, source)
    return joint


def _is_interchangeable(copy: Node, source: Node, root: Node) -> bool:
    if any(copy.meta.get(note) != root.meta.get(note) for note in _PARTITIONER_NOTES):
        return False
    has_layout = is_tensor(copy) and all(nodes.same_layout(copy, x) for x in (source, root))
    return has_layout and storage.may_be_replaced_by_source(copy)
