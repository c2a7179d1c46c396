"""Gives `scaled_dot_product_attention` what a model can only tell it in eager.

While it is traced, transformers cannot look at its mask, so it passes a dense one. And wherever it
has a mask it repeats the key heads.
"""

import torch
from torch.fx import Graph, Node

from ...graph import Context
from ...graph.nodes import argument, fake_value
from ...graph.scopes import Scopes, is_plain
from ...ops.attention import vendor
from ...ops.attention.facts import CAUSAL, EVERYTHING
from . import fusing
from .fusing import Attention
from .layouts import Operand
from .masks import Masking


def run(graph: Graph, context: Context) -> Graph:
    fusing.fuse_each("scaled_dot_product_attention", _fuse, "fused attention(s)", graph, context)
    fusing.fuse_each("flash_attention", _describe_flash, "flash attention(s)", graph, context)
    return graph


def _describe_flash(call: Node, *_: object) -> str:
    """Dynamo has traced this operator in the place of transformers' function. It is only listed."""
    heads, groups = (int(fake_value(x).size(2)) for x in call.args[:2])
    grouping = f" in {groups} groups" if groups < heads else ""
    return f"{heads} heads{grouping}, with each batch's sequences found once a step"


def _fuse(call: Node, scopes: Scopes, context: Context) -> str | None:
    found = _attention_in(call)
    return fusing.replace(found, scopes, context) if found else None


def _attention_in(call: Node) -> Attention | None:
    """None where eager would not fuse it either."""
    query = argument(call, 0, "query")
    key = argument(call, 1, "key")
    value = argument(call, 2, "value")
    mask = argument(call, 3, "attn_mask")
    dropout = fake_value(argument(call, 4, "dropout_p", 0))
    is_causal = argument(call, 5, "is_causal")
    scale = fake_value(call.kwargs.get("scale"))

    if not all(map(is_plain, (query, key, value))):
        return None
    if mask is not None and not (is_plain(mask) and fake_value(mask).dtype == torch.bool):
        return None
    dtype = fake_value(call).dtype
    if not vendor.can_fuse(fake_value(query), fake_value(key), fake_value(value), dtype):
        return None
    if isinstance(is_causal, Node) or any(isinstance(x, torch.Tensor) for x in (scale, dropout)):
        return None

    if mask is None:
        masking = Masking(band=CAUSAL if is_causal else EVERYTHING)
    else:
        masking = Masking(terms=[(mask, True)])
    return Attention(
        result=Operand(call),
        query=Operand(query),
        key=Operand(key),
        value=Operand(value),
        scale=int(fake_value(query).size(3)) ** -0.5 if scale is None else float(scale),
        keep_prob=1 - float(dropout),
        masking=masking,
    )
