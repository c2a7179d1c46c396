"""What can tell two tensors of equal values apart: their storage, and their place in it.

Most operators see only values, so a pass may drop a copy or lay a result out afresh. But
`as_strided` reads storage by position, a user's operator may keep or change what it is given, and
autograd treats a returned view differently from a returned tensor. Passes ask here first.
"""

import operator

from torch.fx import Graph, Node

from ..._torch_private import tree_leaves
from . import nodes
from .nodes import aten

# The names of ATen's operators that read storage by position start with one of these.
_ADDRESSING = ("as_strided", "set", "resize", "is_set_to", "sym_storage_offset", "_reshape_alias")
# Operators of these namespaces do nothing with a tensor that their schemas do not say.
_TRANSPARENT = ("aten", "prims", "ascend", "npu")
# Their result has the strides and the offset of their first operand, in a copy of all its storage.
_SCATTERS = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter", "copy")
# To autograd, the result of one of these is not a view.
_NOT_VIEWS = (aten.detach, aten._unsafe_view)


def _aten_name(node: Node) -> str:
    """The name without its namespace, or nothing if the operator is not ATen's."""
    return nodes.op_name(node).partition("aten.")[2]


def is_scatter(node: Node) -> bool:
    return _aten_name(node) in _SCATTERS


def views_of(tensor: Node) -> list[Node]:
    """The tensor, its views, and the copies that keep its place in storage."""
    found = [tensor]
    for node in found:  # The list grows as it is walked.
        for user in node.users:
            if (nodes.is_alias(user) or is_scatter(user)) and user.args[0] is node:
                found.append(user)
    return found


def _users_of_views(tensor: Node) -> list[Node]:
    return [user for view in views_of(tensor) for user in view.users]


def is_addressed(tensor: Node) -> bool:
    """Whether something reads its storage by position, instead of its elements by index."""
    return any(map(_depends_on_position, _users_of_views(tensor)))


def _depends_on_position(node: Node) -> bool:
    if node.target in (aten.view.dtype, aten.view_as_complex.default):
        # A view as a wider type raises unless the offset is a multiple of its width.
        return nodes.fake_value(node).itemsize > nodes.fake_value(node.args[0]).itemsize
    return _aten_name(node).startswith(_ADDRESSING)


def may_be_replaced_by_source(copy: Node) -> bool:
    """Whether no operator could tell `copy` from its source. A user's own may keep or change it."""
    if is_addressed(copy):
        return False
    return all(user.op == "output" or _only_reads(user) for user in _users_of_views(copy))


def is_fresh(root: Node) -> bool:
    """Whether the node surely gives memory that nothing else holds."""
    return root.op == "call_function" and _only_reads(root)


def _only_reads(node: Node) -> bool:
    """Whether the node is known neither to keep nor to change its operands."""
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        return _only_reads(node.args[0])
    namespace = getattr(node.target, "namespace", None)
    return namespace in _TRANSPARENT and not nodes.written_by(node)


def detach_new_views(before: Graph, after: Graph) -> None:
    """Detach each output that passes have made a view, if it was none before.

    Autograd forbids updating a returned view in place, and gives it its base's `requires_grad`.
    """
    output = after.output_node()
    for old, new in zip(tree_leaves(before.output_node().args), tree_leaves(output.args)):
        if not (isinstance(new, Node) and nodes.is_tensor(new)):
            continue
        if nodes.storage_root(new, until=_NOT_VIEWS) is new:
            continue
        old_base = nodes.storage_root(old, until=_NOT_VIEWS)
        if old_base is old or old_base.target is aten.detach.default:
            detached = nodes.add_valued(nodes.fake_value(new), output, aten.detach.default, new)
            output.replace_input_with(new, detached)


def offset_matters(scatter: Node) -> bool:
    """Whether a scatter's result must lie where its first operand does, as a kernel's would not.

    Autograd rebuilds a returned view of an updated input from that view's offset.
    """
    if is_addressed(scatter):
        return True
    base = scatter
    while (is_scatter(base) or nodes.is_alias(base)) and isinstance(base.args[0], Node):
        base = base.args[0]
    if base.op != "placeholder" and nodes.offset_of(scatter) == 0:
        return False
    return any(nodes.is_alias(view) and _is_returned(view) for view in views_of(scatter))


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" for user in node.users)
