"""Finds identical layers, so that one is compiled and called for each of them.

Layers are found by what they compute, not by their modules: the graph is cut into segments before
each matmul and around each checkpoint, and a layer is a run of segments that repeats. At such a
seam a kernel ends anyway, in the forward and in the backward.
"""

import itertools
import operator
from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch.fx import Graph, GraphModule, Node

from ..._torch_private import copy_graph_marks, layers as marks, lazy_graph_module, tree_leaves
from ...kernels.ir.sizes import product
from ..graph import Context, kind, modules, nodes

Nodes = list[Node]
_NUMBERS = (torch.SymInt, torch.SymBool, int, float)
_MATMULS = ("linear", "matmul", "mm", "addmm", "bmm", "einsum", "conv1d", "conv2d", "conv3d")
_SMALLEST_LAYER = 16  # Nodes. Each call of a piece costs the host about as much as a few launches.
_SMALLEST_SAVING = 64  # Nodes.
_LONGEST_PERIOD = 400  # Segments.


def run(graph: Graph, context: Context) -> Graph:
    # A budget is shared out over one graph, and a replay serves one set of addresses.
    stays_whole = context.options.activation_memory is not None or context.options.replay
    if stays_whole or len(graph.nodes) < 4 or not _can_cut(graph):
        return graph
    _merge_equal_sizes(graph)
    for call in graph.find_nodes(op="call_function", target=marks.CHECKPOINT):
        _order_sizes(call, context)
    segments = _segments([node for node in graph.nodes if _is_work(node)], context)
    numbers: dict[Hashable, int] = {}
    spelled = (_form_of(own, context.attributes) for own in segments)
    forms = [numbers.setdefault(form, len(numbers)) for form in spelled]
    sizes = [sum(_size(node, context) for node in own) for own in segments]
    seams: set[int] = set()
    pending = [(0, len(forms))]
    for low, high in pending:  # The run that saves the most, and then those beside it.
        if best := _best_repeat(forms[low:high], sizes[low:high]):
            first, period, end = low + best[0], best[1], low + best[2]
            starts = range(first, min(first + period, end - 2 * period + 1))
            start = min(starts, key=lambda at: _seam_cost(segments[at : at + period], context))
            seams.update(own := range(start, end + 1, period))
            pending += [(low, start), (own[-1], high)]
    edges = sorted({0, *seams, len(segments)})
    parts = [[*itertools.chain(*segments[a:b])] for a, b in itertools.pairwise(edges)]
    if not seams or (caller := _cut(graph, parts, context)) is None:
        return graph
    calls = [node.target for node in caller.nodes if node.op == "call_module"]
    for piece in dict.fromkeys(calls):
        if (count := calls.count(piece)) > 1:
            context.record(f"one compiled graph serves {count} identical layers")
    return caller if len(set(calls)) < len(calls) else graph


def _merge_equal_sizes(graph: Graph) -> None:
    """Dynamo may learn only in the first layer that two sizes are one, and uses both until then."""
    first: dict[Hashable, Node] = {}
    for node in graph.find_nodes(op="placeholder"):
        is_size = isinstance(nodes.traced(node), torch.SymInt)
        if is_size and (kept := first.setdefault(compiled_form(node), node)) is not node:
            node.replace_all_uses_with(kept)


def _order_sizes(call: Node, context: Context) -> None:
    """Give a checkpoint's body only the sizes that it uses, before its tensors."""
    name = call.all_input_nodes[0]
    body = context.attributes[str(name.target)]
    if not isinstance(body, GraphModule) or len(name.users) > 1:
        return
    _merge_equal_sizes(body.graph)
    given = dict(zip(body.graph.find_nodes(op="placeholder"), call.args[1:], strict=True))
    sizes = [node for node in given if isinstance(nodes.traced(node), torch.SymInt)]
    for node in sorted(sizes, key=lambda size: str(compiled_form(size)), reverse=True):
        if not node.users:
            body.graph.erase_node(node)
        elif (start := next(iter(body.graph.nodes))) is not node:
            start.prepend(node)
    call.args = (name, *(given[node] for node in body.graph.nodes if node.op == "placeholder"))


def _size(node: Node, context: Context) -> int:
    bodies = (context.attributes[str(n.target)] for n in node.all_input_nodes if n.op == "get_attr")
    return 1 + sum(len(body.graph.nodes) for body in bodies if isinstance(body, GraphModule))


def _segments(work: list[Node], context: Context) -> list[list[Node]]:
    segments: list[list[Node]] = []
    checkpoint: Node | None = None
    for node in work:
        if not (node.target is operator.getitem and node.args[0] is checkpoint):
            is_layer = _size(node, context) >= _SMALLEST_LAYER
            if not segments or checkpoint or is_layer or kind(node) in _MATMULS:
                segments.append([])
            checkpoint = node if is_layer else None
        segments[-1].append(node)
    return segments


def _best_repeat(forms: list[int], sizes: list[int]) -> tuple[int, int, int] | None:
    """The start, the period and the end of the run that saves the most."""
    best, most = None, _SMALLEST_SAVING - 1
    for period in range(1, min(len(forms) // 2, _LONGEST_PERIOD) + 1):
        start = 0
        for agrees, run in itertools.groupby(map(operator.eq, forms, forms[period:])):
            length = len(list(run))
            if agrees and length >= period:
                size = sum(sizes[start : start + period])
                if size >= _SMALLEST_LAYER and size * (length // period) > most:
                    best, most = (start, period, start + length + period), size * (length // period)
            start += length
    return best


def _seam_cost(layer: Sequence[list[Node]], context: Context) -> tuple[int, int]:
    """Of what a layer hands on: the gradients that a launch must add up, then the elements."""
    inside = set(itertools.chain(*layer))
    readers = {node: len(node.users.keys() - inside) for node in inside if nodes.is_tensor(node)}
    crossing = [node for node, count in readers.items() if count]
    elements = sum(context.shapes.hint(product(nodes.shape_of(node))) for node in crossing)
    return sum(readers[node] - 1 for node in crossing), elements


# Cutting the graph into pieces that compile alone, and sharing those that are alike


def _is_work(node: Node) -> bool:
    """The rest is copied into each piece that needs it, or does nothing."""
    return node.op.startswith("call") and node.target not in (*marks.MODES, marks.LOG_USAGE)


def _can_cut(graph: Graph) -> bool:
    """Not if an input changes, a size or a float is found as it runs, or unknown state is set."""
    for node in graph.nodes:
        values = tree_leaves(nodes.traced(node))
        if node.op == "call_module" or node.meta.get("unbacked_bindings"):
            return False
        is_changed = node.op == "placeholder" and any(map(marks.was_changed, values))
        sets_state = _is_work(node) and not node.all_input_nodes and not nodes.tensors_of(node)
        if is_changed or sets_state or not all(map(marks.is_plain, values)):
            return False
    return True


def _form_of(part: Iterable[Node], attributes: Mapping[str, object]) -> Hashable:
    """Equal for two lists of nodes if they compute the same from like inputs."""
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
            steps.append(attribute(value) if value.op == "get_attr" else compiled_form(value))
        return names[value]

    def attribute(node: Node) -> Hashable:
        if isinstance(body := attributes[str(node.target)], GraphModule):
            return _form_of(body.graph.nodes, modules.attributes_of(body)), marks.notes_on(body)
        return id(body)

    for node in part:
        if node.op in ("placeholder", "get_attr"):
            spelled(node)
        elif node.target is not marks.LOG_USAGE:
            notes = nodes.source_line(node), marks.notes_on(node)
            steps.append((node.op, node.target, spelled(node.args), spelled(node.kwargs), notes))
            names[node] = len(names)
    return tuple(steps)


def compiled_form(node: object) -> Hashable:
    """All that compiling may assume of a value."""
    if not isinstance(value := nodes.traced(node), torch.Tensor):
        return nodes.size_of(value) if isinstance(value, torch.SymInt) else str(type(value))
    sizes = nodes.shape_of(value), nodes.strides_of(value), nodes.offset_of(value)
    return sizes, value.dtype, value.device, value.requires_grad, value.is_conj(), value.is_neg()


def _cut(graph: Graph, parts: Sequence[list[Node]], context: Context) -> Graph | None:
    """A graph that only calls a module for each part. None if more than tensors cross a seam."""
    caller = Graph()
    values = {node: caller.node_copy(node) for node in graph.find_nodes(op="placeholder")}
    copy_graph_marks(graph, caller, values)
    # Every piece gets every symbol, so that it can work out any size.
    symbols = [node for node in values if isinstance(nodes.traced(node), torch.SymInt)]
    shared: dict[Hashable, str] = {}
    modes = _Modes()
    for part in parts:
        piece, inputs, results = _piece(_with_modes(part, part is parts[-1]), symbols, modes)
        if not all(isinstance(nodes.traced(x), torch.Tensor | torch.SymInt) for x in results):
            return None
        name = shared.setdefault(_form_of(piece.nodes, context.attributes), f"piece_{len(shared)}")
        if name not in context.attributes:
            context.attributes[name] = lazy_graph_module(context.attributes, piece)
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
    while node.op != "root" and (node >= part[0] or not _is_work(node)):
        if _is_work(node) or node.target in marks.MODES:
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


def _piece(part: Nodes, symbols: Nodes, modes: _Modes) -> tuple[Graph, Nodes, Nodes]:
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
    results = [node for node in part if _is_work(node) and not inside.issuperset(node.users)]
    graph.output(tuple(copies[node] for node in results))
    return graph, inputs, results
