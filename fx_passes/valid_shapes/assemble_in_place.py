"""The end of the `valid_shapes` pass: makes `assemble` write its box instead of copying `out`.

Tracing turns each `assemble` into a new tensor, and copies the last of them back into the input. A
kernel that does both stores only the box. Where no kernel can, the box is copied in by itself.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from ...kernels.ir import ITEM_BYTES
from ...kernels.reasons import Cause
from ..graph import nodes
from ..graph.context import EAGER_REASON, Context
from ..graph.nodes import shape_of, storage_root, strides_of, traced
from ..ops.tile_markers import ops
from .extents import number_of, sizes_of

aten = torch.ops.aten


def rewrite(graph: Graph, context: Context) -> None:
    for node in graph.find_nodes(op="call_function", target=ops.tile_place.box):
        result = _copied_back(node)
        base: Any = node.args[0]
        if _is_one_kernel(node, result, context) or not _may_overwrite(base, node, result):
            continue
        write = nodes.add_like(node, ops.tile_write_.default, *node.args)
        write.meta["val"] = traced(base)
        write.meta[EAGER_REASON] = Cause.BOOKKEEPING.because(
            "it copies a tile's valid cells into place, and nothing else"
        )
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
    extents = sizes_of(list(map(number_of, box)))
    return (
        base is root
        and [user.target for user in result.users] == [aten.copy_.default]
        and str(value.dtype).removeprefix("torch.") in ITEM_BYTES
        and not isinstance(context.target_for(value.device), str)
        and 0 not in extents
        # A dimension of size 1 has no loop that could run for no cells.
        and all(1 not in own or extent == 1 for extent, *own in _dims(extents, tile, base))
        and all(user in (place, result, *result.users) for user in base.users)
    )


def _dims(extents: Any, tile: Node, base: Node) -> Any:
    return zip(extents, shape_of(tile), shape_of(base))


def _is_assembled(node: Any) -> bool:
    if node.target is aten.copy.default:
        node = node.args[1]
    return node.target in (ops.tile_place.box, ops.tile_write_.default)


def _aliases(node: Node) -> list[Node]:
    views = [user for user in node.users if nodes.is_alias(user) and user.args[0] is node]
    return [node, *(alias for view in views for alias in _aliases(view))]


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


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" for alias in _aliases(node) for user in alias.users)
