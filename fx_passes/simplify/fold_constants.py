"""Computes, once, whatever depends on no input. Parameters are inputs, so none is ever folded."""

import math

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ... import _torch_private as private
from ..graph import nodes
from ..graph.context import Constant, Context
from ..graph.nodes import aten, is_tensor, packet_of, shape_of, storage_root, traced
from ..graph.symbols import measurable_in, symbols_of
from ..lowering import rules

_MAX_ELEMENTS = 1 << 19  # A folded tensor lives as long as the graph does.
_UNINITIALISED = ("empty", "new_empty", "_efficientzero")
# These read only their operand's shape, and would otherwise keep it alive.
_FILLS = {aten.zeros_like: 0, aten.new_zeros: 0, aten.ones_like: 1, aten.new_ones: 1}
_FILL_ARGUMENT = {aten.full_like: 1, aten.new_full: 2, aten.fill: 1}


def run(graph: Graph, context: Context) -> Graph:
    measurable = measurable_in(graph)
    for node in graph.nodes:
        packet = packet_of(node)
        is_fill = packet in _FILLS or packet in _FILL_ARGUMENT
        is_fill = is_fill and node.target is not aten.fill.Tensor
        if is_fill and _is_plain(node) and symbols_of(node) <= measurable:
            number = _FILLS[packet] if packet in _FILLS else node.args[_FILL_ARGUMENT[packet]]
            nodes.replace(node, nodes.add_filled(node, number))

    written, escaping = nodes.written_in(graph), nodes.returned_from(graph)
    values: dict[Node, Tensor] = {}
    for node in graph.nodes:
        if node not in written and (value := _evaluate(node, values, context)) is not None:
            values[node] = value
    # Views are left in place over the folded tensor, so its layout is theirs too.
    needed = {storage_root(n) for n in values if any(user not in values for user in n.users)}
    for node in reversed(values):
        if node in needed and not node._erased and _is_worth_folding(node, node in escaping):
            context.record(f"{nodes.op_name(node)} of shape {list(shape_of(node))} is a constant")
            nodes.replace(node, _constant(node, values[node], node in escaping, context))
    return graph


def _is_plain(node: Node) -> bool:
    return is_tensor(node) and not node.kwargs.get("pin_memory") and not traced(node).is_meta


def _evaluate(node: Node, values: dict[Node, Tensor], context: Context) -> Tensor | None:
    if getattr(node.target, "namespace", "") != "aten" or not nodes.is_pure(node):
        return None
    if not _is_plain(node) or nodes.op_name(node).removeprefix("aten.").startswith(_UNINITIALISED):
        return None
    layout = (*shape_of(node), *nodes.strides_of(node))
    if not all(isinstance(n, int) for n in layout) or math.prod(shape_of(node)) > _MAX_ELEMENTS:
        return None
    known = values
    if packet_of(node) is aten.lift_fresh_copy:  # A literal such as torch.tensor([1, 2]).
        literal = node.all_input_nodes[0]
        tensor = context.attributes.get(str(literal.target)) if literal.op == "get_attr" else None
        known = {literal: tensor} if type(tensor) is Tensor and tensor.is_cpu else {}
    if not all(arg in known for arg in node.all_input_nodes):
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
    on_cpu = {**kwargs, "device": "cpu"} if "device" in kwargs else kwargs
    with private.real_tensors():
        try:
            value = node.target(*args, **on_cpu)  # type: ignore[operator]
        except Exception:
            return None  # It will raise again when the graph runs, as it does in eager.
        if (value.shape, value.dtype) != (traced(node).shape, traced(node).dtype):
            return None
        if nodes.is_alias(node) or value.stride() == nodes.strides_of(node):
            return value
        return value.new_empty_strided(value.shape, nodes.strides_of(node)).copy_(value)


def _is_worth_folding(node: Node, escapes: bool) -> bool:
    """Kernels make ranges and fills for nothing, and a returned constant must still be copied."""
    if escapes and all(arg.op == "get_attr" for arg in node.all_input_nodes):
        return False
    return not rules.is_listed(node.target, rules.GENERATORS)


def _constant(node: Node, value: Tensor, escapes: bool, context: Context) -> Node:
    with private.real_tensors():
        flat = value.flatten()
        is_uniform = value.numel() > 0 and bool((flat == flat[0]).all()) and not value.is_complex()
        if is_uniform and not (value.is_floating_point() and flat.signbit().any() and flat[0] == 0):
            return nodes.add_filled(node, flat[0].item())
    name = f"folded_{len(context.attributes)}"
    context.attributes[name] = Constant(value, traced(node).device)
    with node.graph.inserting_before(node):
        constant = node.graph.create_node("get_attr", name)
    constant.meta["val"] = traced(node)
    return nodes.add_like(node, aten.clone.default, constant) if escapes else constant
