"""Splits the joint graph into a forward and a backward.

torch's min-cut partitioner saves the fewest bytes from which cheap operators can give the rest. A
node's `recompute` note overrides it. Checkpoints set that note, and so do the head, random
operators and a memory budget (`stretches.py`).
"""

import math
from collections.abc import Mapping
from typing import Any

from functorch.compile import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule
from torch.utils.checkpoint import CheckpointPolicy

from ..._torch_private import aot_settings, checkpoints, operators
from ..graph import Context, modules, nodes
from ..npu import quirks
from . import reusable, saved_copies, stretches

Halves = tuple[GraphModule, GraphModule]

_RECOMPUTED = (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)
# Checkpoints are added only if the graph then saves less than this share of what it did.
_WORTH_CHECKPOINTS = 0.75


def partition(
    joint: GraphModule, context: Context, inputs: object, settings: Mapping[str, Any]
) -> Halves:
    """`inputs` and `settings` are what AOTAutograd gives torch's partitioner."""
    returned = settings["num_fwd_outputs"]
    _pin_random_draws(joint.graph, context)
    saved_copies.mark_trained_inputs(joint.graph)
    settings = _charging_for_copies(joint.graph, settings)

    def split(module: GraphModule) -> Halves:
        # torch 2.7 compares the checkpoint numbers of all that is recomputed, and we give none.
        for node in module.graph.nodes:
            if "recompute" in node.meta:
                node.meta.setdefault("ac_graph_id", math.nan)
        # To meet a budget of its own the partitioner would draw a dropout mask again.
        is_random = any(map(quirks.draws_random_numbers, module.graph.nodes))
        config = {"activation_memory_budget": 1.0} if is_random else {}
        with aot_settings(**config):
            forward, backward = min_cut_rematerialization_partition(module, inputs, **settings)
        saved_copies.copy_changeable(forward, returned)
        return forward, backward

    if context.options.activation_memory is None:
        return split(joint)
    checkpointed = modules.rebuilt(joint, modules.copy_of(joint.graph), context.attributes)
    halves = split(joint)
    may_add = not checkpoints.is_inside_any()
    if may_add and stretches.add_checkpoints(checkpointed.graph, returned, context):
        with_checkpoints = split(checkpointed)
        limit = _WORTH_CHECKPOINTS * _saved_bytes(halves, returned, context)
        if _saved_bytes(with_checkpoints, returned, context) < limit:
            halves = with_checkpoints
    reusable.note_what_is_repeated(halves[0].graph, halves[1].graph, context)
    return halves


def _saved_bytes(halves: Halves, returned: int, context: Context) -> int:
    """What the forward saves for the backward, not counting its inputs."""
    saved = nodes.argument(halves[0].graph.output_node(), 0)[returned:]
    owners = set(map(nodes.storage_root, saved))
    return nodes.bytes_of((x for x in owners if x.op != "placeholder"), context.shapes)


def _charging_for_copies(joint: Graph, settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The partitioner saves a parameter or a buffer for free, but not if it must be copied."""
    name = "static_lifetime_input_indices"
    if not settings.get(name):
        return settings
    inputs = joint.find_nodes(op="placeholder")
    free = [position for position in settings[name] if saved_copies.needs_no_copy(inputs[position])]
    return {**settings, name: free}


def _pin_random_draws(joint: Graph, context: Context) -> None:
    """Keeps each random operator to the one draw that eager makes.

    The partitioner takes two like calls for one unless it has the operator on a list, and under a
    checkpoint it restores the generator only for an operator that is tagged.
    """
    for node in filter(quirks.draws_random_numbers, joint.nodes):
        operators.never_merge(node.target)
        can_restore = not nodes.is_on_npu(node) or operators.can_draw_again_on_npu()
        draws_the_same_again = nodes.is_random(node) and can_restore
        if node.meta.get("recompute") in _RECOMPUTED and not draws_the_same_again:
            for result in (node, *nodes.items_of(node)):
                result.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            context.record(f"kept the results of {nodes.op_name(node)}, since it is random")
