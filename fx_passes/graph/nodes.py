"""What passes ask of a node, and the edits that they share."""

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from ..._torch_private import tree_leaves
from ...kernels.ir import Size
from ...kernels.ir.sizes import Shapes, is_dense, product, tidy

aten = torch.ops.aten
# Their schemas tell all that they do. An older torch_npu traces every cast as one of its own.
_KNOWN = ("aten::", "prims::", "ascend::", "npu::_npu_dtype_cast", "npu::npu_dtype_cast")
PERMUTES = (aten.permute, aten.transpose, aten.t)
_UNMARKED_ALIASES = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_LIBRARIES = (torch.__path__[0] + "/", __file__.rpartition("fx_passes")[0])
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?: {4}(.*))?')


def traced(node: object) -> Any:
    """The fake value that tracing recorded for a node; any other argument stands for itself."""
    if not isinstance(node, Node):
        return node
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")  # Dynamo's.


def is_tensor(node: object) -> bool:
    value = traced(node)
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def tensors_of(node: object) -> list[torch.Tensor]:
    return [x for x in tree_leaves(traced(node)) if isinstance(x, torch.Tensor)]


def is_on_npu(node: object) -> bool:
    return any(x.device.type == "npu" for x in tensors_of(node))


def bytes_of(nodes: Iterable[Node], shapes: Shapes) -> int:
    tensors = filter(is_tensor, nodes)
    return sum(shapes.hint(product(shape_of(x))) * traced(x).itemsize for x in tensors)


def size_of(size: int | torch.SymInt) -> Size:
    return tidy(size.node.expr) if isinstance(size, torch.SymInt) else size


def shape_of(node: object) -> tuple[Size, ...]:
    return tuple(map(size_of, traced(node).shape))


def strides_of(node: object) -> tuple[Size, ...]:
    return tuple(map(size_of, traced(node).stride()))


def offset_of(node: object) -> Size:
    return size_of(traced(node).storage_offset())


def is_contiguous(node: object) -> bool:
    return is_dense(shape_of(node), strides_of(node))


def layout_of(node: Node) -> tuple[object, ...]:
    """The shape, the strides that matter, and the device."""
    steps = [step for size, step in zip(shape_of(node), strides_of(node)) if size != 1]
    return shape_of(node), steps, traced(node).device


def same_layout(a: Node, b: Node) -> bool:
    """Equal shapes are not enough: the transpose of a square has the same."""
    flags = {(x.dtype, x.is_conj(), x.is_neg()) for x in tensors_of([traced(a), traced(b)])}
    is_alike = is_tensor(b) and len(flags) == 1
    return is_alike and (layout_of(a), offset_of(a)) == (layout_of(b), offset_of(b))


def packet_of(node: object) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def argument(node: Node, position: int, name: str = "", default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def order_of(node: Node) -> list[int]:
    """Of a `permute`, a `transpose` or a `t`: the operand's dimension for each of the result's."""
    order = list(range(tensors_of(node)[0].dim()))
    if packet_of(node) is aten.permute:
        return [order[dim] for dim in argument(node, 1, "dims")]
    if order:
        a, b = argument(node, 1, "dim0", 0), argument(node, 2, "dim1", -1)
        order[a], order[b] = order[b], order[a]
    return order


def op_name(node: Node) -> str:
    return str(packet_of(node) or getattr(node.target, "__name__", node.target))


def is_alias(node: Node) -> bool:
    """Whether the result shares memory with the first argument."""
    if node.target is operator.getitem:
        return is_alias(argument(node, 0))
    schema = getattr(node.target, "_schema", None)
    if schema is None or not node.args or not isinstance(node.args[0], Node):
        return False
    return packet_of(node) in _UNMARKED_ALIASES or any(r.alias_info for r in schema.returns)


def storage_root(node: Node, until: tuple[object, ...] = ()) -> Node:
    """The node that allocated this one's memory, or the nearest on the way that is in `until`."""
    while is_alias(node) and packet_of(node) not in until:
        node = argument(node, 0)
    return node


def written_by(node: Node) -> list[Node]:
    """The arguments that the node changes in place."""
    schema = getattr(node.target, "_schema", None)
    written: list[Node] = []
    for position, formal in enumerate(schema.arguments if schema and schema.is_mutable else ()):
        if formal.alias_info and formal.alias_info.is_write:
            torch.fx.map_arg(argument(node, position, formal.name), written.append)
    return written


def written_in(graph: Graph) -> set[Node]:
    return {storage_root(x) for node in graph.nodes for x in written_by(node)}


def returned_from(graph: Graph) -> set[Node]:
    return set(map(storage_root, graph.output_node().all_input_nodes))


def positions_in(graph: Graph) -> dict[Node, int]:
    return {node: number for number, node in enumerate(graph.nodes)}


def reached(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """`start`, and all that `step` leads to from there."""
    found, pending = set[Node](), list(start)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += step(node)
    return found


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_pure(node: Node) -> bool:
    """Whether nothing but its result shows that the node has run."""
    if node.op != "call_function":
        return node.op == "get_attr"
    if (schema := getattr(node.target, "_schema", None)) is None:
        return node.target is operator.getitem
    if node.meta.get("unbacked_bindings") or not schema.returns:
        return False
    return schema.name.startswith(_KNOWN) and not schema.is_mutable and not is_random(node)


def source_line(node: Node) -> str | None:
    """The innermost line outside torch that led to this node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    lines = (f"{path}:{line}: {code.strip()}" for path, line, code in (own or frames)[-1:])
    return next(lines, "").removesuffix(": ") or None


def add_like(model: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node just before `model`, with its traced value and source line."""
    return add_valued(traced(model), model, target, *args, **kwargs)


def add_valued(traced_as: object, before: Node, target: Any, /, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta.update(val=traced_as, stack_trace=before.meta.get("stack_trace"))
    return node


def add_filled(model: Node, number: object) -> Node:
    """A tensor like `model` that holds `number` everywhere. Its sizes may be symbolic."""
    value = traced(model)
    sizes = add_sizes(model, value.shape)
    return add_like(model, aten.full.default, sizes, number, dtype=value.dtype, device=value.device)


def symbolic_size(expression: str) -> int:
    """Marks a size that the generated function computes from the graph's symbols."""
    raise NotImplementedError(expression)


def add_size(before: Node, size: int | torch.SymInt) -> Node | int:
    plain = size_of(size)
    return plain if isinstance(plain, int) else add_valued(size, before, symbolic_size, str(plain))


def add_sizes(before: Node, sizes: Iterable[int | torch.SymInt]) -> list[Node | int]:
    return [add_size(before, size) for size in sizes]


def replace(old: Node, new: Node) -> None:
    """Use `new` instead of `old`, and remove the work that only fed `old`."""
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    remove_unused(old.graph, [old])


def replace_all(replacements: dict[Node, Node]) -> None:
    """Visits each user once. One at a time, a user of a long list would take quadratic time."""
    for user in {user: None for node in replacements for user in node.users}:
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda x: replacements.get(x, x))


def remove_unused(graph: Graph, suspects: Iterable[Node]) -> None:
    pending = list(suspects)
    while pending:
        node = pending.pop()
        removable = is_pure(node) or node.target is symbolic_size
        if removable and not node.users and not node._erased:
            pending += node.all_input_nodes
            graph.erase_node(node)


def tangents_of(graph: Graph) -> list[Node]:
    return [n for n in graph.find_nodes(op="placeholder") if n.name.startswith("tangents")]
