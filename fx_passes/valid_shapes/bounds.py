"""Turns the valid shapes of padded tiles into sizes, which kernels then take as loop bounds."""

from typing import Any

from torch.fx import Graph, Node

from ..._torch_private import tree_leaves
from ...kernels.ir import ITEM_BYTES
from ..graph import Context, leave_in_eager, nodes
from ..graph.nodes import aten, is_alias, packet_of, shape_of, storage_root, strides_of, traced
from ..ops.tile_markers import ops
from .extents import Extents, Number, sizes_of

_MARKERS = (ops.tile_mask.default, ops.tile_window.default, ops.tile_place.default)
_RELABELS = (*nodes.PERMUTES, aten.alias, aten.detach, aten._to_copy)


def run(graph: Graph, context: Context) -> Graph:
    found = [node for node in graph.nodes if node.target in (ops.tile_infer.default, *_MARKERS)]
    if not found:
        return graph
    extents = Extents(graph, context.shapes, tree_leaves(traced(found[0]))[0].fake_mode.shape_env)
    described = []
    for node in found:
        if node.target is ops.tile_infer.default:
            extents.infer(node)
        else:
            described.append(_give_sizes(node, extents))
    for description in dict.fromkeys(described):
        context.record(description)
    _retire_extent_tensors(graph, extents)
    context.shapes = extents.bounds.shapes()
    _merge_masks(graph, context)
    _bound_matmuls(graph, context)
    _assemble_in_place(graph, context)
    return graph


def _give_sizes(node: Node, extents: Extents) -> str:
    """Switch a marker to its `box` overload, and say what it does."""
    *leading, tensors = (nodes.argument(node, n) for n in range(len(node.args)))
    is_place = node.target is ops.tile_place.default
    shape = traced(leading[1] if is_place else node).shape
    box = extents.box(node, tensors, shape)
    text = f"a tile of shape {list(sizes_of(shape))} has valid shape {list(sizes_of(box))}"
    if node.target is not ops.tile_mask.default:
        whole, offsets = traced(leading[0]).shape, leading[2]
        starts = extents.starts(node, box, shape, whole, offsets)
        leading[2] = nodes.add_sizes(node, starts)
        where = f"{list(sizes_of(offsets))} of {list(sizes_of(whole))}"
        text += f", and is {'written' if is_place else 'read'} at {where}"
    node.args = (*leading, nodes.add_sizes(node, box))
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


def _is_mask(node: object) -> bool:
    return getattr(node, "target", None) is ops.tile_mask.box


def _box_of(marker: Any) -> list[Number]:
    return list(map(traced, marker.args[-1]))


def _is_within(inner: list[Number], outer: list[Number], context: Context) -> bool:
    return all(map(context.shapes.at_most, sizes_of(inner), sizes_of(outer)))


def _merge_masks(graph: Graph, context: Context) -> None:
    escaping = nodes.returned_from(graph)
    for node in [node for node in graph.nodes if _is_mask(node)]:
        source, fill, _ = node.args
        known = _zero_outside(source) if fill == 0 else None
        is_zero_already = known is not None and _is_within(known, _box_of(node), context)
        changes_nothing = is_zero_already or sizes_of(_box_of(node)) == shape_of(node)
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


def _relabelled(node: Node, box: list[Number]) -> list[Number]:
    return [box[dim] for dim in nodes.order_of(node)] if packet_of(node) in nodes.PERMUTES else box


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
        sizes = nodes.add_sizes(node, (*box, inner))
        nodes.replace(node, nodes.add_like(node, ops.tile_matmul.default, *node.args, clear, sizes))
        whole = f"{nodes.op_name(node)} of shape {list(shape_of(node))}"
        part = f"{list(sizes_of(box))}, over an inner size of {nodes.size_of(inner)}"
        context.record(f"{whole} computes only {part}")


def _is_read_within(node: Node, box: list[Number], context: Context) -> bool:
    views = [user for user in node.users if packet_of(user) in _RELABELS and is_alias(user)]
    others = (user for user in node.users if user not in views)
    is_masked = all(_is_mask(user) and _is_within(_box_of(user), box, context) for user in others)
    return is_masked and all(_is_read_within(x, _relabelled(x, box), context) for x in views)


def _assemble_in_place(graph: Graph, context: Context) -> None:
    """Makes `assemble` write its box instead of copying `out`.

    Tracing turns each `assemble` into a new tensor, and copies the last of them back into the
    input. A kernel that does both stores only the box. Where none can, the box is copied in alone.
    """
    for node in graph.find_nodes(op="call_function", target=ops.tile_place.box):
        result = _copied_back(node)
        base = node.args[0]
        if _is_one_kernel(node, result, context) or not _may_overwrite(base, node, result):
            continue
        write = nodes.add_valued(traced(base), node, ops.tile_write_.default, *node.args)
        leave_in_eager(write, "it copies a tile's valid cells into place, and nothing else")
        nodes.replace(result, write)
        for user in list(write.users):
            if user.target is aten.copy_.default and user.args == (storage_root(base), write):
                user.replace_all_uses_with(write)
                graph.erase_node(user)


def _copied_back(place: Node) -> Node:
    """The node that stands for `out` after the write: tracing adds a `copy` for its strides."""
    user = next(iter(place.users), None)
    is_copy = user and user.target is aten.copy.default and user.args == (place.args[0], place)
    return user if user and is_copy and len(place.users) == 1 else place


def _is_one_kernel(place: Any, result: Node, context: Context) -> bool:
    base, tile, starts, box = place.args
    root, value = storage_root(base), traced(base)
    if root.op != "placeholder":
        is_static = all(isinstance(size, int) for size in (*starts, *box))
        return is_static or not _is_assembled(base)  # A new tensor has to be filled once anyway.
    extents = sizes_of(box)
    dims = zip(extents, shape_of(tile), shape_of(base))
    return (
        base is root
        and [user.target for user in result.users] == [aten.copy_.default]
        and str(value.dtype).removeprefix("torch.") in ITEM_BYTES
        and context.has_kernels(value.device)
        and 0 not in extents
        # A dimension of size 1 has no loop that could run for no cells.
        and all(1 not in own or extent == 1 for extent, *own in dims)
        and all(user in (place, result, *result.users) for user in base.users)
    )


def _is_assembled(node: Any) -> bool:
    if node.target is aten.copy.default:
        node = node.args[1]
    return node.target in (ops.tile_place.box, ops.tile_write_.default)


def _aliases(node: Node) -> set[Node]:
    return nodes.reached([node], lambda x: (u for u in x.users if is_alias(u) and u.args[0] is x))


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" for alias in _aliases(node) for user in alias.users)


def _may_overwrite(base: Node, place: Node, result: Node) -> bool:
    """Whether nothing needs the old cells, and nothing can tell the result from a new tensor."""
    root = storage_root(base)
    if strides_of(base) != strides_of(result) or storage_root(place.args[1]) is root:  # type: ignore[arg-type]
        return False
    readers = {user for alias in _aliases(root) for user in alias.users}
    later = [user for user in readers if user > place and user is not result]
    if root.op != "placeholder":
        return not later and nodes.is_pure(root) and root.op == "call_function"
    if len(later) != 1 or later[0].target is not aten.copy_.default or later[0].args[0] is not root:
        return False
    # The input is written early, so it must be this very tensor that ends up in it.
    final: Any = later[0].args[1]
    while final is not result:
        if not _is_assembled(final) or _is_returned(final):
            return False
        final = final.args[0]
    return not _is_returned(result)
