"""What can tell two tensors of equal values apart: their storage, and their place in it."""

import operator

from torch.fx import Graph, Node

from ..._torch_private import tree_leaves
from . import nodes

_ADDRESSING = ("as_strided", "set", "resize", "is_set_to", "sym_storage_offset", "_reshape_alias")
_TRANSPARENT = ("aten", "prims", "ascend", "npu")
# Their result has the strides and the offset of their first operand, in a copy of all its storage.
_SCATTERS = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter", "copy")


def is_scatter(node: Node) -> bool:
    return nodes.op_name(node).partition("aten.")[2] in _SCATTERS


def views_of(tensor: Node) -> list[Node]:
    """The tensor, its views, and the copies that keep its place in storage."""
    found = [tensor]
    for node in found:
        heirs = (user for user in node.users if nodes.is_alias(user) or is_scatter(user))
        found += [user for user in heirs if user.args[0] is node]
    return found


def is_addressed(tensor: Node) -> bool:
    """Whether something reads its storage by position, instead of its cells by index."""
    users = (user for view in views_of(tensor) for user in view.users)
    return any(nodes.op_name(user).partition("aten.")[2].startswith(_ADDRESSING) for user in users)


def may_be_replaced_by_source(copy: Node) -> bool:
    """Whether no operator could tell `copy` from its source. A user's own may keep or change it."""
    users = (user for view in views_of(copy) for user in view.users)
    return not is_addressed(copy) and all(user.op == "output" or _is_known(user) for user in users)


def is_fresh(root: Node) -> bool:
    """Whether the node surely gives memory that nothing else holds."""
    return root.op == "call_function" and _is_known(root)


def _is_known(node: Node) -> bool:
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        return _is_known(node.args[0])
    return getattr(node.target, "namespace", None) in _TRANSPARENT and not nodes.written_by(node)


def detach_new_views(before: Graph, after: Graph) -> None:
    """Autograd forbids updating a returned view in place, and gives it its base's requires_grad."""
    output, cuts = after.output_node(), (nodes.aten.detach, nodes.aten._unsafe_view)
    for old, new in zip(tree_leaves(before.output_node().args), tree_leaves(output.args)):
        is_view = isinstance(new, Node) and nodes.storage_root(new, until=cuts) is not new
        base = nodes.storage_root(old, until=cuts) if is_view and nodes.is_tensor(new) else None
        if base and (base is old or base.target is nodes.aten.detach.default):
            detached = nodes.add_valued(nodes.traced(new), output, nodes.aten.detach.default, new)
            output.replace_input_with(new, detached)


def offset_matters(scatter: Node) -> bool:
    """Whether a scatter's result must lie where its first operand does, as a kernel's would not.

    Autograd rebuilds a returned view of an updated input from that view's offset.
    """
    base = scatter
    while (is_scatter(base) or nodes.is_alias(base)) and isinstance(base.args[0], Node):
        base = base.args[0]
    if base.op != "placeholder" and nodes.offset_of(scatter) == 0:
        return is_addressed(scatter)
    returned = (view for view in views_of(scatter) if any(u.op == "output" for u in view.users))
    return is_addressed(scatter) or any(map(nodes.is_alias, returned))
