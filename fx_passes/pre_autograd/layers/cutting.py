"""Cuts Dynamo's graph into pieces that compile alone, and shares those that are alike.

A piece takes what its nodes read from outside, and gives what later nodes read of it. Autocast and
grad mode may span a seam, so each piece sets them as they were there, and then puts them back.
"""

import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from ...._torch_private import copy_graph_marks, layers as marks, lazy_graph_module, tree_leaves
from ...graph import Context, nodes
from .forms import form_of


class _Piece(NamedTuple):
    graph: Graph
    inputs: list[Node]  # These, and the results, are nodes of the graph that is being cut.
    results: list[Node]


def is_work(node: Node) -> bool:
    """The rest is copied into each piece that needs it, or does nothing."""
    return node.op.startswith("call") and node.target not in (*marks.MODES, marks.LOG_USAGE)


def can_cut(graph: Graph) -> bool:
    return not any(map(_needs_the_whole_graph, graph.nodes))


def _needs_the_whole_graph(node: Node) -> bool:
    if node.op == "call_module":
        return True
    if node.meta.get("unbacked_bindings"):  # A size that depends on data.
        return True
    values = tree_leaves(nodes.fake_value(node))
    if not all(map(marks.is_plain, values)):
        return True
    if node.op == "placeholder":
        # The first weight in a buffer may seem changed. If it really is, compiling its piece shows.
        is_weight = isinstance(nodes.fake_value(node), torch.nn.Parameter)
        return not is_weight and any(map(marks.was_changed, values))
    # A call that reads no node and gives no tensor sets some state that we do not follow.
    return is_work(node) and not node.all_input_nodes and not nodes.tensors_of(node)


def cut(graph: Graph, parts: Sequence[list[Node]], context: Context) -> Graph | None:
    """A graph that only calls a module for each part. None if more than tensors cross a seam."""
    caller = Graph()
    values = {node: caller.node_copy(node) for node in graph.find_nodes(op="placeholder")}
    copy_graph_marks(graph, caller, values)
    # Every piece gets every symbol, so that it can work out any size.
    symbols = [node for node in values if isinstance(nodes.fake_value(node), torch.SymInt)]
    names: dict[Hashable, str] = {}
    modes = _Modes()
    for part in parts:
        piece = _piece_of(_with_modes(part, is_last=part is parts[-1]), symbols, modes)
        results = map(nodes.fake_value, piece.results)
        if not all(isinstance(value, torch.Tensor | torch.SymInt) for value in results):
            return None
        form = form_of(piece.graph.nodes, context.attributes)
        if form not in names:
            names[form] = f"piece_{len(names)}"
            context.attributes[names[form]] = lazy_graph_module(context.attributes, piece.graph)
        call = caller.call_module(names[form], tuple(values[node] for node in piece.inputs))
        for position, result in enumerate(piece.results):
            values[result] = caller.call_function(operator.getitem, (call, position))
            values[result].meta.update(result.meta)
    if modes.autocasts or modes.has_grad != torch.is_grad_enabled():
        return None  # The graph leaves a mode changed, which no piece may.
    for node in graph.output_node().all_input_nodes:
        if node not in values:  # A constant.
            values[node] = caller.node_copy(node)
    caller.node_copy(graph.output_node(), values.__getitem__)
    return caller


def _with_modes(part: list[Node], is_last: bool) -> list[Node]:
    """`part`, with the changes of autocast and grad mode that come before each of its nodes."""
    node = part[0]
    while node.prev.op != "root" and not is_work(node.prev):
        node = node.prev
    # The last part also takes the changes that come after it.
    end = node.graph.output_node() if is_last else part[-1].next
    found = []
    while node is not end:
        if is_work(node) or node.target in marks.MODES:
            found.append(node)
        node = node.next
    return found


class _Modes:
    """Autocast and grad mode, as far as the graph has been followed."""

    def __init__(self) -> None:
        self.autocasts: list[Node] = []  # Those that have been entered, and not left.
        self.has_grad = torch.is_grad_enabled()

    def follow(self, node: Node) -> None:
        if node.target is marks.ENTER_AUTOCAST:
            self.autocasts.append(node)
        elif node.target is marks.EXIT_AUTOCAST:
            self.autocasts.remove(node.all_input_nodes[0])
        elif node.target is marks.SET_GRAD:
            self.has_grad = bool(node.args[0])

    def enter(self, graph: Graph, copies: dict[Node, Node]) -> None:
        if self.has_grad != torch.is_grad_enabled():
            graph.call_function(marks.SET_GRAD, (self.has_grad,))
        for autocast in self.autocasts:
            copies[autocast] = graph.node_copy(autocast)

    def leave(self, graph: Graph, copies: dict[Node, Node]) -> None:
        for autocast in reversed(self.autocasts):
            graph.call_function(marks.EXIT_AUTOCAST, (copies[autocast],))
        if self.has_grad != torch.is_grad_enabled():
            graph.call_function(marks.SET_GRAD, (not self.has_grad,))


def _piece_of(part: list[Node], symbols: list[Node], modes: _Modes) -> _Piece:
    inside = {*part, *modes.autocasts}
    read = dict.fromkeys([*symbols, *(x for node in part for x in node.all_input_nodes)])
    inputs = [node for node in read if node not in inside and node.op != "get_attr"]
    results = [node for node in part if is_work(node) and not inside.issuperset(node.users)]

    graph = Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in inputs:
        copies[node].meta["example_value"] = nodes.fake_value(node)
    for node in read:
        if node.op == "get_attr":
            copies[node] = graph.node_copy(node)
    modes.enter(graph, copies)
    for node in part:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        modes.follow(node)
    modes.leave(graph, copies)
    graph.output(tuple(copies[node] for node in results))
    return _Piece(graph, inputs, results)
