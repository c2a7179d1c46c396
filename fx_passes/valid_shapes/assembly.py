"""Makes `assemble` write its box instead of copying all of `out`.

Tracing turns each `assemble` into a new tensor, a `tile_place`, and copies the last of them back
into the input. A kernel that does both stores only the box. Where none can, the `tile_place`
becomes a `tile_write_`, which copies the box in alone.
"""

from typing import Any

from torch.fx import Graph, Node

from ...kernels.ir import ITEM_BYTES
from ..graph import Context, leave_in_eager, nodes
from ..graph.nodes import aten, fake_value, is_alias, shape_of, storage_root, strides_of
from ..ops.tile_markers import ops
from .extents import sizes_of


def assemble_in_place(graph: Graph, context: Context) -> None:
    for place in graph.find_nodes(op="call_function", target=ops.tile_place.box):
        out = place.args[0]
        result = _after_write(place)
        if _is_left_to_a_kernel(place, result, context) or not _may_overwrite(out, place, result):
            continue
        write = nodes.add_valued(fake_value(out), place, ops.tile_write_.default, *place.args)
        leave_in_eager(write, "it copies a tile's valid elements into place, and nothing else")
        nodes.replace(result, write)
        for user in list(write.users):
            if user.target is aten.copy_.default and user.args == (storage_root(out), write):
                user.replace_all_uses_with(write)  # The input has its new value already.
                graph.erase_node(user)


def _after_write(place: Node) -> Node:
    """The node that stands for `out` after the write: tracing adds a `copy` for its strides."""
    if len(place.users) == 1:
        (user,) = place.users
        if user.target is aten.copy.default and user.args == (place.args[0], place):
            return user
    return place


def _is_left_to_a_kernel(place: Any, result: Node, context: Context) -> bool:
    """Whether a kernel would write no more than it must."""
    out, tile, starts, box = place.args
    root = storage_root(out)
    if root.op != "placeholder":
        is_static = all(isinstance(size, int) for size in (*starts, *box))
        return is_static or not _is_assembled(out)  # A new tensor has to be filled once anyway.

    is_only_written_back = [user.target for user in result.users] == [aten.copy_.default]
    has_no_other_reader = all(user in (place, result, *result.users) for user in out.users)
    if out is not root or not (is_only_written_back and has_no_other_reader):
        return False
    value = fake_value(out)
    has_known_type = str(value.dtype).removeprefix("torch.") in ITEM_BYTES
    if not (has_known_type and context.has_kernels(value.device)):
        return False
    extents = sizes_of(box)
    # A dimension of size 1 has no loop that could run for no elements.
    has_loops = all(
        extent == 1 or 1 not in (tile_size, out_size)
        for extent, tile_size, out_size in zip(extents, shape_of(tile), shape_of(out))
    )
    return has_loops and 0 not in extents


def _is_assembled(node: Any) -> bool:
    """Whether it is the result of an `assemble`."""
    if node.target is aten.copy.default:
        node = node.args[1]
    return node.target in (ops.tile_place.box, ops.tile_write_.default)


def _readers(tensor: Node) -> set[Node]:
    """The users of the tensor and of its views."""

    def views(node: Node) -> list[Node]:
        return [user for user in node.users if is_alias(user) and user.args[0] is node]

    return {user for alias in nodes.reached([tensor], views) for user in alias.users}


def _is_returned(node: Node) -> bool:
    return any(reader.op == "output" for reader in _readers(node))


def _may_overwrite(out: Node, place: Node, result: Node) -> bool:
    """Whether nothing needs the old elements, and nothing can tell the result from a new tensor."""
    root = storage_root(out)
    tile = nodes.argument(place, 1)
    if strides_of(out) != strides_of(result) or storage_root(tile) is root:
        return False
    later = [reader for reader in _readers(root) if reader > place and reader is not result]
    if root.op != "placeholder":
        return not later and nodes.is_pure(root) and root.op == "call_function"

    if len(later) != 1:
        return False
    (write_back,) = later
    if write_back.target is not aten.copy_.default or write_back.args[0] is not root:
        return False
    # The input is written early, so it must be this very tensor that ends up in it.
    final = nodes.argument(write_back, 1)
    while final is not result:
        if not _is_assembled(final) or _is_returned(final):
            return False
        final = final.args[0]
    return not _is_returned(result)
