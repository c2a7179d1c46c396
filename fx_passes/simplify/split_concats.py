"""Joins a long concat or stack in two steps, so that one kernel computes many of its pieces."""

from collections.abc import Sequence
from itertools import pairwise

from torch.fx import Graph, Node

from ...kernels.notices import Cause
from ..graph import EAGER_REASON, Context, leave_in_eager, nodes
from ..graph.builder import Builder
from ..graph.nodes import aten, is_tensor, traced
from ..lowering import rules

_FEW = 12  # Pieces. Up to here, a second pass over memory costs more than the launches saved.
_OPERATORS, _TENSORS = 88, 60  # A little under what one kernel may hold and read.


def run(graph: Graph, context: Context) -> Graph:
    for join in (aten.cat.default, aten.stack.default):
        for node in graph.find_nodes(op="call_function", target=join):
            pieces = node.args[0]
            if len(pieces) <= _FEW or EAGER_REASON in node.meta or not is_tensor(node):
                continue
            operators, tensors = map(sum, zip(*map(_needs, pieces)))
            count = max(-(-operators // _OPERATORS), -(-tensors // _TENSORS))
            if count < 2:
                continue
            leave_in_eager(node, "it joins more pieces than one kernel can", Cause.LIBRARY)
            if 2 * count <= len(pieces) <= 2 * operators and _are_alike(pieces, node):
                dim = nodes.argument(node, 1, "dim", 0) % traced(node).dim()
                edges = [len(pieces) * n // count for n in range(count + 1)]
                parts = [Builder(node)(join, list(pieces[a:b]), dim) for a, b in pairwise(edges)]
                context.record(f"{len(pieces)} pieces are joined in {count} parts")
                node.target, node.args, node.kwargs = aten.cat.default, (parts, dim), {}
    return graph


def _needs(piece: Node) -> tuple[int, int]:
    """About how many operators serve this piece alone, and how many tensors those read."""
    found, operators, tensors = [piece], 0, 0
    for node in found:
        is_own = len(node.users) <= 2 and rules.rule_for(node.target) and operators < _OPERATORS
        if is_own and EAGER_REASON not in node.meta:
            operators += not nodes.is_alias(node)
            found += [arg for arg in node.all_input_nodes if is_tensor(arg) and arg not in found]
        else:
            tensors += 1
    return operators, tensors


def _are_alike(pieces: Sequence[Node], whole: Node) -> bool:
    """Otherwise a part could be promoted to another type, or consist only of empty vectors."""
    rank = traced(whole).dim() - (whole.target is aten.stack.default)
    return all((traced(x).dtype, traced(x).dim()) == (traced(whole).dtype, rank) for x in pieces)
