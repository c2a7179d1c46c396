"""Computes a cheap value again for its later readers, where storing it would move more memory.

Within one graph, as in the backward of a checkpointed layer, a value may be read on both sides of a
matmul. If it is only a cast or an activation of something that is stored anyway, the later kernel
had better start from that:

    h = silu(x)               h = silu(x)
    y = h @ w          ->     y = h @ w
    z = y * h                 z = y * silu(x)

The eager operators divide a graph into *periods*, and no kernel reaches from one into the next.
"""

import operator
from typing import NamedTuple

from torch.fx import Graph, Node

from ..graph import EAGER_REASON, Context, nodes
from ..graph.nodes import fake_value, is_tensor, storage_root
from ..lowering import rules

_DEPTH = 4  # Operators, one after another.


def run(graph: Graph, context: Context) -> Graph:
    planner = _Planner(graph, context)
    plans = []
    for reader in graph.nodes:
        for value in reader.all_input_nodes:
            redone = planner.to_redo(value, reader)
            if redone:
                plans.append((reader, value, redone))

    copies: dict[tuple[Node, int], Node] = {}  # The readers of one period share a copy.

    def computed_again(node: Node, redone: set[Node], reader: Node) -> Node:
        if node not in redone:
            return node
        key = node, planner.period[reader]
        if key not in copies:
            operands = {x: computed_again(x, redone, reader) for x in node.all_input_nodes}
            with graph.inserting_before(reader):
                copies[key] = graph.node_copy(node, operands.__getitem__)
        return copies[key]

    for reader, value, redone in plans:
        reader.replace_input_with(value, computed_again(value, redone, reader))
    nodes.remove_unused(graph, [value for _, value, _ in plans])
    if plans:
        context.record(f"{len(copies)} cheap value(s) are computed again, and not stored")
    return graph


def _is_fusible(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_fusible(node.all_input_nodes[0])
    return rules.rule_for(node.target) is not None and EAGER_REASON not in node.meta


class _Choice(NamedTuple):
    """One way for a reader to have a value."""

    traffic: int  # In bytes.
    redone: set[Node]  # What it computes again. If nothing, it loads the value.


class _Planner:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._context = context
        self._written = nodes.written_in(graph)
        self.period: dict[Node, int] = {}  # How many eager operators come before each node.
        eager_so_far = 0
        for node in graph.nodes:
            self.period[node] = eager_so_far
            if is_tensor(node) and node.op == "call_function" and not _is_fusible(node):
                eager_so_far += 1

    def to_redo(self, value: Node, reader: Node) -> set[Node]:
        """What `reader` should compute for itself to have `value`."""
        if self.period[value] == self.period[reader] or not self._is_cheap(value):
            return set()
        if not _is_fusible(reader) or nodes.is_alias(reader):
            return set()
        # With no earlier reader, the fuser puts the value off until this one by itself.
        if not any(self.period[user] < self.period[reader] for user in value.users):
            return set()
        return self._best(value, reader, _DEPTH).redone

    def _is_cheap(self, node: Node) -> bool:
        """Whether any kernel could compute it again, and get the same."""
        is_elementwise = rules.is_listed(node.target, rules.ELEMENTWISE)
        if not (is_elementwise and nodes.is_pure(node) and _is_fusible(node)):
            return False
        if not self._written.isdisjoint([node, *map(storage_root, node.all_input_nodes)]):
            return False
        device = fake_value(node).device
        if not self._context.has_kernels(device):
            return False
        return all(fake_value(x).device == device for x in node.all_input_nodes if is_tensor(x))

    def _best(self, node: Node, reader: Node, depth: int) -> _Choice:
        """The way to have `node` at `reader` that moves least, redoing at most `depth` levels."""
        if not is_tensor(node):
            return _Choice(0, set())
        is_read_later = any(self.period[user] >= self.period[reader] for user in node.users)
        touches_eager = not all(map(_is_fusible, (storage_root(node), *node.users)))
        is_stored_anyway = touches_eager or (is_read_later and depth < _DEPTH)
        size = nodes.bytes_of([node], self._context.shapes)
        store_and_load = 2 * size
        loading = _Choice(size if is_stored_anyway else store_and_load, set())
        if depth == 0 or not self._is_cheap(node):
            return loading

        operands = [self._best(x, reader, depth - 1) for x in node.all_input_nodes]
        traffic = sum(operand.traffic for operand in operands)
        if traffic >= loading.traffic:
            return loading
        return _Choice(traffic, {node}.union(*(operand.redone for operand in operands)))
