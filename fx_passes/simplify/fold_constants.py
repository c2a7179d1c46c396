"""Computes, once, whatever depends on no input. Parameters are inputs, so none is ever folded."""

import math

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ... import _torch_private as private
from ..graph import nodes
from ..graph.context import Constant, Context
from ..graph.nodes import aten, fake_value, is_tensor, packet_of, shape_of, storage_root
from ..graph.symbols import measurable_in, symbols_of
from ..lowering import rules

_MAX_ELEMENTS = 1 << 19  # A folded tensor lives as long as the graph does.
_UNINITIALISED = ("empty", "new_empty", "_efficientzero")
# These read only their operand's shape, and would otherwise keep it alive.
_FILLS = {aten.zeros_like: 0, aten.new_zeros: 0, aten.ones_like: 1, aten.new_ones: 1}
_FILL_ARGUMENT = {aten.full_like: 1, aten.new_full: 2, aten.fill: 1}  # Where the number is.


def run(graph: Graph, context: Context) -> Graph:
    _detach_fills(graph)
    written = nodes.written_in(graph)
    returned = nodes.returned_from(graph)
    values: dict[Node, Tensor] = {}
    for node in graph.nodes:
        value = None if node in written else _evaluate(node, values, context)
        if value is not None:
            values[node] = value

    # Views are left in place over the folded tensor, so its layout is theirs too.
    read_by_others = [node for node in values if any(user not in values for user in node.users)]
    needed = set(map(storage_root, read_by_others))
    for node in reversed(values):
        is_returned = node in returned
        if node in needed and not node._erased and _is_worth_folding(node, is_returned):
            context.record(f"{nodes.op_name(node)} of shape {list(shape_of(node))} is a constant")
            nodes.replace(node, _constant(node, values[node], is_returned, context))
    return graph


def _detach_fills(graph: Graph) -> None:
    """Turn `zeros_like(x)` and its like into `full`, which does not depend on `x`."""
    measurable = measurable_in(graph)
    for node in graph.nodes:
        packet = packet_of(node)
        if packet in _FILLS:
            number = _FILLS[packet]
        elif packet in _FILL_ARGUMENT and node.target is not aten.fill.Tensor:
            number = node.args[_FILL_ARGUMENT[packet]]
        else:
            continue
        if _is_plain(node) and symbols_of(node) <= measurable:
            nodes.replace(node, nodes.add_filled(node, number))


def _is_plain(node: Node) -> bool:
    return is_tensor(node) and not node.kwargs.get("pin_memory") and not fake_value(node).is_meta


def _can_be_folded(node: Node) -> bool:
    """Whether it always gives the same small tensor, when its operands are the same."""
    if getattr(node.target, "namespace", "") != "aten" or not nodes.is_pure(node):
        return False
    name = nodes.op_name(node).removeprefix("aten.")
    if not _is_plain(node) or name.startswith(_UNINITIALISED):
        return False
    layout = shape_of(node) + nodes.strides_of(node)
    is_static = all(isinstance(size, int) for size in layout)
    return is_static and math.prod(shape_of(node)) <= _MAX_ELEMENTS


def _literal_of(node: Node, context: Context) -> dict[Node, Tensor]:
    """The operand of a `lift_fresh_copy`, as `torch.tensor([1, 2])` is traced, with its value."""
    literal = node.all_input_nodes[0]
    if literal.op != "get_attr":
        return {}
    tensor = context.attributes.get(str(literal.target))
    return {literal: tensor} if type(tensor) is Tensor and tensor.is_cpu else {}


def _evaluate(node: Node, values: dict[Node, Tensor], context: Context) -> Tensor | None:
    """The node's value, on the CPU and with the traced strides, if all its operands have one."""
    if not _can_be_folded(node):
        return None
    known = _literal_of(node, context) if packet_of(node) is aten.lift_fresh_copy else values
    if not all(arg in known for arg in node.all_input_nodes):
        return None
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
    if "device" in kwargs:
        kwargs = {**kwargs, "device": "cpu"}

    with private.real_tensors():
        try:
            value = node.target(*args, **kwargs)  # type: ignore[operator]
        except Exception:
            return None  # It will raise again when the graph runs, as it does in eager.
        if value.shape != fake_value(node).shape or value.dtype != fake_value(node).dtype:
            return None
        strides = nodes.strides_of(node)
        if nodes.is_alias(node) or value.stride() == strides:
            return value
        return value.new_empty_strided(value.shape, strides).copy_(value)


def _is_worth_folding(node: Node, is_returned: bool) -> bool:
    """Kernels make ranges and fills for nothing, and a returned constant must still be copied."""
    if is_returned and all(arg.op == "get_attr" for arg in node.all_input_nodes):
        return False
    return not rules.is_listed(node.target, rules.GENERATORS)


def _constant(node: Node, value: Tensor, is_returned: bool, context: Context) -> Node:
    """A node to stand for `node`: a fill if that will do, and else a stored tensor."""
    number = _uniform_number(value)
    if number is not None:
        return nodes.add_filled(node, number)
    name = f"folded_{len(context.attributes)}"
    context.attributes[name] = Constant(value, fake_value(node).device)
    with node.graph.inserting_before(node):
        constant = node.graph.create_node("get_attr", name)
    constant.meta["val"] = fake_value(node)
    if is_returned:  # The caller may change what it is given.
        return nodes.add_like(node, aten.clone.default, constant)
    return constant


def _uniform_number(value: Tensor) -> float | None:
    """The number that every element holds, if there is one."""
    with private.real_tensors():
        if value.numel() == 0 or value.is_complex():
            return None
        flat = value.flatten()
        if not (flat == flat[0]).all():
            return None
        if value.is_floating_point() and flat[0] == 0 and flat.signbit().any():
            return None  # -0.0 equals 0.0, but is not the same.
        return flat[0].item()
