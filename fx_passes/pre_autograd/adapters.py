"""Gives low-rank adapters that read the same tensor one first matmul, forward and backward.

An adapter is two linear layers with a narrow result between them, so the first costs what reading
its input costs. Together, their narrow results are computed transposed: each is then a run of rows,
which its second matmul reads with no copy.
"""

from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..graph import Context, match
from ..graph.nodes import argument, shape_of, traced
from .attention.scopes import Scopes, add, is_plain

_NARROWER = 8  # An adapter's rank is at most its input's width over this.


def run(graph: Graph, context: Context) -> Graph:
    scopes, mode = Scopes(graph, context.attributes), 0
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in scopes.nodes:
        # Autocast and the like begin and end at calls that give no value.
        mode += node.op == "call_function" and traced(node) is None
        if _is_adapter(node):
            x, weight = node.all_input_nodes
            source = match.source(x, match.is_same_values)
            kinds = [(traced(own).dtype, traced(own).requires_grad) for own in (x, weight, node)]
            groups[source, mode, tuple(kinds)].append(node)
    for first, *others in groups.values():
        operands = (x for node in (first, *others) for x in node.all_input_nodes)
        read = (own for x in operands for own in match.sources(x, match.is_same_values))
        if others and all(scopes.is_settled(own, since=first) for own in read):
            context.record(f"{1 + len(others)} adapters share their first matmul")
            _merge([first, *others], scopes)
    return graph


def _is_bare_linear(node: Node) -> bool:
    is_linear = match.kind(node) == "linear" and argument(node, 2, "bias") is None
    operands = node.all_input_nodes
    is_positional = len(operands) == 2 and list(node.args[:2]) == operands
    return is_linear and is_positional and all(map(is_plain, operands))


def _is_adapter(node: Node) -> bool:
    if not _is_bare_linear(node) or len(node.users) != 1:
        return False
    (x, weight), (second,) = node.all_input_nodes, node.users
    if not _is_bare_linear(second) or second.args[0] is not node or traced(x).dim() < 2:
        return False
    shape = shape_of(weight)
    is_static = all(isinstance(size, int) for size in (*shape, *shape_of(second.args[1])))
    are_matrices = len(shape) == traced(second.args[1]).dim() == 2
    is_given = weight.op == "placeholder" and is_static and are_matrices
    return is_given and 0 < shape[0] * _NARROWER <= shape[1]


def _merge(adapters: list[Node], scopes: Scopes) -> None:
    x, weights = adapters[0].all_input_nodes[0], [node.all_input_nodes[1] for node in adapters]
    ranks, leading = [traced(own).shape[0] for own in weights], range(traced(x).dim() - 1)

    def narrow(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
        pieces = torch.mm(torch.cat(weights), x.flatten(0, -2).t()).split(ranks)
        return [pieces[number].t() for number in range(len(ranks))]

    def widen(rows: Tensor, weight: Tensor, x: Tensor, width: int) -> Tensor:
        return torch.mm(rows, weight.t()).view(*(x.size(dim) for dim in leading), width)

    for node, rows in zip(adapters, add(adapters[0], adapters[0], narrow, x, weights)):
        (second,) = node.users
        (new,) = add(second, second, widen, rows, second.args[1], x, traced(second).shape[-1])
        second.replace_all_uses_with(new)
        second.graph.erase_node(second)
        scopes.remove(node)
