"""Compiles each distinct piece of a graph that `repeated_layers` has cut, once.

What is left of such a graph only calls its pieces:

    (x,) = piece_0(tokens, embedding)
    (x,) = piece_1(x, *weights_of_layer_0)
    (x,) = piece_1(x, *weights_of_layer_1)

Dynamo's guards cover the inputs of the whole, but nothing covers a seam. So the pieces are first
run on fake tensors, and each is compiled for exactly the types and strides that those before it
give. Two calls of one piece share a compiled graph only if these agree.
"""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from .._codegen.program import Compiled
from .._torch_private import layers
from ..fx_passes.graph import nodes
from ..fx_passes.pre_autograd.layers.forms import compiled_form
from . import graph_cache

Pieces = Mapping[str, GraphModule]
CompileOne = Callable[[GraphModule, Sequence[object]], Compiled]


class SeamError(Exception):
    """A piece changes one of its inputs, which an earlier piece may have saved."""


class _Call(NamedTuple):
    piece: GraphModule
    inputs: list[object]  # Fake values.
    signature: Hashable  # Equal for the calls that one compiled graph serves.


def compile_pieces(caller: GraphModule, pieces: Pieces, compile_one: CompileOne) -> Compiled:
    calls = _trace_calls(caller.graph, pieces)
    names: dict[Hashable, str] = {}
    with layers.compiling_pieces() as will_get_fakes, graph_cache.storing_any_size():
        for call in calls.values():
            if call.signature not in names:
                name = names[call.signature] = f"compiled_{len(names)}"
                inputs = [layers.fresh_fake(value) for value in call.inputs]
                setattr(caller, name, compile_one(call.piece, inputs))
    targets = {node: names[call.signature] for node, call in calls.items()}
    run = GraphModule(caller, _redirected(caller.graph, targets)).forward
    if not will_get_fakes:
        return run

    def run_unless_fake(*args: object) -> Sequence[object]:
        is_fake = any(map(layers.is_fake, args))
        return caller(*args) if is_fake else run(*args)

    return run_unless_fake


def _redirected(original: Graph, targets: Mapping[Node, str]) -> Graph:
    """A copy in which each of those nodes calls the attribute that is named for it."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    for node in original.nodes:
        if node in targets:
            function = graph.get_attr(targets[node])
            arguments = map_arg(node.args, copies.__getitem__)
            copies[node] = graph.call_method("__call__", (function, *arguments))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    return graph


def _trace_calls(caller: Graph, pieces: Pieces) -> dict[Node, _Call]:
    values: dict[object, Any] = {}
    results: dict[Hashable, tuple[object, ...]] = {}
    calls: dict[Node, _Call] = {}
    for node in caller.nodes:
        if node.op == "placeholder":
            values[node] = nodes.fake_value(node)
        elif node.target is operator.getitem:
            several, position = node.args
            values[node] = values[several][position]
        elif node.op == "call_module":
            piece = pieces[node.target]
            inputs = [values[arg] for arg in node.args]
            signature = (node.target, *map(compiled_form, inputs))
            if signature not in results:
                results[signature] = _fake_results(piece, inputs)
            values[node] = results[signature]
            calls[node] = _Call(piece, inputs, signature)
    return calls


def _fake_results(piece: GraphModule, inputs: list[object]) -> tuple[object, ...]:
    fakes = [_changeable_fake(value) for value in inputs]
    forms_before = [compiled_form(fake) for fake in fakes]
    results = layers.run_on_fakes(piece, fakes)
    forms_after = [compiled_form(fake) for fake in fakes]
    if any(map(layers.was_changed, fakes)) or forms_after != forms_before:
        raise SeamError
    return results


def _changeable_fake(value: object) -> object:
    """A fresh one, but no leaf, since autograd would refuse to change that in place."""
    fake = layers.fresh_fake(value)
    if isinstance(fake, torch.Tensor) and fake.requires_grad:
        return _DependingOn.apply(fake.detach(), fake)
    return fake


class _DependingOn(torch.autograd.Function):
    """Gives `value` a history, and keeps its strides and offset, as `clone` would not."""

    @staticmethod
    def forward(ctx: object, value: torch.Tensor, leaf: torch.Tensor) -> torch.Tensor:
        return value.detach()
