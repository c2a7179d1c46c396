"""Gives checkpoints to a graph that has none, so that a budget has something to give up.

The forward is divided into *stretches*. Only what one hands to the next is saved, and the backward
computes the rest again, unless the budget has kept it (`reusable.py`). The cuts lie where least
is handed on, such as at the residual stream, and there are as many as make this smallest:

    4 * the bytes at all cuts + the bytes inside the largest stretch

Cuts weigh more since a graph may be one layer of many, each of which saves them.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..graph import Context, nodes
from ..graph.nodes import is_tensor, storage_root
from ..lowering import rules
from ..npu import quirks
from .reusable import forward_of, is_costly
from .saved_copies import needs_no_copy

_WEIGHT_OF_A_CUT = 4


class _Cut(NamedTuple):
    position: int  # Of the first operator after it.
    handed_on: int  # Bytes.
    inside_before: int  # About the bytes that the backward needs of all operators before it.


def add_checkpoints(joint: Graph, returned: int, context: Context) -> bool:
    """Tell the partitioner what to compute again. False if the graph was left as it was."""
    forward = forward_of(joint, returned)
    has_checkpoints = any("ac_graph_id" in node.meta for node in forward)
    if has_checkpoints or sum(map(is_costly, forward)) < 2:
        return False
    written = nodes.written_in(joint)
    repeatable = {node for node in forward if _can_repeat(node, written, context)}
    spans = _spans(forward)
    cuts = _best_cuts(_candidates(forward, spans, context))
    saved = set()
    for owner, (made, last_read) in spans.items():
        if any(made < cut <= last_read for cut in cuts):
            saved.add(_maker_of(owner))
    for node in forward:
        if _maker_of(node) in saved:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
        elif _maker_of(node) in repeatable:
            node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)
    return True


def _maker_of(node: Node) -> Node:
    """The operator that gives this result, which may be one of several."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _can_repeat(node: Node, written: set[Node], context: Context) -> bool:
    if not nodes.tensors_of(node) or "recompute" in node.meta or quirks.draws_random_numbers(node):
        return False
    if nodes.is_alias(node):
        return _is_at_hand(storage_root(node), written)
    is_cheap = nodes.is_pure(node) and rules.rule_for(node.target)
    if not is_cheap and not is_costly(node):
        return False
    # An input that eager does not save would be copied, which pays only if it is small.
    roots = map(storage_root, node.all_input_nodes)
    missing = [root for root in roots if not _is_at_hand(root, written)]
    is_small = 2 * nodes.bytes_of(missing, context.shapes) <= _bytes_of_results(node, context)
    return is_small and written.isdisjoint(missing)


def _is_at_hand(root: Node, written: set[Node]) -> bool:
    """Whether the backward may read it with no copy being made."""
    is_input = root.op == "placeholder" and is_tensor(root)
    return root not in written and (not is_input or needs_no_copy(root))


def _bytes_of_results(node: Node, context: Context) -> int:
    return nodes.bytes_of([node, *nodes.items_of(node)], context.shapes)


def _spans(forward: list[Node]) -> dict[Node, tuple[int, int]]:
    """For each tensor that the forward allocates, where it is made and where it is last read."""
    spans: dict[Node, tuple[int, int]] = {}
    for position, node in enumerate(forward):
        if is_tensor(node) and not nodes.is_alias(node):
            spans[node] = position, position
        for owner in map(storage_root, node.all_input_nodes):
            if owner in spans and nodes.tensors_of(node):
                spans[owner] = spans[owner][0], position
    return spans


def _candidates(
    forward: list[Node], spans: dict[Node, tuple[int, int]], context: Context
) -> list[_Cut]:
    """The start, the narrowest place between each two costly operators, and the end."""
    # The bytes that are alive at each place are a running sum of what is made and freed.
    changes = [0] * (len(forward) + 1)
    for owner, (made, last_read) in spans.items():
        size = nodes.bytes_of([owner], context.shapes)
        changes[made + 1] += size
        changes[last_read + 1] -= size
    handed_on = list(itertools.accumulate(changes))

    costly = [position for position, node in enumerate(forward) if is_costly(node)]
    cuts = [_Cut(0, 0, 0)]
    for position, following in itertools.zip_longest(costly, costly[1:]):
        # About as much again is made from each result, as the operand of the next.
        inside = cuts[-1].inside_before + 2 * _bytes_of_results(forward[position], context)
        if following is None:
            cuts.append(_Cut(len(forward), 0, inside))
            continue
        # A cut between an operator and its results would hand on nothing that is counted.
        places = range(following, position, -1)
        whole = [place for place in places if forward[place].target is not operator.getitem]
        narrowest = min(whole, key=handed_on.__getitem__)
        cuts.append(_Cut(narrowest, handed_on[narrowest], inside))
    return cuts


def _best_cuts(candidates: list[_Cut]) -> list[int]:
    """Tries limits on the largest stretch, each a fifth below the one before."""
    steps = itertools.pairwise(candidates)
    smallest = max(after.inside_before - before.inside_before for before, after in steps)
    best_cost = math.inf
    best: Sequence[int] = ()
    limit = candidates[-1].inside_before
    while limit >= max(smallest, 1):
        handed_on, positions = _cheapest_within(candidates, limit)
        if (cost := _WEIGHT_OF_A_CUT * handed_on + limit) < best_cost:
            best_cost = cost
            best = positions
        limit = limit * 4 // 5
    return list(best)


def _cheapest_within(candidates: list[_Cut], limit: int) -> tuple[int, tuple[int, ...]]:
    """The cuts that hand on least, if no stretch may hold more than `limit`: bytes, positions."""
    up_to: list[tuple[int, tuple[int, ...]]] = [(0, ())]  # The answer if the graph ended there.
    first = 0  # The earliest candidate at which the last stretch may start.
    for cut in candidates[1:]:
        while cut.inside_before - candidates[first].inside_before > limit:
            first += 1
        handed_on, positions = min(up_to[first:])
        up_to.append((handed_on + cut.handed_on, (*positions, cut.position)))
    return up_to[-1]
