"""What passes ask of a node, and the edits that they share.

Sizes are given as ints or sympy expressions, never as `SymInt`s, so comparing them adds no guard.
"""

import operator
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ..._torch_private import tree_leaves
from ...kernels.ir import Size
from ...kernels.ir.sizes import Shapes, is_dense, product, tidy

aten = torch.ops.aten
PERMUTES = (aten.permute, aten.transpose, aten.t)

# Their schemas tell all that they do. An older torch_npu traces every cast as one of its own.
_KNOWN = ("aten::", "prims::", "ascend::", "npu::_npu_dtype_cast", "npu::npu_dtype_cast")
# Views whose schemas do not say so.
_UNMARKED_ALIASES = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
# The folders of torch and of this package, whose lines are not the user's.
_LIBRARIES = (torch.__path__[0] + "/", __file__.rpartition("fx_passes")[0])
# One frame of a node's stack trace: its path, its line number and its code.
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?: {4}(.*))?')


# What a node holds


def fake_value(node: object) -> Any:
    """The fake value that tracing recorded for a node; any other argument stands for itself."""
    if not isinstance(node, Node):
        return node
    if "val" in node.meta:
        return node.meta["val"]
    return node.meta.get("example_value")  # Where Dynamo's graphs keep it.


def is_tensor(node: object) -> bool:
    """Whether its value is one ordinary tensor: neither sparse nor nested."""
    value = fake_value(node)
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def tensors_of(node: object) -> list[torch.Tensor]:
    """The fake tensors among its results."""
    return [x for x in tree_leaves(fake_value(node)) if isinstance(x, torch.Tensor)]


def is_on_npu(node: object) -> bool:
    return any(x.device.type == "npu" for x in tensors_of(node))


def bytes_of(nodes: Iterable[Node], shapes: Shapes) -> int:
    """The size of the tensors among `nodes`, with each symbol at its first call's value."""
    total = 0
    for node in filter(is_tensor, nodes):
        elements = shapes.hint(product(shape_of(node)))
        total += elements * fake_value(node).itemsize
    return total


def size_of(size: int | torch.SymInt) -> Size:
    return tidy(size.node.expr) if isinstance(size, torch.SymInt) else size


def shape_of(node: object) -> tuple[Size, ...]:
    return tuple(map(size_of, fake_value(node).shape))


def strides_of(node: object) -> tuple[Size, ...]:
    return tuple(map(size_of, fake_value(node).stride()))


def offset_of(node: object) -> Size:
    return size_of(fake_value(node).storage_offset())


def memory_order(node: object, shapes: Shapes) -> list[int]:
    """Its dimensions, from the one with the longest stride to the one with the shortest."""
    strides = [shapes.hint(stride) for stride in strides_of(node)]
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def is_contiguous(node: object) -> bool:
    return is_dense(shape_of(node), strides_of(node))


def layout_of(node: Node) -> tuple[object, ...]:
    """The shape, the strides that matter, and the device."""
    shape = shape_of(node)
    strides = [stride for size, stride in zip(shape, strides_of(node)) if size != 1]
    return shape, strides, fake_value(node).device


def same_layout(a: Node, b: Node) -> bool:
    """Whether two tensors would read the same from one storage.

    Equal shapes are not enough: the transpose of a square has the same.
    """
    if not is_tensor(b):
        return False
    tensors = tensors_of(a) + tensors_of(b)
    flags = {(x.dtype, x.is_conj(), x.is_neg()) for x in tensors}
    if len(flags) != 1:
        return False
    return layout_of(a) == layout_of(b) and offset_of(a) == offset_of(b)


# What a node does


def packet_of(node: object) -> Any:
    """`aten.add` for a call of `aten.add.Tensor`, and None for anything but such a call."""
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def argument(node: Node, position: int, name: str = "", default: Any = None) -> Any:
    """One argument of a call, whether it was passed by position or by name."""
    if position < len(node.args):
        return node.args[position]
    return node.kwargs.get(name, default)


def order_of(node: Node) -> list[int]:
    """Of a `permute`, a `transpose` or a `t`: the operand's dimension for each of the result's."""
    order = list(range(tensors_of(node)[0].dim()))
    if packet_of(node) is aten.permute:
        return [order[dim] for dim in argument(node, 1, "dims")]
    if order:
        first = argument(node, 1, "dim0", 0)
        second = argument(node, 2, "dim1", -1)
        order[first], order[second] = order[second], order[first]
    return order


def op_name(node: Node) -> str:
    """The operator's name without its overload, such as `aten.add`."""
    return str(packet_of(node) or getattr(node.target, "__name__", node.target))


def is_alias(node: Node) -> bool:
    """Whether the result shares memory with the first argument."""
    if node.target is operator.getitem:
        return is_alias(argument(node, 0))
    schema = getattr(node.target, "_schema", None)
    if schema is None or not node.args or not isinstance(node.args[0], Node):
        return False
    if packet_of(node) in _UNMARKED_ALIASES:
        return True
    return any(result.alias_info for result in schema.returns)


def storage_root(node: Node, until: tuple[object, ...] = ()) -> Node:
    """The node that allocated this one's memory, or the nearest on the way that is in `until`."""
    while is_alias(node) and packet_of(node) not in until:
        node = argument(node, 0)
    return node


def written_by(node: Node) -> list[Node]:
    """The arguments that the node changes in place."""
    schema = getattr(node.target, "_schema", None)
    if schema is None or not schema.is_mutable:
        return []
    written: list[Node] = []
    for position, formal in enumerate(schema.arguments):
        if formal.alias_info and formal.alias_info.is_write:
            # The argument may be a list of tensors.
            map_arg(argument(node, position, formal.name), written.append)
    return written


def written_in(graph: Graph) -> set[Node]:
    """The storage roots of all that the graph changes in place."""
    return {storage_root(x) for node in graph.nodes for x in written_by(node)}


def returned_from(graph: Graph) -> set[Node]:
    """The storage roots of the graph's outputs."""
    return set(map(storage_root, graph.output_node().all_input_nodes))


def positions_in(graph: Graph) -> dict[Node, int]:
    return {node: number for number, node in enumerate(graph.nodes)}


def reached(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """`start`, and all that `step` leads to from there."""
    found: set[Node] = set()
    pending = list(start)
    while pending:
        node = pending.pop()
        if node not in found:
            found.add(node)
            pending += step(node)
    return found


def descendants(start: Iterable[Node]) -> set[Node]:
    """`start`, and all that is computed from it."""
    return reached(start, lambda node: node.users)


def ancestors_within(start: Iterable[Node], within: Collection[Node]) -> set[Node]:
    """`start` and what it is computed from, as far as can be reached without leaving `within`."""

    def inside(candidates: Iterable[Node]) -> list[Node]:
        return [node for node in candidates if node in within]

    return reached(inside(start), lambda node: inside(node.all_input_nodes))


def items_of(node: Node) -> list[Node]:
    """For an operator that has several results, the nodes that each take one."""
    return [user for user in node.users if user.target is operator.getitem]


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_pure(node: Node) -> bool:
    """Whether nothing but its result shows that the node has run."""
    if node.op != "call_function":
        return node.op == "get_attr"
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return node.target is operator.getitem
    # One that gives a symbol its value is needed for that, and one with no result is a check.
    if node.meta.get("unbacked_bindings") or not schema.returns:
        return False
    return schema.name.startswith(_KNOWN) and not schema.is_mutable and not is_random(node)


def source_line(node: Node) -> str | None:
    """The innermost line outside torch that led to this node, as `path:number: code`."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return None
    user_frames = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    path, number, code = (user_frames or frames)[-1]
    return f"{path}:{number}: {code.strip()}".removesuffix(": ")


# Edits


def add_like(model: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node just before `model`, with its fake value and source line."""
    return add_valued(fake_value(model), model, target, *args, **kwargs)


def add_valued(traced_as: object, before: Node, target: Any, /, *args: Any, **kwargs: Any) -> Node:
    """A new node just before `before`, with its source line and the fake value `traced_as`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update(val=traced_as, stack_trace=before.meta.get("stack_trace"))
    return node


def add_filled(model: Node, number: object) -> Node:
    """A tensor like `model` that holds `number` everywhere. Its sizes may be symbolic."""
    value = fake_value(model)
    sizes = add_sizes(model, value.shape)
    options = {"dtype": value.dtype, "device": value.device}
    return add_like(model, aten.full.default, sizes, number, **options)


def symbolic_size(expression: str) -> int:
    """Marks a size that the generated function computes from the graph's symbols."""
    raise NotImplementedError(expression)


def add_size(before: Node, size: int | torch.SymInt) -> Node | int:
    """`size` as an argument: the number itself, or a new node if it is symbolic."""
    plain = size_of(size)
    if isinstance(plain, int):
        return plain
    return add_valued(size, before, symbolic_size, str(plain))


def add_sizes(before: Node, sizes: Iterable[int | torch.SymInt]) -> list[Node | int]:
    return [add_size(before, size) for size in sizes]


def replace(old: Node, new: Node) -> None:
    """Use `new` instead of `old`, and remove the work that only fed `old`."""
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    remove_unused(old.graph, [old])


def replace_all(replacements: dict[Node, Node]) -> None:
    """Use each value of `replacements` instead of its key.

    Each user is visited once. One node at a time, a user of a long list would take quadratic time.
    """

    def replacement(node: Node) -> Node:
        return replacements.get(node, node)

    users = dict.fromkeys(user for node in replacements for user in node.users)
    for user in users:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), replacement)


def remove_unused(graph: Graph, suspects: Iterable[Node]) -> None:
    """Erase each of `suspects` that is pure and has no user, and then what only fed it."""
    pending = list(suspects)
    while pending:
        node = pending.pop()
        removable = is_pure(node) or node.target is symbolic_size
        if removable and not node.users and not node._erased:
            pending += node.all_input_nodes
            graph.erase_node(node)


def tangents_of(graph: Graph) -> list[Node]:
    """The inputs of a joint or backward graph that are the gradients of the forward's outputs."""
    inputs = graph.find_nodes(op="placeholder")
    return [node for node in inputs if node.name.startswith("tangents")]


def backward_of(graph: Graph) -> set[Node]:
    """The nodes that need the gradient of some output."""
    return descendants(tangents_of(graph)) - {graph.output_node()}
