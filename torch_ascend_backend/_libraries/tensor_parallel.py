"""Finds the ranks that share each layer with this one.

Tested with the DTensor of torch 2.13. Megatron and DeepSpeed have only been read.
"""

import contextlib
import sys

import torch.distributed as dist
from torch.fx import GraphModule

from ..fx_passes.graph import match, nodes

_MATMULS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "embedding")
_KEEPERS_OF_GROUPS = ("megatron.core.parallel_state", "deepspeed.utils.groups")


def ranks_in_group(captured: GraphModule) -> set[int]:
    return _of_dtensors(captured) | _of_engines()


def _of_dtensors(captured: GraphModule) -> set[int]:
    """FSDP2's weights are DTensors too, but no longer when they reach a matmul."""
    tensor = sys.modules.get("torch.distributed.tensor")
    if tensor is None:
        return set()
    graphs = (module.graph for module in captured.modules() if isinstance(module, GraphModule))
    matmuls = (node for graph in graphs for node in graph.nodes if match.kind(node) in _MATMULS)
    results = map(nodes.fake_value, matmuls)
    meshes = {x.device_mesh for x in results if isinstance(x, tensor.DTensor)}
    groups = (group for mesh in meshes for group in mesh.get_all_groups())
    return {rank for group in groups for rank in dist.get_process_group_ranks(group)}


def _of_engines() -> set[int]:
    found: set[int] = set()
    for keeper in filter(None, map(sys.modules.get, _KEEPERS_OF_GROUPS)):
        with contextlib.suppress(AssertionError, AttributeError):  # It has made no such group.
            if group := keeper.get_tensor_model_parallel_group():
                found.update(dist.get_process_group_ranks(group))
    return found
