"""Names the costly results that a checkpoint computes twice, so that a budget can keep them.

A budget changes no kernel. A matmul runs in eager and its result is in memory anyway, so each call
of one asks `_runtime/budget/` whether it still has the result of the first time:

    forward     up = reuse(result_7, mm, x, weight)      # Computed, and kept while there is room.
    backward    up = reuse(result_7, mm, x, weight)      # Taken if it was kept, or else computed.

The two calls may be in two halves of a graph, in two runs of one forward or, under a reentrant
checkpoint, in two separately traced graphs. So a name is a hash of all the operators that lead
from the graph's inputs to the result: given equal inputs, equal names mean equal values.
"""

import hashlib
import itertools
import math
import operator
from typing import NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils.checkpoint import CheckpointPolicy

from ..._torch_private import returned_count, tree_leaves
from ..fusion.early_stop import pause
from ..fusion.groups import written_by
from ..graph import Context, kind, nodes
from ..graph.context import REUSABLE
from ..graph.nodes import aten, fake_value, is_tensor, shape_of, storage_root
from ..npu import quirks

_PRODUCTS = ("mm", "bmm", "matmul", "linear", "_grouped_mm")
_PRODUCTS_WITH_BIAS = ("addmm", "baddbmm")
_PRODUCT_OF_EXPERTS = "transformers.grouped_mm_fallback"
_ATTENTION = ("aten._scaled_dot_product", "npu.npu_fusion_attention", "ascend.fusion_attention")
_ORDERINGS = ("topk", "sort")
# Autograd adds these, or picks among them, so a graph that is traced without it differs in them.
_SAME_VALUES = (aten.detach, aten.alias, aten.clone)
_RESHAPES = (aten.view, aten._unsafe_view)


class Reusable(NamedTuple):
    name: str
    worth: float  # The multiplications that it spares, for each byte.
    is_in_backward: bool = False  # Whether this graph's own backward computes it again.

    @property
    def is_routing(self) -> bool:
        """Whether it decides where the rows of later results lie, as a choice of experts does.

        A second run may round otherwise, and so choose otherwise. Those later results can be
        reused only together with this one.
        """
        return self.worth == math.inf


def is_costly(node: Node) -> bool:
    """Whether it is a matmul, a convolution or an attention that gives the same each time."""
    name = nodes.op_name(node)
    is_product = kind(node) in (*_PRODUCTS, *_PRODUCTS_WITH_BIAS, "convolution")
    is_known = is_product or name == _PRODUCT_OF_EXPERTS or name.startswith(_ATTENTION)
    return is_known and not quirks.draws_random_numbers(node)


def forward_of(joint: Graph, returned: int) -> list[Node]:
    """The operators that the first `returned` outputs need, in order."""

    def needed_by(node: Node) -> list[Node]:
        return [*node.all_input_nodes, *nodes.items_of(node)]

    outputs = tree_leaves(joint.output_node().args)[:returned]
    needed = nodes.reached((x for x in outputs if isinstance(x, Node)), needed_by)
    return [node for node in joint.nodes if node in needed and node.op == "call_function"]


def name_results(graph: Graph, returned: int, context: Context) -> None:
    """Note a `Reusable` on each costly node of the forward. The graph must be as it was traced."""
    inputs = filter(nodes.tensors_of, graph.find_nodes(op="placeholder"))
    names = {node: f"input {position}" for position, node in enumerate(inputs)}
    random_calls = itertools.count()

    def text_of(argument: object) -> str:
        if isinstance(argument, Node) and nodes.tensors_of(argument):
            return names.get(argument, argument.name)
        return str(fake_value(argument))

    for node in forward_of(graph, returned):
        if nodes.packet_of(node) in _SAME_VALUES:
            names[node] = text_of(node.args[0])
            continue
        if nodes.packet_of(node) in _RESHAPES:
            call: list[object] = ["reshape", text_of(node.args[0]), shape_of(node)]
        else:
            call = [str(node.target), map_aggregate((node.args, node.kwargs), text_of)]  # type: ignore[arg-type]
        if quirks.draws_random_numbers(node):
            call.append(next(random_calls))
        names[node] = hashlib.sha256(repr(call).encode()).hexdigest()[:24]
        if kind(node) in _ORDERINGS:
            node.meta[REUSABLE] = Reusable(names[node], math.inf)
        elif is_costly(node):
            worth = _multiplications(node, context) / nodes.tensors_of(node)[0].itemsize
            node.meta[REUSABLE] = Reusable(names[node], worth)


def _multiplications(node: Node, context: Context) -> int:
    """How many it takes for each element of the result."""
    hint = context.shapes.hint
    first, second, *_ = (shape_of(x) for x in node.args if is_tensor(x))
    if kind(node) in _PRODUCTS_WITH_BIAS:
        return hint(second[-1])
    if kind(node) == "convolution":
        return hint(math.prod(second[1:]))
    if nodes.op_name(node).startswith(_ATTENTION):
        return 2 * max(map(hint, first))
    return hint(first[-1])


def note_what_is_repeated(forward: Graph, backward: Graph, context: Context) -> None:
    """Tell the forward which of its results the backward will ask for."""
    repeated = {result.name for result in _named(backward).values()}
    for node, result in _named(forward).items():
        node.meta[REUSABLE] = result._replace(is_in_backward=result.name in repeated)
    if repeated:
        context.record(
            f"the backward repeats {len(repeated)} costly result(s), unless they are kept"
        )


def results_of(graph: Graph, context: Context) -> dict[Node, Reusable]:
    """The nodes whose calls are to go through the budget, once all passes have run."""
    found = _named(graph)
    if not found:
        return found
    if context.options.replay and context.phase == "forward":
        # Asking prevents a replay, which is too dear for the mere chance of a checkpoint outside.
        found = {node: result for node, result in found.items() if result.is_in_backward}
    unfit = _changeable(graph, context) | _after_the_pause(graph)
    found = {node: result for node, result in found.items() if node not in unfit}
    misplaced = _after_other_routing(graph, found)
    return {node: result for node, result in found.items() if node not in misplaced}


def _named(graph: Graph) -> dict[Node, Reusable]:
    """The nodes with a `Reusable`, but for those that a head or the user wants computed again."""
    return {
        node: node.meta[REUSABLE]
        for node in graph.nodes
        if node.op == "call_function"  # A saved result has its notes in the backward too.
        and node.meta.get(REUSABLE)
        and node.meta.get("recompute") is not CheckpointPolicy.MUST_RECOMPUTE
    }


def _changeable(graph: Graph, context: Context) -> set[Node]:
    """The nodes whose results the graph changes in place, or its caller may."""
    outputs = tree_leaves(graph.output_node().args)
    if context.phase == "forward":
        outputs = outputs[: returned_count(len(outputs))]
    written = [x for node in graph.nodes for x in written_by(node)]
    roots = {storage_root(x) for x in (*outputs, *written) if isinstance(x, Node)}
    return roots | {x.all_input_nodes[0] for x in roots if x.target is operator.getitem}


def _after_the_pause(graph: Graph) -> set[Node]:
    """A checkpoint's second run stops before these."""
    return set(itertools.dropwhile(lambda node: node.target is not pause, graph.nodes))


def _after_other_routing(graph: Graph, reused: dict[Node, Reusable]) -> set[Node]:
    """All that depends on indices which are computed from a product, and which are not kept.

    A product may round otherwise the second time, and so those indices may differ too.
    """
    may_differ: set[Node] = set()  # Products, and the floats that are computed from them.
    misplaced: set[Node] = set()
    for node in graph.nodes:
        operands = node.all_input_nodes
        if not misplaced.isdisjoint(operands):
            misplaced.add(node)
        if node.meta.get(REUSABLE):
            may_differ.add(node)
        if may_differ.isdisjoint(operands):
            continue
        is_kept = node.target is operator.getitem and operands[0] in reused
        if not _holds_indices(node):
            may_differ.add(node)
        elif not is_kept:
            misplaced.add(node)
    return misplaced


def _holds_indices(node: Node) -> bool:
    is_integer = is_tensor(node) and fake_value(node).dtype in (torch.int32, torch.int64)
    return is_integer and not quirks.is_untraced(node)  # As a dropout's seed is.
