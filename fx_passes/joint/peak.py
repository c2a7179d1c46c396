"""The most memory that a forward and its backward hold at once, beyond their inputs."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Graph, Node

from ..._torch_private import tree_leaves
from ...kernels.ir import ITEM_BYTES, Size
from ...kernels.ir.sizes import product
from ...kernels.schedule.build import Scratch
from ..graph import nodes
from ..graph.nodes import is_alias, shape_of, storage_root, traced
from ..lowering import rules

_BLOCK = 512  # The NPU's allocator pads each tensor, and rounds it up to this.


class Step(NamedTuple):
    forward: Graph
    backward: Graph
    returned: int  # How many of the forward's outputs go to the caller. The rest are saved.
    is_fused: bool = False

    def peak(self, measure: Callable[[Size], int]) -> int:
        """Before fusion this is a guess, since it takes every run of operators for one kernel."""

        def size(node: Node) -> int:
            """Of a kernel, its partial results."""
            sizes = [measure(product(shape_of(x))) * x.itemsize for x in nodes.tensors_of(node)]
            for key in getattr(getattr(node.target, "built", None), "buffers", ()):
                if isinstance(key, Scratch):
                    sizes.append(measure(key.elements) * ITEM_BYTES[key.dtype])
            return sum((own // _BLOCK + 2) * _BLOCK for own in sizes)

        outputs = tree_leaves(self.forward.output_node().args)
        roots = [storage_root(x) if nodes.is_tensor(x) else None for x in outputs]
        returned = {x for x in roots[: self.returned] if x and x.op != "placeholder"}
        # The backward takes what was saved, and then the gradients of the results.
        saved = [x for x in roots[self.returned :] if x]
        inputs = [x for x in self.backward.find_nodes(op="placeholder") if nodes.is_tensor(x)]
        pairs = zip(inputs, saved)
        given = {own: x for own, x in pairs if x.op != "placeholder" and x not in returned}
        held = sum(map(size, [*returned, *inputs[len(saved) :]]))
        in_backward = held + self._most(self.backward, given, size)
        return max(self._most(self.forward, {}, size), in_backward)

    def _most(self, graph: Graph, given: dict[Node, Node], size: Callable[[Node], int]) -> int:
        """`given` says which tensor each input views, if it is freed after its last use."""
        live = {root: size(root) for root in given.values()}
        sources: dict[Node, set[Node]] = {}  # The tensors in memory that a value is made from.
        last_reader: dict[Node, Node] = {}
        for node in graph.nodes:
            read = {own for arg in node.all_input_nodes for own in sources[arg]}
            readers = [x for own in node.users for x in (own.users if is_alias(own) else [own])]
            if is_alias(node):
                sources[node] = sources[node.all_input_nodes[0]]
            elif not self.is_fused and all(rules.rule_for(x.target) for x in (node, *readers)):
                sources[node] = read  # It stays in a kernel.
            else:
                sources[node] = {given.get(node, node)}
            last_reader |= dict.fromkeys([*sources[node], *read], node)
        most = total = sum(live.values())
        for node in graph.nodes:
            if node.op == "call_function" and sources[node] == {node}:
                live[node] = 0 if isinstance(traced(node), list | tuple) else size(node)
                total += live[node]
            # All of an operator's results exist at once, beside its operands.
            items = [x for x in node.users if x.target is operator.getitem and sources[x] == {x}]
            most = max(most, total + sum(map(size, items)))
            for arg in (node, *node.all_input_nodes):
                total -= sum(live.pop(own, 0) for own in sources[arg] if last_reader[own] is node)
        return most
