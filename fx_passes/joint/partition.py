"""Splits the joint graph into a forward and a backward."""

from __future__ import annotations

from collections.abc import Sequence

from functorch.compile import min_cut_rematerialization_partition
from torch.fx import GraphModule

from ... import _torch_private as private
from ..graph.context import Context
from ..npu import quirks


def partition(
    joint: GraphModule, inputs: Sequence[object], context: Context, **settings: object
) -> tuple[GraphModule, GraphModule]:
    # To meet a memory budget the partitioner would draw a dropout mask again in the backward.
    is_random = any(map(quirks.draws, joint.graph.nodes))
    with private.aot_settings(**({"activation_memory_budget": 1.0} if is_random else {})):
        return min_cut_rematerialization_partition(joint, inputs, **settings)  # type: ignore[arg-type]
