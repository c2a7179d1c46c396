"""Has a compiled backward hand over the gradients of weights in eager's order.

ZeRO fills its buckets in the order in which gradients arrive. Eager gives them one at a time, and a
compiled backward gives all of its own at once:

    down(norm(x))        eager: down.bias, down.weight, norm.weight        compiled: in any order

Two ranks would then add up the gradients of different weights, if only one of them had compiled
this code. They cannot vote on that, since each compiles when it meets a new shape. So every rank
keeps to eager's order, which is read from the autograd graph of Dynamo's fake tensors.
`_tracing/zero_order.py` checks the outcome.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._codegen.program import Compiled
from .._common import ranks
from .._torch_private import backward_order, tree_leaves
from ..fx_passes.graph import nodes
from ..fx_passes.pre_autograd.layers.turns import TURNS_LEFT, nodes_without_gradient


def mark_turns(captured: GraphModule) -> list[int]:
    """The positions of the weights among the inputs, in the order in which eager hands them over.

    A weight's *turn* is its place in that order.

    The placeholders are marked too, so that `repeated_layers` cuts only where it keeps this order.
    """
    if not ranks.is_one_of_many():
        return []
    inputs = captured.graph.find_nodes(op="placeholder")
    positions = {id(nodes.fake_value(node)): position for position, node in enumerate(inputs)}
    outputs = captured.graph.output_node().all_input_nodes
    values = tree_leaves([nodes.fake_value(node) for node in (*outputs, *inputs)])
    turns = []
    for node in backward_order.in_running_order(values):
        weight = backward_order.weight_of(node)
        if weight is not None and id(weight) in positions:
            turns.append(positions[id(weight)])
    for turns_left, position in enumerate(reversed(turns)):
        inputs[position].meta[TURNS_LEFT] = turns_left
    return turns


def in_turn(compiled: Compiled, turns: Sequence[int]) -> Compiled:
    """`compiled`, whose backward hands over the inputs at these positions in this order."""
    if len(turns) < 2:
        return compiled

    def forward(*args: object) -> Sequence[object]:
        first = backward_order.next_node_number()
        outputs = compiled(*args)
        turn_by_id = {id(args[position]): turn for turn, position in enumerate(turns)}
        for node in backward_order.nodes_made_since(first, [*outputs, *args]):
            _sort_when_it_runs(node, turn_by_id)
        return outputs

    return forward


def _sort_when_it_runs(node: backward_order.Node, turn_by_id: Mapping[int, int]) -> None:
    """Not now: a later graph may share one of the weights, and have another order for it."""
    by_turn = {}
    for earlier in backward_order.fed_by(node):
        turn = turn_by_id.get(id(backward_order.weight_of(earlier)))
        if turn is not None:
            by_turn[turn] = earlier
    if by_turn:
        accumulators = [by_turn[turn] for turn in sorted(by_turn)]
        node.register_prehook(functools.partial(_before_backward, accumulators))


def _before_backward(accumulators: Sequence[backward_order.Node], gradients: object) -> None:
    backward_order.break_tie(accumulators)


def without_idle_weights(compiled: Compiled, module: GraphModule) -> Compiled:
    """`compiled`, which is given detached the weights that it passes no gradient to.

    Autograd would hold back their gradients from later graphs until this one's backward had run.
    """
    if not ranks.is_one_of_many() or not torch.is_grad_enabled():
        return compiled
    without_gradient = nodes_without_gradient(module.graph)
    idle = {
        position
        for position, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if _is_trained(node) and without_gradient.issuperset(node.users)
    }
    if not idle:
        return compiled

    def forward(*args: Any) -> Sequence[object]:
        return compiled(*(x.detach() if position in idle else x for position, x in enumerate(args)))

    return forward


def _is_trained(node: Node) -> bool:
    value = nodes.fake_value(node)
    return isinstance(value, torch.nn.Parameter) and value.requires_grad
