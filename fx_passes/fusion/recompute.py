"""Computes a cheap value again for its later readers, where storing it would move more memory.

Within one graph, as in the backward of a checkpointed layer, a value may be read on both sides of a
matmul. If it is only a cast or an activation of something that is stored anyway, the later kernel
had better start from that.
"""

import operator

from torch.fx import Graph, Node

from ..graph import EAGER_REASON, Context, nodes
from ..graph.nodes import is_tensor, storage_root, traced
from ..lowering import rules

_DEPTH = 4  # Operators, one after another.


def run(graph: Graph, context: Context) -> Graph:
    planner = _Planner(graph, context)
    copies: dict[tuple[Node, int], Node] = {}

    def again(node: Node, redone: set[Node], reader: Node) -> Node:
        if node not in redone:
            return node
        if (key := (node, planner.period[reader])) not in copies:
            operands = {x: again(x, redone, reader) for x in node.all_input_nodes}
            with graph.inserting_before(reader):
                copies[key] = graph.node_copy(node, operands.__getitem__)
        return copies[key]

    reads = ((reader, value) for reader in graph.nodes for value in reader.all_input_nodes)
    plans = [(reader, x, redone) for reader, x in reads if (redone := planner.to_redo(x, reader))]
    for reader, value, redone in plans:
        reader.replace_input_with(value, again(value, redone, reader))
    nodes.remove_unused(graph, [value for _, value, _ in plans])
    if plans:
        context.record(f"{len(copies)} cheap value(s) are computed again, and not stored")
    return graph


def _is_fusible(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_fusible(node.all_input_nodes[0])
    return rules.rule_for(node.target) is not None and EAGER_REASON not in node.meta


class _Planner:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._context = context
        self._written = nodes.written_in(graph)
        self.period: dict[Node, int] = {}  # How many eager operators come before each node.
        count = 0
        for node in graph.nodes:
            self.period[node] = count
            count += is_tensor(node) and node.op == "call_function" and not _is_fusible(node)

    def to_redo(self, value: Node, reader: Node) -> set[Node]:
        """What `reader` should compute for itself to have `value`."""
        if self.period[value] == self.period[reader] or not self._is_cheap(value):
            return set()
        has_earlier = any(self.period[user] < self.period[reader] for user in value.users)
        is_kernel = _is_fusible(reader) and not nodes.is_alias(reader)
        return self._best(value, reader, _DEPTH)[1] if has_earlier and is_kernel else set()

    def _is_cheap(self, node: Node) -> bool:
        return (
            rules.is_listed(node.target, rules.ELEMENTWISE)
            and nodes.is_pure(node)
            and _is_fusible(node)
            and self._written.isdisjoint([node, *map(storage_root, node.all_input_nodes)])
            and self._context.has_kernels(device := traced(node).device)
            and all(traced(x).device == device for x in node.all_input_nodes if is_tensor(x))
        )

    def _best(self, node: Node, reader: Node, depth: int) -> tuple[int, set[Node]]:
        """The fewest bytes that it takes to have `node` at `reader`, and what is then redone."""
        if not is_tensor(node):
            return 0, set()
        size = nodes.bytes_of([node], self._context.shapes)
        is_kept = depth < _DEPTH and any(self.period[x] >= self.period[reader] for x in node.users)
        is_stored = is_kept or not all(map(_is_fusible, (storage_root(node), *node.users)))
        best = size * (1 if is_stored else 2), set[Node]()
        if depth and self._is_cheap(node):
            parts = [self._best(x, reader, depth - 1) for x in node.all_input_nodes]
            if (cost := sum(own for own, _ in parts)) < best[0]:
                best = cost, {node}.union(*(redone for _, redone in parts))
        return best
