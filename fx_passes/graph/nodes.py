"""What passes ask of a node, and the edits that they share."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from ...kernels.ir import Size
from ...kernels.ir.sizes import is_dense, tidy

aten = torch.ops.aten

_UNMARKED_ALIASES = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)
_FRAME = re.compile(r'File "(.*)", line (\d+), in .*\n(?: {4}(.*))?')


def traced(node: Any) -> Any:
    """The fake value that tracing recorded for a node; any other argument stands for itself."""
    if not isinstance(node, Node):
        return node
    return node.meta["val"] if "val" in node.meta else node.meta.get("example_value")  # Dynamo's.


def is_tensor(node: Any) -> bool:
    value = traced(node)
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested


def size_of(size: int | torch.SymInt) -> Size:
    return tidy(size.node.expr) if isinstance(size, torch.SymInt) else size


def shape_of(node: Any) -> tuple[Size, ...]:
    return tuple(map(size_of, traced(node).shape))


def strides_of(node: Any) -> tuple[Size, ...]:
    return tuple(map(size_of, traced(node).stride()))


def offset_of(node: Any) -> Size:
    return size_of(traced(node).storage_offset())


def is_contiguous(node: Any) -> bool:
    return is_dense(shape_of(node), strides_of(node))


def same_layout(a: Node, b: Node) -> bool:
    """Equal shapes are not enough: the transpose of a square has the same."""

    def layout(node: Node) -> tuple[object, ...]:
        value, shape = traced(node), shape_of(node)
        steps = [step for size, step in zip(shape, strides_of(node)) if size != 1]
        flags = value.dtype, value.device, value.is_conj(), value.is_neg()
        return shape, steps, offset_of(node), flags

    return is_tensor(b) and layout(a) == layout(b)


def packet_of(node: Any) -> Any:
    return getattr(getattr(node, "target", None), "overloadpacket", None)


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def op_name(node: Node) -> str:
    return str(packet_of(node) or getattr(node.target, "__name__", node.target))


def is_alias(node: Node) -> bool:
    """Whether the result shares memory with the first argument."""
    if node.target is operator.getitem:
        return is_alias(node.args[0])  # type: ignore[arg-type]
    schema = getattr(node.target, "_schema", None)
    if schema is None or not node.args or not isinstance(node.args[0], Node):
        return False
    return packet_of(node) in _UNMARKED_ALIASES or any(r.alias_info for r in schema.returns)


def storage_root(node: Node) -> Node:
    """The node that allocated this one's memory."""
    while is_alias(node):
        node = node.args[0]  # type: ignore[assignment]
    return node


def written_by(node: Node) -> list[Node]:
    """The arguments that the node changes in place."""
    schema = getattr(node.target, "_schema", None)
    written: list[Node] = []
    for position, formal in enumerate(schema.arguments if schema and schema.is_mutable else ()):
        if formal.alias_info and formal.alias_info.is_write:
            torch.fx.map_arg(argument(node, position, formal.name), written.append)
    return written


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_pure(node: Node) -> bool:
    """Whether nothing but its result shows that the node has run."""
    if node.op != "call_function":
        return node.op == "get_attr"
    schema = getattr(node.target, "_schema", None)
    if schema is None:
        return node.target is operator.getitem
    if node.meta.get("unbacked_bindings") or not schema.returns:
        return False
    known = schema.name.startswith(("aten::", "prims::", "ascend::"))
    return known and not schema.is_mutable and not is_random(node)


def source_line(node: Node) -> str | None:
    """The innermost line outside torch that led to this node."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)]
    for path, line, code in (own or frames)[-1:]:
        return f"{path}:{line}: {code.strip()}".removesuffix(": ")
    return None


_LIBRARIES = (torch.__path__[0] + "/", __file__.rpartition("fx_passes")[0])


def add_like(model: Node, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    """A new node just before `model`, with its traced value and source line."""
    with model.graph.inserting_before(model):
        node = model.graph.call_function(target, args, kwargs)
    node.meta.update({key: model.meta[key] for key in ("val", "stack_trace") if key in model.meta})
    return node


def add_filled(model: Node, number: Any) -> Node:
    """A tensor like `model` that holds `number` everywhere. Its sizes may be symbolic."""
    value = traced(model)
    sizes = [add_size(model, size) for size in value.shape]
    return add_like(model, aten.full.default, sizes, number, dtype=value.dtype, device=value.device)


def symbolic_size(expression: str) -> int:
    """Marks a size that the generated function computes from the graph's symbols."""
    raise NotImplementedError(expression)


def add_size(before: Node, size: int | torch.SymInt) -> Node | int:
    if isinstance(plain := size_of(size), int):
        return plain
    node = add_like(before, symbolic_size, str(plain))
    node.meta["val"] = size
    return node


def replace(old: Node, new: Node) -> None:
    """Use `new` instead of `old`, and remove the work that only fed `old`."""
    old.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
    remove_unused(old.graph, [old])


def remove_unused(graph: Graph, suspects: Iterable[Node]) -> None:
    pending = list(suspects)
    while pending:
        node = pending.pop()
        removable = is_pure(node) or node.target is symbolic_size
        if removable and not node.users and not node._erased:
            pending += node.all_input_nodes
            graph.erase_node(node)
