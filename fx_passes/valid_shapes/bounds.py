"""Turns the valid shapes of padded tiles into sizes, which kernels then take as loop bounds."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from ..._torch_private.basics import tree_leaves
from ..graph import nodes
from ..graph.context import Context
from ..graph.nodes import packet_of, shape_of, traced
from ..lowering import tiles  # noqa: F401  Registers the rules of the markers.
from ..ops.tile_markers import ops
from . import assemble_in_place
from .extents import Extents, Number, number_of, sizes_of

aten = torch.ops.aten

_MARKERS = (ops.tile_mask.default, ops.tile_window.default, ops.tile_place.default)
_RELABELS = (aten.t, aten.transpose, aten.permute, aten.alias, aten.detach, aten._to_copy)


def run(graph: Graph, context: Context) -> Graph:
    found = [node for node in graph.nodes if node.target in (ops.tile_infer.default, *_MARKERS)]
    if not found:
        return graph
    values = tree_leaves(traced(found[0]))
    extents = Extents(graph, context.shapes, values[0].fake_mode.shape_env)
    described: dict[str, None] = {}
    for node in found:
        if node.target is ops.tile_infer.default:
            extents.infer(node)
        else:
            described[_give_sizes(node, extents)] = None
    for description in described:
        context.record(description)
    _retire_extent_tensors(graph, extents)
    context.shapes = extents.bounds.shapes()
    _merge_masks(graph, context)
    _bound_matmuls(graph, context)
    assemble_in_place.rewrite(graph, context)
    return graph


def _give_sizes(node: Node, extents: Extents) -> str:
    """Switch a marker to its `box` overload, and say what it does."""
    arguments: Any = node.args
    *leading, tensors = arguments
    is_place = node.target is ops.tile_place.default
    shape = traced(leading[1] if is_place else node).shape
    box = extents.box(node, tensors, shape)
    text = f"a tile of shape {list(sizes_of(shape))} has valid shape {list(sizes_of(box))}"
    if node.target is not ops.tile_mask.default:
        whole, offsets = traced(leading[0]).shape, leading[2]
        starts = extents.starts(node, box, shape, whole, offsets)
        leading[2] = [nodes.add_size(node, start) for start in starts]
        where = f"{list(sizes_of(list(map(number_of, offsets))))} of {list(sizes_of(whole))}"
        text += f", and is {'written' if is_place else 'read'} at {where}"
    node.args = (*leading, [nodes.add_size(node, extent) for extent in box])
    node.target = packet_of(node).box
    return text


def _retire_extent_tensors(graph: Graph, extents: Extents) -> None:
    for call in reversed(graph.find_nodes(op="call_function", target=ops.tile_infer.default)):
        for extent in list(call.users):
            for user in list(extent.users):
                if user.target is aten.div.Tensor and user.args[0] is not extent:  # A mean.
                    user.update_arg(1, nodes.add_size(user, extents.numbers[extent]))
            if extent.users:
                extent.replace_all_uses_with(extents.as_tensor(extent))
            graph.erase_node(extent)
        graph.erase_node(call)


def _is_mask(node: Any) -> bool:
    return getattr(node, "target", None) is ops.tile_mask.box


def _box_of(marker: Any) -> list[Number]:
    return list(map(number_of, marker.args[-1]))


def _is_within(inner: list[Number], outer: list[Number], context: Context) -> bool:
    return all(map(context.shapes.at_most, sizes_of(inner), sizes_of(outer)))


def _merge_masks(graph: Graph, context: Context) -> None:
    escaping = {nodes.storage_root(node) for node in graph.output_node().all_input_nodes}
    for node in [node for node in graph.nodes if _is_mask(node)]:
        source, fill, _ = node.args
        known = _zero_outside(source) if fill == 0 else None
        changes_nothing = sizes_of(_box_of(node)) == shape_of(node) or (
            known is not None and _is_within(known, _box_of(node), context)
        )
        if changes_nothing and node not in escaping and _is_stable_like(source, node):
            nodes.replace(node, source)
        elif _is_mask(source) and _is_within(_box_of(node), _box_of(source), context):
            node.update_arg(0, source.args[0])
            nodes.remove_unused(graph, [source])


def _is_stable_like(source: Node, mask: Node) -> bool:
    """Whether `source` can stand in for a copy of itself: views of the copy need its strides."""
    root = nodes.storage_root(source)
    is_changed = any(root in nodes.written_by(user) for user in root.users)
    return not is_changed and nodes.strides_of(source) == nodes.strides_of(mask)


def _zero_outside(node: Any) -> list[Number] | None:
    """A box outside which the tensor is known to be zero."""
    if node.target is ops.tile_window.box or (_is_mask(node) and node.args[1] == 0):
        return _box_of(node)
    if packet_of(node) in _RELABELS and (box := _zero_outside(node.args[0])) is not None:
        return _relabelled(node, box)
    return None


def _relabelled(node: Any, box: list[Number]) -> list[Number]:
    if packet_of(node) is aten.permute:
        return [box[dim] for dim in node.args[1]]
    if packet_of(node) in (aten.t, aten.transpose):
        first, second = node.args[1:] or (0, -1)
        box[first], box[second] = box[second], box[first]
    return box


def _bound_matmuls(graph: Graph, context: Context) -> None:
    """Hand the device's library only the part of a product that is not known to be zero."""
    for node in graph.nodes:
        if node.target not in (aten.mm.default, aten.bmm.default):
            continue
        shapes = [list(traced(operand).shape) for operand in node.args]
        a, b = (_zero_outside(operand) or shape for operand, shape in zip(node.args, shapes))
        if [sizes_of(a), sizes_of(b)] == list(map(sizes_of, shapes)):
            continue
        shared = [*zip(a[:-2], b[:-2]), (a[-1], b[-2])]
        *batch, inner = (x if _is_within([x], [y], context) else y for x, y in shared)
        box = [*batch, a[-2], b[-1]]
        clear = not _is_read_within(node, box, context)
        sizes = [nodes.add_size(node, size) for size in (*box, inner)]
        nodes.replace(node, nodes.add_like(node, ops.tile_matmul.default, *node.args, clear, sizes))
        context.record(
            f"{nodes.op_name(node)} of shape {list(shape_of(node))} computes only "
            f"{list(sizes_of(box))}, over an inner size of {nodes.size_of(inner)}"
        )


def _is_read_within(node: Node, box: list[Number], context: Context) -> bool:
    return all(
        _is_read_within(user, _relabelled(user, list(box)), context)
        if packet_of(user) in _RELABELS and nodes.is_alias(user)
        else _is_mask(user) and _is_within(_box_of(user), box, context)
        for user in node.users
    )
