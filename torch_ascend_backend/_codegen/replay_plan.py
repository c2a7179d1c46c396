"""Decides, from the graph alone, whether a replay of its launches would do all that it does."""

import operator
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node

from .._torch_private import OpOverload, returned_count
from ..fx_passes.fusion.groups import FusedCall, written_by
from ..fx_passes.graph import nodes
from ..fx_passes.graph.nodes import aten
from ..fx_passes.npu import quirks
from .program import ReplayPlan

# Their operators do nothing on an NPU but launch kernels.
_DEVICE_NAMESPACES = ("aten", "prims", "npu", "ascend")
_TRANSFERS = (aten._to_copy, aten.copy, aten.copy_)
# Their offset counts from the start of the storage, which a replay's copy of an input moves.
_ABSOLUTE_VIEWS = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)
# The values of CPU inputs tell one capture from another, so they are read at every call.
_MOST_HOST_VALUES = 16


def plan_replay(graph: Graph, phase: str) -> ReplayPlan | None:
    """None if no tensor of the graph is on an NPU."""
    tensors = (x for node in graph.nodes for x in nodes.tensors_of(node))
    devices = {x.device for x in tensors if x.device.type == "npu"}
    if not devices:
        return None

    written = {nodes.storage_root(x) for node in graph.nodes for x in written_by(node)}
    inputs = graph.find_nodes(op="placeholder")
    obstacles = ["it uses more than one NPU" if len(devices) > 1 else None]
    obstacles += [_input_obstacle(node, node in written) for node in inputs]
    obstacles += [_obstacle(node) for node in graph.nodes]
    outputs = len(nodes.argument(graph.output_node(), 0))
    return ReplayPlan(
        device=min(devices, key=str),
        obstacle=_first(obstacles),
        mutated=[position for position, node in enumerate(inputs) if node in written],
        returned=returned_count(outputs) if phase == "forward" else outputs,
    )


def _first(obstacles: Iterable[str | None]) -> str | None:
    return next(filter(None, obstacles), None)


def _input_obstacle(node: Node, is_written: bool) -> str | None:
    """Why a graph with this input cannot be captured, if so."""
    value = nodes.fake_value(node)
    if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool | None):
        return None
    if not nodes.is_tensor(node):
        return "one of its inputs is neither a number nor a plain tensor"
    if value.device.type == "npu":
        return None
    if is_written:
        return "it changes a tensor on the CPU"
    is_small = isinstance(value.numel(), int) and value.numel() <= _MOST_HOST_VALUES
    return None if is_small else "it reads a tensor on the CPU"


def _obstacle(node: Node) -> str | None:
    """Why a graph with this node cannot be captured, if so."""
    if not node.op.startswith("call") or node.target is operator.getitem:
        return None
    if isinstance(node.target, FusedCall):
        return _kernel_obstacle(node.target)

    name = nodes.op_name(node)
    operands = [x for arg in node.all_input_nodes for x in nodes.tensors_of(arg)]
    results = nodes.tensors_of(node)
    if not isinstance(node.target, OpOverload):
        return f"{name} runs Python code" if operands or results else None
    if node.target.namespace not in _DEVICE_NAMESPACES:
        return f"{name} may do more than launch kernels, which is all that a replay repeats"

    reads_npu = any(not x.is_cpu for x in operands)
    writes_npu = any(not x.is_cpu for x in results)
    reads_values = torch.Tag.data_dependent_output in node.target.tags or name == "aten.nonzero"
    if reads_npu and (node.meta.get("unbacked_bindings") or reads_values):
        return f"{name} makes the host wait for a value from the device"
    if nodes.is_random(node) and not writes_npu:
        return f"{name} draws random numbers on the CPU"
    if nodes.packet_of(node) in _TRANSFERS and len({x.device for x in operands + results}) > 1:
        return "it copies between the CPU and the NPU"
    reads_host = any(x.is_cpu and x.dim() for x in operands)
    if writes_npu and reads_host and not quirks.of(node).takes_host_tensors:
        return f"{name} reads a tensor on the CPU"
    if nodes.packet_of(node) in _ABSOLUTE_VIEWS:
        is_input = nodes.storage_root(node.all_input_nodes[0]).op == "placeholder"
        return f"{name} depends on where an input lies in its storage" if is_input else None
    if quirks.leaves_a_stream_waiting(node):
        return f"{name} leaves a second stream waiting, unless it is given sync=True"
    # Captured, attention leaves its seed on the device, where only a captured gradient can read it.
    if quirks.needs_seed_on_host(node):
        return f"{name} keeps its dropout seed on the host"
    return None


def _kernel_obstacle(call: FusedCall) -> str | None:
    if call.table:
        return "it copies a table of addresses to the NPU"
    views = [node for node in call.original.nodes if nodes.packet_of(node) in _ABSOLUTE_VIEWS]
    return _first(map(_obstacle, views))
