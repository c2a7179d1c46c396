"""Cuts Dynamo's graph into pieces that compile alone, and shares those that are alike."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from ... import _torch_private as private
from ..._torch_private import layers as marks
from ..._torch_private.basics import tree_leaves
from ..graph import modules, nodes
from ..graph.context import Context

_NUMBERS = (torch.SymInt, torch.SymBool, int, float)


def is_work(node: Node) -> bool:
    """The rest is copied into each piece that needs it, or does nothing."""
    return node.op.startswith("call") and node.target not in (*marks.MODES, marks.LOG_USAGE)


def can_cut(graph: Graph) -> bool:
    """Not if an input changes, a size or a float is found as it runs, or unknown state is set."""
    for node in graph.nodes:
        values = tree_leaves(nodes.traced(node))
        if node.op == "call_module" or node.meta.get("unbacked_bindings"):
            return False
        if not all(map(marks.is_plain, values)):
            return False
        if node.op == "placeholder" and any(map(marks.was_changed, values)):
            return False
        makes_tensor = any(isinstance(value, torch.Tensor) for value in values)
        if is_work(node) and not node.all_input_nodes and not makes_tensor:
            return False
    return True


def form_of(part: Iterable[Node], context: Context) -> Hashable:
    """Equal for two lists of nodes if they compute the same from like inputs."""
    return _form(part, context.attributes)


def _form(part: Iterable[Node], attributes: Mapping[str, object]) -> Hashable:
    names: dict[Node, int] = {}
    steps: list[Hashable] = []

    def spelled(value: object) -> Hashable:
        if isinstance(value, list | tuple):
            return type(value), *map(spelled, value)
        if isinstance(value, dict):
            return dict, *map(spelled, value.items())
        if isinstance(value, slice):
            return slice, spelled((value.start, value.stop, value.step))
        if not isinstance(value, Node):
            is_literal = isinstance(value, (*_NUMBERS, str, torch.dtype, torch.device))
            return (type(value).__name__, repr(value)) if is_literal else id(value)
        if value not in names:
            names[value] = len(names)
            steps.append(_attribute(value) if value.op == "get_attr" else layout_of(value))
        return names[value]

    def _attribute(node: Node) -> Hashable:
        if isinstance(body := attributes[str(node.target)], GraphModule):
            return _form(body.graph.nodes, modules.attributes_of(body)), marks.notes_on(body)
        return id(body)

    for node in part:
        if node.op in ("placeholder", "get_attr"):
            spelled(node)
        elif node.target is not marks.LOG_USAGE:
            notes = nodes.source_line(node), marks.notes_on(node)
            steps.append((node.op, node.target, spelled(node.args), spelled(node.kwargs), notes))
            names[node] = len(names)
    return tuple(steps)


def layout_of(node: object) -> Hashable:
    """All that compiling may assume of a value."""
    if not isinstance(value := nodes.traced(node), torch.Tensor):
        return nodes.size_of(value) if isinstance(value, torch.SymInt) else str(type(value))
    sizes = nodes.shape_of(value), nodes.strides_of(value), nodes.offset_of(value)
    return sizes, value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg()


def cut(graph: Graph, parts: Sequence[list[Node]], context: Context) -> Graph | None:
    """A graph that only calls a module for each part. None if more than tensors cross a seam."""
    caller = Graph()
    values = {node: caller.node_copy(node) for node in graph.find_nodes(op="placeholder")}
    private.copy_graph_marks(graph, caller, values)
    # Every piece gets every symbol, so that it can work out any size.
    symbols = [node for node in values if isinstance(nodes.traced(node), torch.SymInt)]
    shared: dict[Hashable, str] = {}
    modes = _Modes()
    for part in parts:
        piece, inputs, results = _piece(_with_modes(part, part is parts[-1]), symbols, modes)
        if not all(isinstance(nodes.traced(x), torch.Tensor | torch.SymInt) for x in results):
            return None
        name = shared.setdefault(form_of(piece.nodes, context), f"piece_{len(shared)}")
        if name not in context.attributes:
            context.attributes[name] = private.lazy_graph_module(context.attributes, piece)
        call = caller.call_module(name, tuple(values[node] for node in inputs))
        for position, result in enumerate(results):
            values[result] = caller.call_function(operator.getitem, (call, position))
            values[result].meta.update(result.meta)
    if modes.open or modes.has_grad != torch.is_grad_enabled():
        return None
    for node in graph.output_node().all_input_nodes:
        values[node] = values.get(node) or caller.node_copy(node)
    caller.node_copy(graph.output_node(), values.__getitem__)
    return caller


def _with_modes(part: list[Node], is_last: bool) -> list[Node]:
    """`part`, with the changes of autocast and grad mode that come before each of its nodes."""
    found, node = [], part[-1]
    while is_last and node.next.op != "output":
        node = node.next
    while node.op != "root" and (node >= part[0] or not is_work(node)):
        if is_work(node) or node.target in marks.MODES:
            found.append(node)
        node = node.prev
    return found[::-1]


class _Modes:
    """Autocast and grad mode at a seam. Each piece sets them, and puts them back."""

    def __init__(self) -> None:
        self.open: list[Node] = []
        self.has_grad = torch.is_grad_enabled()

    def follow(self, node: Node) -> None:
        if node.target is marks.ENTER_AUTOCAST:
            self.open.append(node)
        elif node.target is marks.EXIT_AUTOCAST:
            self.open.remove(node.all_input_nodes[0])
        elif node.target is marks.SET_GRAD:
            self.has_grad = bool(node.args[0])


def _piece(
    part: list[Node], symbols: list[Node], modes: _Modes
) -> tuple[Graph, list[Node], list[Node]]:
    """The part as a graph, and the outer nodes that are its inputs and its results."""
    graph, inside = Graph(), {*part, *modes.open}
    read = dict.fromkeys([*symbols, *(x for n in part for x in n.all_input_nodes)])
    inputs = [node for node in read if node not in inside and node.op != "get_attr"]
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in inputs:
        copies[node].meta["example_value"] = nodes.traced(node)
    if modes.has_grad != torch.is_grad_enabled():
        graph.call_function(marks.SET_GRAD, (modes.has_grad,))
    for node in [*(node for node in read if node.op == "get_attr"), *modes.open]:
        copies[node] = graph.node_copy(node)
    for node in part:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        modes.follow(node)
    for node in reversed(modes.open):
        graph.call_function(marks.EXIT_AUTOCAST, (copies[node],))
    if modes.has_grad != torch.is_grad_enabled():
        graph.call_function(marks.SET_GRAD, (not modes.has_grad,))
    results = [node for node in part if is_work(node) and not inside.issuperset(node.users)]
    graph.output(tuple(copies[node] for node in results))
    return graph, inputs, results
