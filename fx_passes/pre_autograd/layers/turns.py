"""Where a graph may be cut if its weights must get their gradients in a given order.

The backward of the piece after a seam runs first. So every weight that is read before the seam must
have a later turn than every weight that is not. A pass that moves a read can break that: where
`adapters` joins the first matmuls of two adapters, no seam may lie before the second adapter.
"""

import torch
from torch.fx import Graph, Node

from ...._torch_private import layers as marks
from ...graph import match, nodes

# In the `meta` of a weight's placeholder: how many weights get their gradients after it does.
TURNS_LEFT = "ascend_turns_left"


class WeightsRead:
    """Those that have a turn, as far as the graph has been followed."""

    def __init__(self, graph: Graph) -> None:
        self._without_gradient = nodes_without_gradient(graph)
        self._turns_left: set[int] = set()

    def follow(self, node: Node) -> None:
        if node not in self._without_gradient:
            weights = (x for x in node.all_input_nodes if TURNS_LEFT in x.meta)
            self._turns_left.update(weight.meta[TURNS_LEFT] for weight in weights)

    @property
    def allow_a_seam(self) -> bool:
        return self._turns_left.issuperset(range(len(self._turns_left)))


def nodes_without_gradient(graph: Graph) -> set[Node]:
    """Those that detach their operands, or only read them under `no_grad`."""
    found = set()
    has_grad = torch.is_grad_enabled()
    for node in graph.nodes:
        if node.target is marks.SET_GRAD:
            has_grad = bool(node.args[0])
        elif match.kind(node) == "detach" or (not has_grad and _only_reads(node)):
            found.add(node)
    return found


def _only_reads(node: Node) -> bool:
    """A checkpoint's body may turn gradients on again."""
    results = nodes.tensors_of(node)
    is_constant = bool(results) and not any(result.requires_grad for result in results)
    return is_constant and not match.is_in_place(node)
