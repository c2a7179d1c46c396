"""Graphs inside graphs, such as the body of a checkpoint, and copies that a pass may change."""

import operator
from collections.abc import Mapping

from torch.fx import Graph, GraphModule, Node

from ... import _torch_private as private


def attributes_of(module: GraphModule) -> dict[str, object]:
    """What the module's `get_attr` and `call_module` nodes name."""
    return {
        node.target: operator.attrgetter(node.target)(module)
        for node in module.graph.nodes
        if node.op in ("get_attr", "call_module")
    }


def copy_of(original: Graph) -> Graph:
    """A copy that a pass may change. It shares the original's fake values."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in original.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    private.copy_graph_marks(original, graph, copies)
    return graph


def with_copied_graphs(attributes: Mapping[str, object]) -> dict[str, object]:
    """`attributes`, with a copy in place of each graph, at any depth."""
    copies = dict(attributes)
    for name, module in attributes.items():
        if isinstance(module, GraphModule):
            inner = with_copied_graphs(attributes_of(module))
            copies[name] = rebuilt(module, copy_of(module.graph), inner)
    return copies


def rebuilt(model: GraphModule, graph: Graph, attributes: Mapping[str, object]) -> GraphModule:
    """A module that stands in for `model`, and runs `graph`."""
    module = private.lazy_graph_module(dict(attributes), graph)
    private.copy_module_marks(model, module)
    return module
