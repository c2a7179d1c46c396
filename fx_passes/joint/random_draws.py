"""Keeps each random operator to the one draw that eager makes.

The partitioner takes two like calls for one unless it has the operator on a list, and under a
checkpoint it restores the generator only for an operator that is tagged.
"""

from __future__ import annotations

import operator

from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..._torch_private import operators
from ..._torch_private.basics import tree_leaves
from ..graph import nodes
from ..graph.context import Context
from ..npu import quirks

_RECOMPUTED = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def run(joint: Graph, context: Context) -> Graph:
    for node in filter(quirks.draws, joint.nodes):
        operators.never_merge(node.target)
        if node.meta.get("recompute") in _RECOMPUTED and not _can_draw_again(node):
            for own in (node, *(user for user in node.users if user.target is operator.getitem)):
                own.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            context.record(f"kept the results of {nodes.op_name(node)}, since it is random")
    return joint


def _can_draw_again(node: Node) -> bool:
    """Whether the backward would run it from the state that the generator had in the forward."""
    results = tree_leaves(nodes.traced(node))
    on_npu = any(isinstance(x, Tensor) and x.device.type == "npu" for x in results)
    return nodes.is_random(node) and (not on_npu or operators.can_draw_again_on_npu())
