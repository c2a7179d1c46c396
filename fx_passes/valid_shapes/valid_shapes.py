"""Turns the valid shapes of padded tiles into sizes, which kernels then take as loop bounds.

Tracing leaves the markers of `ops.tile_markers` in the graph, with each extent as a tensor. Here
each extent becomes a symbol, and each marker its `box` overload, which lowering knows:

    tile_mask(x, 0, [rows, None])    ->    tile_mask.box(x, 0, [u0, 12])

With sizes that can be compared, `masks.py` then removes work on padding, and `assembly.py` removes
copies.
"""

from torch.fx import Graph, Node

from ..._torch_private import tree_leaves
from ..graph import Context, nodes
from ..graph.nodes import aten, fake_value, packet_of
from ..ops.tile_markers import ops
from .assembly import assemble_in_place
from .extents import Extents, sizes_of
from .masks import bound_matmuls, merge_masks

_MARKERS = (ops.tile_mask.default, ops.tile_window.default, ops.tile_place.default)


def run(graph: Graph, context: Context) -> Graph:
    found = [node for node in graph.nodes if node.target in (ops.tile_infer.default, *_MARKERS)]
    if not found:
        return graph
    any_tensor = tree_leaves(fake_value(found[0]))[0]
    extents = Extents(graph, context.shapes, any_tensor.fake_mode.shape_env)
    descriptions = []
    for node in found:
        if node.target is ops.tile_infer.default:
            extents.infer(node)
        else:
            descriptions.append(_give_sizes(node, extents))
    for description in dict.fromkeys(descriptions):
        context.record(description)
    _remove_extent_tensors(graph, extents)
    context.shapes = extents.bounds.shapes()

    merge_masks(graph, context)
    bound_matmuls(graph, context)
    assemble_in_place(graph, context)
    return graph


def _give_sizes(node: Node, extents: Extents) -> str:
    """Switch a marker to its `box` overload, and say what it does."""
    args = [nodes.argument(node, position) for position in range(len(node.args))]
    is_place = node.target is ops.tile_place.default
    shape = fake_value(args[1] if is_place else node).shape
    box = extents.box(node, args[-1], shape)
    text = f"a tile of shape {list(sizes_of(shape))} has valid shape {list(sizes_of(box))}"

    if node.target is not ops.tile_mask.default:  # The others have a whole tensor and offsets.
        whole = fake_value(args[0]).shape
        offsets = args[2]
        args[2] = nodes.add_sizes(node, extents.starts(node, box, shape, whole, offsets))
        verb = "written" if is_place else "read"
        text += f", and is {verb} at {list(sizes_of(offsets))} of {list(sizes_of(whole))}"
    args[-1] = nodes.add_sizes(node, box)
    node.args = tuple(args)
    node.target = packet_of(node).box
    return text


def _remove_extent_tensors(graph: Graph, extents: Extents) -> None:
    """One that is returned, or saved for the backward, is made again from its number."""
    for call in reversed(graph.find_nodes(op="call_function", target=ops.tile_infer.default)):
        for extent in list(call.users):
            for user in list(extent.users):
                if user.target is aten.div.Tensor and user.args[0] is not extent:  # A mean.
                    user.update_arg(1, nodes.add_size(user, extents.numbers[extent]))
            if extent.users:
                extent.replace_all_uses_with(extents.as_tensor(extent))
            graph.erase_node(extent)
        graph.erase_node(call)
