"""Puts the fused operator in an attention's place, with no repeated heads and no copies."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...graph import Context, match, nodes
from ...graph.nodes import argument, is_tensor, shape_of, traced
from ...ops import attention as ops
from .formulas import Formulas
from .masks import Masking, Masks
from .scopes import Scopes, add, is_plain, is_sliced, readers

Fuser = Callable[[Node, Formulas, Context], str | None]
Order = tuple[int, ...]  # As `permute` takes it.
BNSD, BSND = (0, 1, 2, 3), (0, 2, 1, 3)  # Batch, number of heads, sequence, depth.


@dataclass(frozen=True)
class Operand:
    """`node.permute(order)` is (batch, heads, length, width). Three axes have no heads."""

    node: Node
    order: Order = BNSD

    @functools.cached_property
    def value(self) -> Tensor:
        whole = traced(self.node).permute(self.order)
        return whole if whole.dim() == 4 else whole.unsqueeze(1)


@dataclass(frozen=True)
class Attention:
    result: Operand
    operands: Sequence[Operand]  # Query, key and value.
    scale: float
    keep_prob: float

    @property
    def sizes(self) -> list[ops.Length]:
        """Those of the scores, which a mask broadcasts to. Three of them get a 1 in front."""
        query, key, _ = (own.value for own in self.operands)
        if len(self.result.order) == 3:
            return [1, query.size(0), query.size(2), key.size(2)]
        return [query.size(0), int(query.size(1)), query.size(2), key.size(2)]


def run(graph: Graph, context: Context) -> Graph:
    """Gives `scaled_dot_product_attention` what a model can only tell it in eager.

    While it is traced, transformers cannot look at its mask, so it passes a dense one and repeats
    the key heads. The graph still shows how both were made.
    """
    return each("scaled_dot_product_attention", _fuse, "fused attention(s)", graph, context)


def _fuse(node: Node, known: Formulas, context: Context) -> str | None:
    if not (found := _read(node)):
        return None
    masks = Masks(known, context, node, found.sizes)
    if (mask := argument(node, 3, "attn_mask")) is None:
        masking = masks.of_band(ops.Band(after=0) if argument(node, 5, "is_causal") else ops.Band())
    else:
        masking = masks.of_booleans([(mask, True)], blind_rows_are_zero=True)
    return replace(found, masking, known.scopes)


def _read(node: Node) -> Attention | None:
    """None where eager would not fuse it either."""
    query, key, value = (argument(node, *own) for own in enumerate(("query", "key", "value")))
    mask, result = traced(argument(node, 3, "attn_mask")), traced(node)
    is_boolean = mask is None or mask.dtype == torch.bool
    if not is_boolean or not all(map(is_plain, (query, key, value))):
        return None
    if not ops.can_fuse(traced(query), traced(key), traced(value), result.dtype):
        return None
    scale, dropout = traced(node.kwargs.get("scale")), traced(argument(node, 4, "dropout_p", 0))
    is_causal = argument(node, 5, "is_causal")
    if isinstance(is_causal, Node) or any(isinstance(x, torch.Tensor) for x in (scale, dropout)):
        return None
    scale = int(traced(query).size(3)) ** -0.5 if scale is None else float(scale)
    operands = Operand(query), Operand(key), Operand(value)
    return Attention(Operand(node), operands, scale, 1 - float(dropout))


def each(kind: str, fuse: Fuser, what: str, graph: Graph, context: Context) -> Graph:
    """Offers `fuse` each call of that kind on an NPU, and records what it says that it did."""
    if any(map(nodes.is_on_npu, graph.nodes)):
        known = Formulas(scopes := Scopes(graph, context.attributes))
        calls = (n for n in scopes.nodes if match.kind(n) == kind and is_plain(n))
        done = Counter(fuse(node, known, context) for node in calls if nodes.is_on_npu(node))
        for description in filter(None, done):
            context.record(f"{done[description]} {what}: {description}")
    return graph


def replace(found: Attention, masking: Masking, scopes: Scopes) -> str:
    """Says what the operator was given."""
    result, (query, key, value) = found.result, found.operands
    keys, values = (_unrepeated(own, scopes) for own in (key, value))
    if keys and values and int(keys.value.size(1)) == int(values.value.size(1)):
        trains = [traced(own.node).requires_grad for own in (key, value, keys, values)]
        if trains[:2] == trains[2:]:
            key, value = keys, values
    # One query is laid out alike both ways, and the keys in a cache are BNSD.
    packed = dict.fromkeys(_read_as_bsnd(result, scopes))
    if None in packed or shape_of(query.value)[2] == 1:
        packed.clear()
    layout, name = (BSND, "BSND") if packed else (BNSD, "BNSD")
    dtype, heads = traced(result.node).dtype, int(query.value.size(1))
    settings = {"head_num": heads, "input_layout": name, "scale": found.scale}

    def build(operands: list[Tensor], mask: ops.Maybe, bias: ops.Maybe, blind: ops.Maybe) -> object:
        q, k, v = (_arranged(*own, layout, dtype) for own in zip(operands, (query, key, value)))
        if blind is not None:
            q = q.masked_fill(blind.permute(layout), masking.blind_query).contiguous()
        if bias is not None:  # The operator would scale the bias along with the scores.
            q, settings["scale"] = (q * found.scale).contiguous(), 1.0
        ways = [settings | way for way in masking.ways]
        mixed = ops.fused((q, k, v), bias, mask, found.keep_prob, *ways)
        as_before = mixed.permute(layout) if len(result.order) == 4 else mixed.squeeze(1)
        return mixed, as_before.permute(_inverse(result.order))

    given = [masking.mask, masking.bias, masking.blind_rows]
    for n, own in enumerate(given if len(result.order) == 3 else ()):
        if own and traced(own).dim() == 4:  # Its heads are the batch.
            (given[n],) = add(result.node, result.node, lambda x: x.transpose(0, 1), own)
    operands = [own.node for own in (query, key, value)]
    mixed, as_before = add(result.node, result.node, build, operands, *given)
    result.node.replace_all_uses_with(as_before)
    scopes.remove(result.node)
    for view in packed:
        if view is not None and view is not result.node:
            view.replace_all_uses_with(mixed)
            scopes.remove(view)
    groups = f" in {shared} groups" if (shared := int(key.value.size(1))) < heads else ""
    return f"{heads} heads{groups}, {name}, {masking.description}"


def _arranged(x: Tensor, operand: Operand, layout: Order, dtype: torch.dtype) -> Tensor:
    if len(operand.order) == 3:
        x = x.permute(operand.order).unsqueeze(1)
    else:
        x = x.permute([operand.order[axis] for axis in layout])
    x = x if operand.value.dtype == dtype else x.to(dtype)  # As autocast would.
    # Then the kernel that computes it writes it in this order. CANN gathers a slice by itself.
    is_whole = nodes.is_contiguous(operand.value)
    return x.contiguous() if is_whole and layout != BNSD else x


def _inverse(order: Sequence[int]) -> Order:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _moves(node: Node) -> Order | None:
    """The `permute` that gives the node's values from its first argument, if one does."""
    if not (is_tensor(node) and node.args and is_tensor(node.args[0])):
        return None
    if traced(node).requires_grad != traced(node.args[0]).requires_grad:
        return None
    kind, axes = match.kind(node), list(range(traced(node).dim()))
    if match.is_same_values(node) and traced(node).dtype == traced(node.args[0]).dtype:
        return tuple(axes)
    given: Sequence[object] = node.args[1:]
    if kind == "permute":
        given = given[0] if given and isinstance(given[0], list | tuple) else given
        order = tuple(axes[own] for own in given if isinstance(own, int))
        return order if len(order) == len(axes) else None
    if kind == "getattr" and given == ("mT",):
        kind, given = "transpose", (-1, -2)
    match kind, given:
        case "transpose" | "swapaxes" | "swapdims", (int(a), int(b)):
            axes[a], axes[b] = axes[b], axes[a]
            return tuple(axes)
    return None


def _unrepeated(operand: Operand, scopes: Scopes) -> Operand | None:
    """The heads that `operand` repeats, each for a run of neighbours."""
    node, order = operand.node, operand.order
    source = node.args[0] if node.args else None
    if len(order) != 4 or not (isinstance(source, Node) and is_tensor(source)):
        return None
    if not (scopes.is_settled(node, since=node) and scopes.is_settled(source, since=node)):
        return None
    if moves := _moves(node):
        return _unrepeated(Operand(source, tuple(moves[axis] for axis in order)), scopes)
    kind, axis, shape = match.kind(node), order[1], shape_of(node)

    def has(own: object, *heads: object) -> bool:
        return shape_of(own) == (*shape[:axis], *heads, *shape[axis + 1 :])

    if kind == "expand" and has(source, 1):
        return Operand(source, order)
    if kind == "repeat_interleave" and match.number(argument(node, 1, "repeats")):
        return Operand(source, order) if argument(node, 2, "dim") in (axis, axis - 4) else None
    source = match.source(source, lambda own: match.kind(own) == "copy")
    if not match.is_reshape(node) or match.kind(source) != "expand" or len(shape_of(source)) != 5:
        return None
    single, (groups, run) = source.all_input_nodes[0], shape_of(source)[axis : axis + 2]
    # With these shapes, plain indexing can only have added the axis.
    is_view = match.is_reshape(single) or is_sliced(single)
    if not (is_view and has(source, groups, run) and has(single, groups, 1)):
        return None
    heads = single.all_input_nodes[0]
    is_same = has(heads, groups) and scopes.is_settled(heads, since=node)
    return Operand(heads, order) if is_same else None


def _read_as_bsnd(result: Operand, scopes: Scopes) -> Iterator[Node | None]:
    """The views of the result that are then copied into BSND, and None for any other use."""
    node, order = result.node, result.order
    for user in readers(node):
        moves = _moves(user) if user.args[:1] == (node,) else None
        is_view = match.kind(user) != "copy" and moves is not None
        packs = match.kind(user) in ("copy", "reshape") and nodes.is_contiguous(user)
        if order == BSND and packs and scopes.is_settled(user):
            yield node
        elif moves and is_view and len(order) == 4:
            moved = tuple(_inverse(moves)[axis] for axis in order)
            yield from _read_as_bsnd(Operand(user, moved), scopes)
        else:
            yield None
