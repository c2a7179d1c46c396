"""Sees through the views and copies around an attention, to its key heads and its layout."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.fx import Node

from ...graph import match, nodes
from ...graph.nodes import argument, fake_value, is_tensor, shape_of
from ...graph.scopes import Scopes, is_sliced, readers
from ...ops.attention import vendor

Order = tuple[int, ...]  # As `permute` takes it.
# The letters are torch_npu's: batch, number of heads, sequence, depth.
BNSD = (0, 1, 2, 3)
BSND = (0, 2, 1, 3)


@dataclass(frozen=True)
class Operand:
    """`node.permute(order)` is (batch, heads, length, width). Three axes have no heads."""

    node: Node
    order: Order = BNSD

    @property
    def has_heads(self) -> bool:
        return len(self.order) == 4

    @functools.cached_property
    def value(self) -> Tensor:
        whole = fake_value(self.node).permute(self.order)
        return whole if self.has_heads else whole.unsqueeze(1)

    @property
    def heads(self) -> int:
        return int(self.value.size(1))

    @property
    def width(self) -> int:
        return int(self.value.size(3))


def can_pack_sequences(query: Operand, key: Operand, value: Operand) -> bool:
    """Whether they are within CANN's limits for the variable-length layout, TND."""
    return query.heads <= vendor.MOST_PACKED_HEADS and value.width <= key.width


def inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _permutation_of(node: Node) -> Order | None:
    """The `permute` that gives the node's values from its first argument, if one does."""
    if not (is_tensor(node) and node.args and is_tensor(node.args[0])):
        return None
    result = fake_value(node)
    source = fake_value(node.args[0])
    if result.requires_grad != source.requires_grad:
        return None
    axes = list(range(result.dim()))
    if match.is_same_values(node) and result.dtype == source.dtype:
        return tuple(axes)

    given: Sequence[object] = node.args[1:]
    match match.kind(node), given:
        case "permute", _:
            if given and isinstance(given[0], list | tuple):
                given = given[0]
            order = tuple(axes[axis] for axis in given if isinstance(axis, int))
            return order if len(order) == len(axes) else None
        case ("getattr", ("mT",)) | ("mT", ()):  # From torch 2.14 on it is traced as an operator.
            return (*axes[:-2], axes[-1], axes[-2])
        case "transpose" | "swapaxes" | "swapdims", (int(a), int(b)):
            axes[a], axes[b] = axes[b], axes[a]
            return tuple(axes)
    return None


def with_grouped_heads(key: Operand, value: Operand, scopes: Scopes) -> tuple[Operand, Operand]:
    """The key and the value from before their heads were repeated, or else as they are."""
    grouped_key = _unrepeated(key, scopes)
    grouped_value = _unrepeated(value, scopes)
    if not (grouped_key and grouped_value and grouped_key.heads == grouped_value.heads):
        return key, value
    for repeated, grouped in ((key, grouped_key), (value, grouped_value)):
        if fake_value(repeated.node).requires_grad != fake_value(grouped.node).requires_grad:
            return key, value
    return grouped_key, grouped_value


def _unrepeated(operand: Operand, scopes: Scopes) -> Operand | None:
    """The heads that `operand` repeats, if it has each several times in a row."""
    node = operand.node
    source = node.args[0] if node.args else None
    if not (operand.has_heads and isinstance(source, Node) and is_tensor(source)):
        return None
    if not scopes.stands_for(node, source):
        return None
    if permutation := _permutation_of(node):
        order = tuple(permutation[axis] for axis in operand.order)
        return _unrepeated(Operand(source, order), scopes)

    axis = operand.order[1]
    if match.kind(node) == "expand" and _has_heads(source, operand, 1):
        return Operand(source, operand.order)
    if match.kind(node) == "repeat_interleave" and match.number(argument(node, 1, "repeats")):
        is_along_heads = argument(node, 2, "dim") in (axis, axis - 4)
        return Operand(source, operand.order) if is_along_heads else None
    return _before_expanding(operand, scopes) if match.is_reshape(node) else None


def _before_expanding(operand: Operand, scopes: Scopes) -> Operand | None:
    """The `x` of `x[:, :, None].expand(batch, groups, run, length, width).reshape(...)`."""
    chain = list(match.sources(operand.node.args[0], lambda node: match.kind(node) == "copy"))
    expanded = chain[-1]
    if match.kind(expanded) != "expand" or len(shape_of(expanded)) != 5:
        return None
    axis = operand.order[1]
    groups, run = shape_of(expanded)[axis : axis + 2]
    single = expanded.all_input_nodes[0]
    # With these shapes, plain indexing can only have added the axis.
    adds_an_axis = match.is_reshape(single) or is_sliced(single)
    if not (adds_an_axis and _has_heads(expanded, operand, groups, run)):
        return None
    heads = single.all_input_nodes[0]
    if not (_has_heads(single, operand, groups, 1) and _has_heads(heads, operand, groups)):
        return None
    is_unchanged = all(scopes.stands_for(node, node.args[0]) for node in (*chain, single))
    return Operand(heads, operand.order) if is_unchanged else None


def _has_heads(node: Node, like: Operand, *heads: object) -> bool:
    """Whether it has the shape of `like`, with these axes for its heads."""
    shape = shape_of(like.node)
    axis = like.order[1]
    return shape_of(node) == (*shape[:axis], *heads, *shape[axis + 1 :])


def copies_into_bsnd(result: Operand, scopes: Scopes) -> list[Node]:
    """The calls that copy the result into BSND, through any views. Empty if it has another use."""
    uses = list(_uses(result, scopes))
    if None in uses:
        return []
    return [use for use in uses if use]


def _uses(result: Operand, scopes: Scopes) -> Iterator[Node | None]:
    """For each use of the result, the call if it is a copy into BSND, and else None."""
    for user in readers(result.node):
        is_faithful = user.args[:1] == (result.node,) and scopes.stands_for(user, result.node)
        makes_dense = match.kind(user) in ("copy", "reshape") and nodes.is_contiguous(user)
        permutation = _permutation_of(user) if match.kind(user) != "copy" else None
        if is_faithful and result.order == BSND and makes_dense:
            # With one head it is a view, whose memory the caller may be given twice.
            yield None if scopes.is_seen_twice(user) else user
        elif is_faithful and permutation and result.has_heads:
            order = tuple(inverse(permutation)[axis] for axis in result.order)
            yield from _uses(Operand(user, order), scopes)
        else:
            yield None
