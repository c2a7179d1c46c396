"""Prunes a backward for the outputs that get no gradient.

Eager never visits the part of its graph that only such outputs lead to. A traced backward takes a
gradient for every output, and zeros are a poor stand-in: they cost memory, a weight gets zeros
where eager leaves None, and zero times an infinite slope is NaN.

    loss, spread = y.square().mean(), y.var().sqrt()      # Only `loss` gets a gradient.

    as traced:  grad_y = from_loss(g0) + from_spread(g1)
    pruned:     grad_y = from_loss(g0)

A node is *missing* if all the gradients that it reads are. A sum drops such a term, a result
becomes None, and any other reader, such as a concat with a real gradient, is given zeros.
"""

import itertools
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..._torch_private import gradients as autograd
from ..graph import Builder, Context, modules, nodes
from ..graph.match import kind
from ..graph.nodes import aten, fake_value, is_tensor, shape_of
from ..graph.symbols import exposed_by, symbols_of

_MISSING = "ascend_missing"  # Set in the `meta` of the zeros that stand for a missing gradient.
# Zero if all the gradients among their operands are.
_LINEAR = ("cast", "copy", "reshape", "mul", "neg", "sum", "mm", "bmm", "matmul")


def gradient_inputs(backward: Graph) -> dict[int, Node]:
    """The gradients of the forward's outputs, by their position among the backward's inputs."""
    tangents = {node for node in nodes.tangents_of(backward) if "token" not in node.name}
    inputs = backward.find_nodes(op="placeholder")
    return {position: node for position, node in enumerate(inputs) if node in tangents}


def can_prune(backward: Graph) -> bool:
    """Not if some size can be learnt only from a gradient, as happens in one of DDP's buckets."""
    gradients = set(gradient_inputs(backward).values())
    if len(gradients) == 1:
        return True  # Without it the backward does not run at all.
    saved = [node for node in backward.find_nodes(op="placeholder") if node not in gradients]
    known = {symbol for node in saved for symbol in exposed_by(node)}
    return all(is_tensor(gradient) and symbols_of(gradient) <= known for gradient in gradients)


def without_gradients(backward: GraphModule, positions: Collection[int]) -> GraphModule:
    """A copy that takes None for these inputs. It uses zeros instead, which `run` prunes."""
    graph = modules.copy_of(backward.graph)
    inputs = graph.find_nodes(op="placeholder")
    first_step = max(inputs).next
    for position in positions:
        gradient = inputs[position]
        zeros = _zeros_like(gradient, before=first_step)
        zeros.meta[_MISSING] = True
        gradient.replace_all_uses_with(zeros)
        gradient.meta["val"] = None
    return modules.rebuilt(backward, graph, modules.attributes_of(backward))


def run(graph: Graph, context: Context) -> Graph:
    stand_ins = [node for node in graph.nodes if node.meta.get(_MISSING)]
    if not stand_ins:
        return graph
    missing = _find_missing(graph, stand_ins)
    operands = [operand for node in missing for operand in node.all_input_nodes]
    for node in reversed([node for node in graph.nodes if node in missing]):
        for user in list(node.users):
            _do_without(user, node, missing)
        graph.erase_node(node)
    nodes.remove_unused(graph, operands)
    context.record(f"left out the work for {len(stand_ins)} output(s) with no gradient")
    return graph


def _find_missing(graph: Graph, stand_ins: list[Node]) -> set[Node]:
    """The nodes that eager would not run, or that would give zeros.

    A *formula* is the nodes that were traced for one node of autograd's own graph.
    """
    missing = set(stand_ins)
    present = {node for node in gradient_inputs(graph).values() if is_tensor(node)}
    derived = nodes.reached(missing | present, _gradient_readers) - missing - present
    in_order = [node for node in graph.nodes if node in derived]
    for _, group in itertools.groupby(in_order, autograd.formula_of):
        formula = list(group)
        # Eager runs a formula that has any of its gradients, with zeros for the rest. That of a
        # user's `autograd.Function` need not be linear, so it may make something of those zeros.
        is_run = any(not present.isdisjoint(node.all_input_nodes) for node in formula)
        for node in formula:
            reads_only_missing = present.isdisjoint(node.all_input_nodes)
            is_zero = reads_only_missing and (not is_run or _stays_zero(node, missing))
            if is_zero and nodes.op_name(node) != "with_effects":  # Later effects wait for it.
                missing.add(node)
            else:
                present.add(node)
    return missing


def _gradient_readers(gradient: Node) -> list[Node]:
    """Its users, but for those that only measure it."""
    return [user for user in gradient.users if user.op != "output" and not _is_number(user)]


def _is_number(node: Node) -> bool:
    return isinstance(fake_value(node), int | float | torch.SymInt | torch.SymFloat)


def _stays_zero(node: Node, missing: set[Node]) -> bool:
    """Whether it gives zeros when those of its operands that are `missing` are zeros."""
    if kind(node) in ("add", "sub"):
        return missing.issuperset(node.args[:2])
    if kind(node) == "div" or "_backward" in nodes.op_name(node):
        return missing.intersection(node.all_input_nodes) == {node.args[0]}
    return node.target is operator.getitem or nodes.is_alias(node) or kind(node) in _LINEAR


def _do_without(user: Node, gradient: Node, missing: set[Node]) -> None:
    """Have `user`, which stays, no longer read `gradient`, which is missing."""
    if user.op == "output":
        user.args = torch.fx.map_arg(user.args, lambda x: None if x is gradient else x)
    elif nodes.packet_of(user) in (aten.sym_size, aten.sym_stride, aten.sym_numel):
        size: Any = nodes.add_size(user, fake_value(user))  # A plain int will do as an argument.
        nodes.replace_all({user: size})
        user.graph.erase_node(user)
    elif (other := _other_term(user, gradient)) is not None and other not in missing:
        user.replace_all_uses_with(Builder(user).like(user, other))
        user.graph.erase_node(user)
    else:  # Just before the user, so that they are not held for long.
        user.replace_input_with(gradient, _zeros_like(gradient, before=user))


def _other_term(node: Node, zero: Node) -> Node | None:
    """What `node` comes to, if it adds `zero` to a tensor of the result's own type and shape."""
    if node.target is not aten.add.Tensor or node.kwargs:
        return None
    other = node.args[1] if node.args[0] is zero else node.args[0]
    if not (isinstance(other, Node) and is_tensor(other)):
        return None
    has_type = fake_value(other).dtype == fake_value(node).dtype
    return other if has_type and shape_of(other) == shape_of(node) else None


def _zeros_like(model: Node, before: Node) -> Node:
    value = fake_value(model)
    build = Builder(before, model)
    sizes = build.sizes(value.shape)
    zeros = build(aten.full.default, sizes, 0, dtype=value.dtype, device=value.device)
    return build.like(model, zeros)
