"""Removes copies that change nothing, so that a tensor and its copy are not both saved.

A copy from an input or into an output stays: the caller may change either before the backward.
"""

from __future__ import annotations

import torch
from torch.fx import Graph

from ..graph import nodes, storage
from ..graph.context import Context
from ..graph.nodes import is_tensor, same_layout, storage_root

_PARTITIONER_TAGS = ("partitioner_tag", "recompute", "ac_graph_id")


def run(joint: Graph, context: Context) -> Graph:
    visible = {storage_root(node) for node in joint.output_node().all_input_nodes}
    visible |= {storage_root(arg) for node in joint.nodes for arg in nodes.written_by(node)}
    for node in joint.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        source = node.args[0]
        root = storage_root(source)
        is_inner = storage.is_fresh(root) and not visible & {node, root}
        same_policy = all(node.meta.get(tag) == root.meta.get(tag) for tag in _PARTITIONER_TAGS)
        is_same = is_tensor(node) and same_layout(node, source) and same_layout(node, root)
        if is_inner and same_policy and is_same and storage.may_be_replaced_by_source(node):
            nodes.replace(node, source)
    return joint
