"""Puts the fused operator in an attention's place, with no repeated heads and no needless copy."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ...graph import Context, match, nodes
from ...graph.nodes import fake_value, shape_of
from ...graph.scopes import Scopes, add, is_plain
from ...ops.attention import vendor
from ...ops.attention.facts import Form
from ...ops.attention.operators import Operands, Settings, attend
from . import layouts, masks
from .layouts import BNSD, BSND, Operand, Order
from .masks import Masking, Scores

# Rewrites the attention at a node if it can, and says what the operator was given.
Fuser = Callable[[Node, Scopes, Context], str | None]


@dataclass(frozen=True)
class Attention:
    """One that was found in the graph, however it was spelled there."""

    result: Operand
    query: Operand
    key: Operand
    value: Operand
    scale: float
    keep_prob: float
    masking: Masking
    # Tensors of one number that scale the scores too, each with whether it divides them.
    factors: Sequence[tuple[Node, bool]] = ()
    is_written_out: bool = False


def fuse_each(kind: str, fuse: Fuser, what: str, graph: Graph, context: Context) -> None:
    """Offers `fuse` each call of that kind on an NPU, and records what it did."""
    if not any(map(nodes.is_on_npu, graph.nodes)):
        return
    scopes = Scopes(graph, context.attributes)
    calls = [node for node in scopes.nodes if match.kind(node) == kind and is_plain(node)]
    done = Counter(fuse(node, scopes, context) for node in calls if nodes.is_on_npu(node))
    for description in filter(None, done):
        context.record(f"{done[description]} {what}: {description}")


def replace(found: Attention, scopes: Scopes, context: Context) -> str | None:
    """Says what the operator was given. None, with the graph unchanged, if it cannot be used."""
    if not _can_be_rearranged(found, scopes):
        return None
    key, value = layouts.with_grouped_heads(found.key, found.value, scopes)
    found = dataclasses.replace(found, key=key, value=value)
    result = found.result
    # One query is laid out alike both ways, and the keys in a cache are BNSD.
    is_one_query = shape_of(found.query.value)[2] == 1
    copies = [] if is_one_query else layouts.copies_into_bsnd(result, scopes)
    layout = BSND if copies else BNSD
    mask = masks.operands_for(found.masking, _scores_of(found, layout), scopes, context)
    if mask is None:
        return None

    layout_name = "BSND" if copies else "BNSD"
    # With a bias the query must be scaled first, and here that can join another kernel.
    scales_query = mask.facts.form is Form.BIAS
    arguments = {
        "head_num": found.query.heads,
        "input_layout": layout_name,
        "scale": 1.0 if scales_query else found.scale,
    }
    settings = Settings(
        arguments,
        vendor.has_third_version(),
        mask.facts,
        found.masking.empty_rows,
        masks.checks_in(context),
    )
    dtype = fake_value(result.node).dtype
    operands = found.query, found.key, found.value

    def build(
        tensors: list[Tensor], plan: list[Tensor], factors: list[tuple[Tensor, bool]]
    ) -> object:
        for factor, divides in factors:  # The operator's own scale is a number.
            tensors[0] = tensors[0] / factor if divides else tensors[0] * factor
        query, key, value = (_arranged(*pair, layout, dtype) for pair in zip(tensors, operands))
        if scales_query:
            query = (query * found.scale).contiguous()
        call = Operands.with_plan((query, key, value), plan)
        return attend(call, found.keep_prob, settings)[0]

    tensors = [operand.node for operand in operands]
    (fused,) = add(result.node, result.node, build, tensors, list(mask.plan), list(found.factors))
    _hand_over(fused, found, layout, copies, scopes)
    groups = f" in {found.key.heads} groups" if found.key.heads < found.query.heads else ""
    return f"{found.query.heads} heads{groups}, {layout_name}, {mask.description}"


def _can_be_rearranged(found: Attention, scopes: Scopes) -> bool:
    """Whether views of its tensors may be added, with the shapes that were traced."""
    tensors = [operand.node for operand in (found.result, found.query, found.key, found.value)]
    tensors += [mask for mask, _ in found.masking.terms]
    if scopes.is_in_inference_region(found.result.node):
        return False
    return all(map(scopes.keeps_traced_shape, tensors))


def _scores_of(found: Attention, layout: Order) -> Scores:
    batch, _, queries, _ = found.query.value.shape
    shape = [batch, found.query.heads, queries, found.key.value.size(2)]
    may_pack = (
        layout == BSND
        and found.keep_prob == 1  # In another layout, a seed would give another dropout mask.
        and layouts.can_pack_sequences(found.query, found.key, found.value)
        and shape_of(found.query.value)[0] == shape_of(found.key.value)[0]
    )
    return Scores(found.result.node, shape, found.result.has_heads, may_pack)


def _arranged(x: Tensor, operand: Operand, layout: Order, dtype: torch.dtype) -> Tensor:
    """The operand `x` in the layout and the type that the operator is called with."""
    if operand.has_heads:
        x = x.permute([operand.order[axis] for axis in layout])
    else:
        x = x.permute(operand.order).unsqueeze(1)
    if operand.value.dtype != dtype:
        x = x.to(dtype)  # As autocast would.
    # Then the kernel that computes it writes it in this order. CANN gathers a slice by itself.
    is_whole = nodes.is_contiguous(operand.value)
    return x.contiguous() if is_whole and layout != BNSD else x


def _hand_over(
    fused: Node, found: Attention, layout: Order, copies: list[Node], scopes: Scopes
) -> None:
    """Gives the operator's result to the old result's users.

    The operator saves its result, and autograd forbids some writes to a view. So where eager made
    a tensor of its own that nothing had saved, and someone may write to that, it is still a copy.
    """
    result = found.result
    old = result.node
    needs_copy = found.is_written_out and scopes.is_exposed(old)

    def as_before(x: Tensor) -> Tensor:
        if result.order != layout:
            x = x.permute(layout) if result.has_heads else x.squeeze(1)
            x = x.permute(layouts.inverse(result.order))
        return x.clone() if needs_copy else x

    views = [copy.all_input_nodes[0] for copy in copies]
    for copy, view in zip(copies, views):
        copy.replace_input_with(view, fused)
        if scopes.is_exposed(copy):
            users = list(copy.users)
            (writable,) = add(copy.next, copy, lambda x: x.clone(), copy)
            for user in users:
                user.replace_input_with(copy, writable)
    (new,) = add(old, old, as_before, fused)
    old.replace_all_uses_with(new)
    scopes.remove(old)
    for view in dict.fromkeys(views):
        if not view._erased:
            view.replace_all_uses_with(fused)  # Only its sizes are still read.
            scopes.remove(view)
