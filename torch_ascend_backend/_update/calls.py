"""The calls that stand in Dynamo's graph for clipping and for a step, and how such a graph runs.

They read gradients and state that the graph does not know of, so nothing may be moved across them.
The graph is cut at each, and the parts between are compiled on their own:

    norm = clip_grad_norm(weights, 1.0, 2.0)    # These two are neighbours, so they become one
    step(optimizer)                             # call, and share a kernel.
    average.lerp_(weight, 0.01)                 # A part.
"""

import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.passes.split_module import split_module
from torch.optim import Optimizer

from .._codegen.program import Compiled
from ..fx_passes.graph.context import Options
from ..fx_passes.graph.nodes import fake_value
from .update import Update

# By `id`. A graph can hold a number but no optimizer, and Dynamo guards the object's identity.
optimizers: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


def step(optimizer_id: int) -> None:
    """Dynamo runs only this, as it traces."""


def clip_grad_norm(parameters: list[Tensor], max_norm: float, order: float) -> Tensor:
    """Dynamo runs only this, as it traces: the result has the type that the norm will have."""
    dtype = functools.reduce(torch.promote_types, {parameter.dtype for parameter in parameters})
    return parameters[0].detach().new_empty((), dtype=dtype.to_real())


def are_in(module: GraphModule) -> bool:
    return any(map(_is_call, module.graph.nodes))


def _is_call(node: Node) -> bool:
    return node.target is step or node.target is clip_grad_norm


def compile_around(captured: GraphModule, options: Options) -> Compiled:
    module = _cut(captured)
    update = Update(options)
    for name in [str(node.target) for node in module.graph.nodes if node.op == "call_module"]:
        part = module.get_submodule(name)
        assert isinstance(part, GraphModule)
        if calls := [node for node in part.graph.nodes if _is_call(node)]:
            _bind(calls, update)
            part.recompile()
        elif any(map(_computes, part.graph.nodes)):
            # Traced again at its first call, with the real norm and in the real modes.
            settings = dataclasses.asdict(options)
            forward = GraphModule(part, part.graph).forward  # Not lazily, under Dynamo's eyes.
            delattr(module, name)
            setattr(module, name, torch.compile(forward, backend="ascend", options=settings))
    return module.forward


def _computes(node: Node) -> bool:
    """Whether it does more than switch a mode or tell the profiler."""
    if not node.op.startswith("call"):
        return False
    return any(isinstance(fake_value(x), Tensor) for x in (node, *node.all_input_nodes))


def _cut(captured: GraphModule) -> GraphModule:
    """A module that calls one part after the other. No part has both calls and other work."""
    numbers: dict[Node, int] = {}
    number = 0
    is_in_calls = False
    for node in captured.graph.nodes:
        if _is_call(node) or _computes(node):
            if _is_call(node) != is_in_calls:
                number += 1
            is_in_calls = _is_call(node)
        numbers[node] = number
    return split_module(captured, captured, numbers.__getitem__, keep_original_order=True)


def _bind(calls: list[Node], update: Update) -> None:
    """Point each call at what really does its work. FX cannot print a call of a bound method."""

    def run_step(optimizer_id: int) -> None:
        update.step(optimizers[optimizer_id])

    def measure(*args: Any) -> Tensor:
        return update.measure(*args)

    def clip(*args: Any) -> Tensor:
        return update.clip_grad_norm_(*args)

    for call, following in zip(calls, [*calls[1:], None]):
        if call.target is step:
            call.target = run_step
        else:
            call.target = measure if following and following.target is step else clip
