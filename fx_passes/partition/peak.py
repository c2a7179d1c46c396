"""The most memory that a forward and its backward hold at once, beyond their inputs.

Each graph is walked in order, as the generated function runs it: a tensor is allocated by the node
that makes it, and freed after the last node that reads it or a view of it. The backward starts with
what the forward saved, and all the while the caller holds the results and their gradients.
"""

import operator
from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph, Node

from ..._torch_private import tree_leaves
from ...kernels.ir import ITEM_BYTES, Size
from ...kernels.ir.sizes import product
from ...kernels.schedule.build import Scratch
from ..graph import nodes
from ..graph.nodes import fake_value, is_alias, is_tensor, shape_of, storage_root
from ..lowering import rules

Measure = Callable[[Size], int]  # Gives a symbolic size a value.

_BLOCK = 512  # The NPU's allocator pads each tensor, and rounds it up to this.


class StepGraphs(NamedTuple):
    forward: Graph
    backward: Graph
    returned: int  # How many of the forward's outputs go to the caller. The rest are saved.
    is_fused: bool = False

    def peak(self, measure: Measure) -> int:
        """Before fusion this is a guess, since it takes every run of operators for one kernel."""
        outputs = tree_leaves(self.forward.output_node().args)
        results = {storage_root(x) for x in outputs[: self.returned] if is_tensor(x)}
        saved = [storage_root(x) for x in outputs[self.returned :] if is_tensor(x)]
        # The backward takes what was saved, and then the gradients of the results.
        inputs = [x for x in self.backward.find_nodes(op="placeholder") if is_tensor(x)]
        gradients = inputs[len(saved) :]
        freed = {
            given: owner
            for given, owner in zip(inputs, saved)
            if owner.op != "placeholder" and owner not in results
        }
        new_results = [x for x in results if x.op != "placeholder"]
        held = sum(_bytes_of(x, measure) for x in (*new_results, *gradients))
        in_forward = self._peak_of(self.forward, {}, measure)
        in_backward = held + self._peak_of(self.backward, freed, measure)
        return max(in_forward, in_backward)

    def _peak_of(self, graph: Graph, freed: dict[Node, Node], measure: Measure) -> int:
        """`freed` has the inputs that go after their last use, each with its memory's owner."""
        owners, last_reader = self._lifetimes(graph, freed)

        def is_stored(node: Node) -> bool:
            return node.op == "call_function" and owners[node] == {node}

        live = {owner: _bytes_of(owner, measure) for owner in freed.values()}
        total = sum(live.values())
        peak = total
        for node in graph.nodes:
            if is_stored(node):
                has_items = isinstance(fake_value(node), list | tuple)  # They are counted instead.
                live[node] = 0 if has_items else _bytes_of(node, measure)
                total += live[node]
            # All of an operator's results exist at once, beside its operands.
            items = [x for x in node.users if x.target is operator.getitem and is_stored(x)]
            peak = max(peak, total + sum(_bytes_of(item, measure) for item in items))
            for value in (node, *node.all_input_nodes):
                for owner in owners[value]:
                    if last_reader[owner] is node:
                        total -= live.pop(owner, 0)
        return peak

    def _lifetimes(
        self, graph: Graph, freed: dict[Node, Node]
    ) -> tuple[dict[Node, set[Node]], dict[Node, Node]]:
        """The tensors in memory that each value needs, and the last node to need each of those."""
        owners: dict[Node, set[Node]] = {}
        last_reader: dict[Node, Node] = {}
        for node in graph.nodes:
            read = {owner for operand in node.all_input_nodes for owner in owners[operand]}
            if is_alias(node):
                owners[node] = owners[node.all_input_nodes[0]]
            elif not self.is_fused and _stays_in_a_kernel(node):
                owners[node] = read
            else:
                owners[node] = {freed.get(node, node)}
            last_reader |= dict.fromkeys([*owners[node], *read], node)
        return owners, last_reader


def _stays_in_a_kernel(node: Node) -> bool:
    readers = [x for user in node.users for x in (user.users if is_alias(user) else [user])]
    return all(rules.rule_for(x.target) for x in (node, *readers))


def _bytes_of(node: Node, measure: Measure) -> int:
    """Those of its results and, for a kernel, of its partial results."""
    sizes = [measure(product(shape_of(x))) * x.itemsize for x in nodes.tensors_of(node)]
    built = getattr(node.target, "built", None)
    for buffer in built.buffers if built else ():
        if isinstance(buffer, Scratch):
            sizes.append(measure(buffer.elements) * ITEM_BYTES[buffer.dtype])
    return sum((size // _BLOCK + 2) * _BLOCK for size in sizes)
