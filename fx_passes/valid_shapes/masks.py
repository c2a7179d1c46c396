"""Uses what masks say of a tile's padding: to drop other masks, and to shrink matmuls."""

from typing import Any

from torch.fx import Graph, Node

from ..graph import Context, nodes
from ..graph.nodes import aten, fake_value, is_alias, packet_of, shape_of
from ..ops.tile_markers import ops
from .extents import Number, sizes_of

Box = list[Number]

# These keep zeros as zeros, and move them only with their dimensions.
_RELABELS = (*nodes.PERMUTES, aten.alias, aten.detach, aten._to_copy)


def merge_masks(graph: Graph, context: Context) -> None:
    """Remove each mask that changes nothing, and the inner of two if the outer hides it."""
    returned = nodes.returned_from(graph)
    for mask in [node for node in graph.nodes if _is_mask(node)]:
        source = nodes.argument(mask, 0)
        if _changes_nothing(mask, context) and mask not in returned and _can_stand_in(source, mask):
            nodes.replace(mask, source)
        elif _is_mask(source) and _is_within(_box_of(mask), _box_of(source), context):
            mask.update_arg(0, source.args[0])
            nodes.remove_unused(graph, [source])


def _changes_nothing(mask: Node, context: Context) -> bool:
    source, fill, _ = mask.args
    if sizes_of(_box_of(mask)) == shape_of(mask):
        return True
    nonzero = _nonzero_box(source) if fill == 0 else None
    return nonzero is not None and _is_within(nonzero, _box_of(mask), context)


def _can_stand_in(source: Node, mask: Node) -> bool:
    """Whether `source` can stand in for a copy of itself: views of the copy need its strides."""
    root = nodes.storage_root(source)
    is_changed = any(root in nodes.written_by(user) for user in root.users)
    return not is_changed and nodes.strides_of(source) == nodes.strides_of(mask)


def bound_matmuls(graph: Graph, context: Context) -> None:
    """Hand the device's library only the part of a product that is not known to be zero."""

    def smaller(a: Number, b: Number) -> Number:
        """Either would be right, so `b` will do if that cannot be proved."""
        return a if _is_within([a], [b], context) else b

    for node in graph.nodes:
        if node.target not in (aten.mm.default, aten.bmm.default):
            continue
        left_operand, right_operand = node.args
        left = _nonzero_box(left_operand) or list(fake_value(left_operand).shape)
        right = _nonzero_box(right_operand) or list(fake_value(right_operand).shape)
        if sizes_of(left) == shape_of(left_operand) and sizes_of(right) == shape_of(right_operand):
            continue

        batch = [smaller(a, b) for a, b in zip(left[:-2], right[:-2])]
        inner = smaller(left[-1], right[-2])
        box = [*batch, left[-2], right[-1]]
        clear = not _is_read_only_within(node, box, context)
        sizes = nodes.add_sizes(node, (*box, inner))
        nodes.replace(node, nodes.add_like(node, ops.tile_matmul.default, *node.args, clear, sizes))
        whole = f"{nodes.op_name(node)} of shape {list(shape_of(node))}"
        part = f"{list(sizes_of(box))}, over an inner size of {nodes.size_of(inner)}"
        context.record(f"{whole} computes only {part}")


def _is_read_only_within(node: Node, box: Box, context: Context) -> bool:
    """Whether every reader masks away all that lies outside `box`, which may then hold anything."""
    for user in node.users:
        if packet_of(user) in _RELABELS and is_alias(user):
            if not _is_read_only_within(user, _relabelled(user, box), context):
                return False
        elif not (_is_mask(user) and _is_within(_box_of(user), box, context)):
            return False
    return True


def _is_mask(node: object) -> bool:
    return getattr(node, "target", None) is ops.tile_mask.box


def _box_of(marker: Any) -> Box:
    return list(map(fake_value, marker.args[-1]))


def _is_within(inner: Box, outer: Box, context: Context) -> bool:
    return all(map(context.shapes.at_most, sizes_of(inner), sizes_of(outer)))


def _nonzero_box(node: Any) -> Box | None:
    """A box outside which the tensor is known to be zero."""
    if node.target is ops.tile_window.box or (_is_mask(node) and node.args[1] == 0):
        return _box_of(node)
    if packet_of(node) not in _RELABELS:
        return None
    box = _nonzero_box(node.args[0])
    return None if box is None else _relabelled(node, box)


def _relabelled(node: Node, box: Box) -> Box:
    """A box of the operand of one of `_RELABELS`, as a box of its result."""
    if packet_of(node) in nodes.PERMUTES:
        return [box[dim] for dim in nodes.order_of(node)]
    return box
