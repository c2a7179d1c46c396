"""Compiles each distinct piece of a graph that `repeated_layers` has cut, once."""

import operator
from collections.abc import Callable, Hashable

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ._codegen.program import Compiled
from ._torch_private import layers
from .fx_passes.graph import nodes
from .fx_passes.pre_autograd.repeated_layers import compiled_form


class SeamError(Exception):
    """A piece changes one of its inputs, which an earlier piece may have saved."""


def compile_pieces(caller: GraphModule, compile_one: Callable[..., Compiled]) -> Compiled:
    """No guard covers a seam, so a piece is compiled for what running those before it gives."""
    calls = _calls_of(caller)
    graph, copies = Graph(), dict[Node, Node]()
    compiled: dict[Hashable, Compiled] = {}
    with layers.compiling_pieces() as will_get_fakes:
        for node in caller.graph.nodes:
            if node in calls:
                key, inputs = calls[node]
                if key not in compiled:
                    piece = caller.get_submodule(node.target)
                    compiled[key] = compile_one(piece, [*map(layers.fresh_fake, inputs)])
                    setattr(caller, f"compiled_{len(compiled) - 1}", compiled[key])
                function = graph.get_attr(f"compiled_{list(compiled).index(key)}")
                arguments = map_arg(node.args, copies.__getitem__)
                copies[node] = graph.call_method("__call__", (function, *arguments))
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)
    run = GraphModule(caller, graph).forward
    if will_get_fakes:
        return lambda *args: (caller if any(map(layers.is_fake, args)) else run)(*args)
    return run


def _calls_of(caller: GraphModule) -> dict[Node, tuple[Hashable, list[object]]]:
    """For each call, a key that is equal where one compiled graph serves, and its inputs."""
    values: dict[Node, object] = {}
    results: dict[Hashable, tuple[object, ...]] = {}
    calls: dict[Node, tuple[Hashable, list[object]]] = {}
    for node in caller.graph.nodes:
        if node.op == "placeholder":
            values[node] = nodes.traced(node)
        elif node.target is operator.getitem:
            values[node] = results[calls[node.args[0]][0]][node.args[1]]
        elif node.op == "call_module":
            inputs = [values[arg] for arg in node.args]
            key = (node.target, *map(compiled_form, inputs))
            calls[node] = key, inputs
            if key not in results:
                results[key] = _results_of(getattr(caller, node.target), inputs)
    return calls


def _results_of(piece: GraphModule, inputs: list[object]) -> tuple[object, ...]:
    fakes = map(layers.fresh_fake, inputs)  # Leaves, which autograd refuses to change in place.
    fresh = [_Identity.apply(x.detach(), x) if getattr(x, "requires_grad", 0) else x for x in fakes]
    before = [*map(compiled_form, fresh)]
    results = layers.run_on_fakes(piece, fresh)
    if any(map(layers.was_changed, fresh)) or [*map(compiled_form, fresh)] != before:
        raise SeamError
    return results


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, value: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
        return value.detach()
