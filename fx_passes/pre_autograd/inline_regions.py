"""Puts the code of each `torch.compiler.nested_compile_region` back into the graph that calls it.

Dynamo hands such a region over as a call of an inner graph, which no later pass looks into, so it
would run in eager. The mark asks that repeated code be compiled once, and `repeated_layers` sees to
that anyway.
"""

import itertools
from typing import Any

from torch.fx import Graph, GraphModule, Node

from ..graph import Context, modules, nodes

Attributes = dict[str, Any]


def run(graph: Graph, context: Context) -> Graph:
    if count := _inline_all(graph, context.attributes):
        context.record(f"inlined {count} call(s) of a nested compile region")
    return graph


def _inline_all(graph: Graph, attributes: Attributes) -> int:
    """Those in inner graphs too, such as a checkpoint's body. Gives how many calls there were."""
    count = 0
    for name, inner in attributes.items():
        if isinstance(inner, GraphModule):
            inner_attributes = modules.attributes_of(inner)
            if inner_count := _inline_all(inner.graph, inner_attributes):
                attributes[name] = modules.rebuilt(inner, inner.graph, inner_attributes)
                count += inner_count
    for call in [node for node in graph.nodes if nodes.op_name(node) == "invoke_subgraph"]:
        _inline(call, attributes)
        count += 1
    return count


def _inline(call: Node, attributes: Attributes) -> None:
    graph = call.graph
    body_name: Any
    body_name, _, *operands = call.args
    if len(operands) == 1 and isinstance(operands[0], tuple | list):  # As torch 2.7 passes them.
        operands = list(operands[0])
    body = attributes[body_name.target]
    # Passes change a checkpoint's body for the call that it is in, so no two calls may share one.
    inner_attributes = modules.with_copied_graphs(modules.attributes_of(body))
    inputs = body.graph.find_nodes(op="placeholder")
    copies: dict[Node, Any] = dict(zip(inputs, operands, strict=True))
    with graph.inserting_before(call):
        results: Any = graph.graph_copy(body.graph, copies)
    for original, copy in copies.items():
        if original.op == "get_attr":
            copy.target = _add_attribute(attributes, inner_attributes[str(original.target)])
    for item in list(call.users):
        result = results[item.args[1]]
        # Later views and updates in place are known by the memory of this fake value.
        result.meta["example_value"] = nodes.fake_value(item)
        item.replace_all_uses_with(result)
        graph.erase_node(item)
    graph.erase_node(call)
    if not body_name.users:
        graph.erase_node(body_name)


def _add_attribute(attributes: Attributes, value: object) -> str:
    names = (f"inlined_{number}" for number in itertools.count())
    name = next(name for name in names if name not in attributes)
    attributes[name] = value
    return name
