"""Joins a long concat or stack in two steps, so that one kernel computes many of its pieces.

A concat of 200 computed pieces is too large for one kernel, so each piece would be a launch of its
own. As a concat of three concats, it is three kernels and one eager copy.
"""

from collections.abc import Sequence
from itertools import pairwise

from torch.fx import Graph, Node

from ..._common.notices import Cause
from ...kernels.ir.sizes import ceil_div
from ..graph import EAGER_REASON, Context, leave_in_eager, nodes
from ..graph.builder import Builder
from ..graph.nodes import aten, fake_value, is_tensor
from ..lowering import rules

_FEW = 12  # Pieces. Up to here, a second pass over memory costs more than the launches saved.
# A little under what one kernel may hold and read.
_MOST_OPERATORS = 88
_MOST_TENSORS = 60


def run(graph: Graph, context: Context) -> Graph:
    for join in (aten.cat.default, aten.stack.default):
        for node in graph.find_nodes(op="call_function", target=join):
            if len(node.args[0]) > _FEW and EAGER_REASON not in node.meta and is_tensor(node):
                _split(node, context)
    return graph


def _split(node: Node, context: Context) -> None:
    pieces = nodes.argument(node, 0)
    needs = [_needs(piece) for piece in pieces]
    operators = sum(operators for operators, _ in needs)
    tensors = sum(tensors for _, tensors in needs)
    count = max(ceil_div(operators, _MOST_OPERATORS), ceil_div(tensors, _MOST_TENSORS))
    if count < 2:
        return
    leave_in_eager(node, "it joins more pieces than one kernel can", Cause.LIBRARY)
    # Parts pay only if each has several pieces, and the pieces take some computing.
    pays = 2 * count <= len(pieces) <= 2 * operators
    if not pays or not _are_alike(pieces, node):
        return

    build = Builder(node)
    dim = nodes.argument(node, 1, "dim", 0) % fake_value(node).dim()
    edges = [len(pieces) * part // count for part in range(count + 1)]
    runs = [list(pieces[start:end]) for start, end in pairwise(edges)]
    parts = [build(node.target, run, dim) for run in runs]
    context.record(f"{len(pieces)} pieces are joined in {count} parts")
    node.target = aten.cat.default
    node.args = (parts, dim)
    node.kwargs = {}


def _needs(piece: Node) -> tuple[int, int]:
    """About how many operators serve this piece alone, and how many tensors those read."""
    operators = 0
    tensors = 0
    found = [piece]
    for node in found:  # The list grows as it is walked.
        is_fusible = rules.rule_for(node.target) and EAGER_REASON not in node.meta
        if not is_fusible or len(node.users) > 2 or operators >= _MOST_OPERATORS:
            tensors += 1
            continue
        if not nodes.is_alias(node):
            operators += 1
        found += [arg for arg in node.all_input_nodes if is_tensor(arg) and arg not in found]
    return operators, tensors


def _are_alike(pieces: Sequence[Node], whole: Node) -> bool:
    """Otherwise a part could be promoted to another type, or consist only of empty vectors."""
    result = fake_value(whole)
    rank = result.dim() - 1 if whole.target is aten.stack.default else result.dim()
    return all(x.dtype == result.dtype and x.dim() == rank for x in map(fake_value, pieces))
