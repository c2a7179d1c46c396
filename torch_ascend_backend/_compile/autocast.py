"""Keeps the caller's autocast out of the backward, on a torch that cannot be told to.

torch 2.7 traces the backward in the autocast that the forward was called in. A region where the
model turns autocast off, such as a router in float32, would then get a half-precision gradient.
So the graph is made to enter the caller's autocast itself, and is compiled and run outside it.
Later releases have the setting `backward_pass_autocast`, which retires this module.
"""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch.fx import GraphModule

from .. import _torch_private as private
from .._codegen.program import Compiled
from .._torch_private import layers
from ..fx_passes.graph import modules, nodes


def compile_outside(module: GraphModule, compile_it: Callable[[GraphModule], Compiled]) -> Compiled:
    if private.has_aot_setting("backward_pass_autocast") or not torch.is_grad_enabled():
        return compile_it(module)
    used = {x.device.type for node in module.graph.nodes for x in nodes.tensors_of(node)}
    devices = sorted(filter(_is_in_autocast, used))
    if not devices:
        return compile_it(module)
    entering = _entering_autocast(module, devices)
    with contextlib.ExitStack() as stack:
        for device in devices:
            stack.enter_context(torch.autocast(device, enabled=False))
        compiled = compile_it(entering)

    def run(*args: object) -> Sequence[object]:
        with private.without_autocast():
            return compiled(*args)

    return run


def _is_in_autocast(device: str) -> bool:
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _entering_autocast(module: GraphModule, devices: list[str]) -> GraphModule:
    graph = modules.copy_of(module.graph)
    for device in devices:
        settings = device, torch.get_autocast_dtype(device), True, torch.is_autocast_cache_enabled()
        first_step = next(node for node in graph.nodes if node.op != "placeholder")
        with graph.inserting_before(first_step):
            entered = graph.call_function(layers.ENTER_AUTOCAST, settings)
        with graph.inserting_before(graph.output_node()):
            graph.call_function(layers.EXIT_AUTOCAST, (entered,))
    return modules.rebuilt(module, graph, modules.attributes_of(module))
