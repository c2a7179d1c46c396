"""Gives low-rank adapters that read the same tensor one first matmul, forward and backward.

An adapter is two linear layers with a narrow result between them, so the first costs what reading
its input costs. Together, their narrow results are computed transposed: each is then a run of rows,
which its second matmul reads with no copy.

    q = (x @ q_down.T) @ q_up.T        q_rows, v_rows = (cat([q_down, v_down]) @ x.T).split(ranks)
    v = (x @ v_down.T) @ v_up.T        q = q_rows.T @ q_up.T
                                       v = v_rows.T @ v_up.T

The joined weights get a gradient together or not at all. So adapters are joined only if the same
outputs of the graph depend on them; one that is detached must keep its gradient of None.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Graph, Node

from ..._torch_private import backward_order
from ..graph import Context, match
from ..graph.nodes import argument, fake_value, shape_of, tensors_of
from ..graph.scopes import Scopes, add, is_plain

_NARROWER = 8  # An adapter's rank is at most its input's width over this.


def run(graph: Graph, context: Context) -> Graph:
    scopes = Scopes(graph, context.attributes)
    for adapters in _groups(graph, scopes):
        if len(adapters) > 1 and _operands_stay_unchanged(adapters, scopes):
            context.record(f"{len(adapters)} adapters share their first matmul")
            _merge(adapters, scopes)
    return graph


def _groups(graph: Graph, scopes: Scopes) -> list[list[Node]]:
    """The first layers of the adapters that could share a matmul."""
    if not any(map(_is_adapter, scopes.nodes)):
        return []

    def is_copy(node: Node) -> bool:
        return match.is_same_values(node) and scopes.stands_for(node, node.all_input_nodes[0])

    dependants = _dependants(graph)
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    mode = 0
    for node in scopes.nodes:
        # Autocast and the like begin and end at calls that give no value.
        if node.op == "call_function" and fake_value(node) is None:
            mode += 1
        if not (_is_adapter(node) and _may_use_views(node, scopes)):
            continue
        outputs = dependants.get(fake_value(node).grad_fn, 0)
        if fake_value(node).requires_grad and not outputs:
            continue  # It is unused, or its history is not known.
        x, weight = node.all_input_nodes
        values = map(fake_value, (x, weight, node))
        types = tuple((value.dtype, value.requires_grad) for value in values)
        source = match.source(x, is_copy)
        groups[source, mode, types, outputs].append(node)
    return list(groups.values())


def _dependants(graph: Graph) -> dict[object, int]:
    """For each node of autograd's graph, a bit for each output whose gradient passes through it.

    Tracing left that graph on the fake values. An input that is changed is an output too, and so
    is each input of an `autograd.Function`, whose backward may give None for any one of them.
    """
    ends = [*graph.output_node().all_input_nodes, *graph.find_nodes(op="placeholder")]
    values = [value for node in ends for value in tensors_of(node)]
    histories = [value.grad_fn for value in values if value.grad_fn is not None]
    histories += _inputs_of_functions(values)
    dependants: dict[object, int] = defaultdict(int)
    for number, history in enumerate(histories):
        bit = 1 << number
        pending: list[Any] = [history]
        while pending:
            step = pending.pop()
            if step is not None and not dependants[step] & bit:
                dependants[step] |= bit
                pending += [earlier for earlier, _ in step.next_functions]
    return dependants


def _inputs_of_functions(values: list[Tensor]) -> list[Any]:
    """The nodes to which the user's own backwards behind these values hand gradients."""
    steps = backward_order.nodes_behind(values, lambda _: True)
    functions = [step for step in steps if isinstance(step, BackwardCFunction)]
    return [earlier for function in functions for earlier in backward_order.fed_by(function)]


def _operands_stay_unchanged(adapters: list[Node], scopes: Scopes) -> bool:
    """Whether nothing writes to them from the first adapter on, where all will now be read."""
    operands = (operand for node in adapters for operand in node.all_input_nodes)
    return all(scopes.is_settled(x, since=adapters[0]) for x in operands)


def _may_use_views(first: Node, scopes: Scopes) -> bool:
    """The new layers read views, and give one.

    Autograd forbids writing to a view that was made without gradients, as a returned one may be.
    """
    (second,) = first.users
    if any(map(scopes.is_in_inference_region, (first, second))):
        return False
    if scopes.is_returned(second) or not scopes.keeps_traced_shape(second):
        return False
    return scopes.is_settled(second) or not scopes.is_in_no_grad_region(second)


def _is_bare_linear(node: Node) -> bool:
    if match.kind(node) != "linear" or argument(node, 2, "bias") is not None:
        return False
    operands = node.all_input_nodes
    is_positional = len(operands) == 2 and list(node.args[:2]) == operands
    return is_positional and all(map(is_plain, operands))


def _is_adapter(node: Node) -> bool:
    """Whether it is an adapter's first layer."""
    if not _is_bare_linear(node) or len(node.users) != 1:
        return False
    (second,) = node.users
    if not _is_bare_linear(second) or second.args[0] is not node:
        return False
    x, down = node.all_input_nodes
    if fake_value(x).dim() < 2 or down.op != "placeholder":
        return False
    if not (_is_static_matrix(down) and _is_static_matrix(second.args[1])):
        return False
    rank, width = shape_of(down)
    return 0 < rank * _NARROWER <= width


def _is_static_matrix(weight: object) -> bool:
    shape = shape_of(weight)
    return len(shape) == 2 and all(isinstance(size, int) for size in shape)


def _merge(adapters: list[Node], scopes: Scopes) -> None:
    first = adapters[0]
    x = first.all_input_nodes[0]
    weights = [node.all_input_nodes[1] for node in adapters]
    ranks = [fake_value(weight).shape[0] for weight in weights]
    leading = range(fake_value(x).dim() - 1)

    def narrow(x: Tensor, weights: list[Tensor]) -> list[Tensor]:
        joined = torch.cat(weights)
        columns = x.flatten(0, -2).t()
        pieces = torch.mm(joined, columns).split(ranks)
        return [pieces[number].t() for number in range(len(ranks))]

    def widen(rows: Tensor, weight: Tensor, x: Tensor, width: int) -> Tensor:
        product = torch.mm(rows, weight.t())
        sizes = [x.size(dim) for dim in leading]
        return product.view(*sizes, width)

    for node, rows in zip(adapters, add(first, first, narrow, x, weights)):
        (second,) = node.users
        width = fake_value(second).shape[-1]
        (new,) = add(second, second, widen, rows, second.args[1], x, width)
        # Later views and updates in place are known by the memory of this fake value.
        new.meta["example_value"] = fake_value(second)
        second.replace_all_uses_with(new)
        second.graph.erase_node(second)
        scopes.remove(node)
