"""Gives `scaled_dot_product_attention` what a model can only tell it in eager.

While it is traced, transformers cannot look at its mask, so it passes a dense one and repeats the
key heads. The graph still shows how both were made.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from ...graph import match
from ...graph.context import Context
from ...graph.nodes import argument, traced
from ...ops import attention as ops
from ...ops.attention_mask import Band
from . import fused
from .formulas import Formulas
from .fused import Attention, Operand
from .masks import Masks
from .scopes import Scopes, is_on_npu, is_plain


def run(graph: Graph, context: Context) -> Graph:
    if not is_on_npu(graph):
        return graph
    scopes, done = Scopes(graph, context.attributes), []
    known = Formulas(scopes)
    for node in scopes.nodes:
        if match.kind(node) != "scaled_dot_product_attention" or not (found := _read(node)):
            continue
        masks, mask = (
            Masks(scopes, known, context, node, found.sizes),
            argument(node, 3, "attn_mask"),
        )
        if mask is None:
            masking = masks.of_band(Band(after=0) if argument(node, 5, "is_causal") else Band())
        else:
            masking = masks.of_booleans([(mask, True)], blind_rows_are_zero=True)
        done.append(fused.replace(found, masking, scopes))
    for description in dict.fromkeys(done):
        context.record(f"{done.count(description)} fused attention(s): {description}")
    return graph


def _read(node: Node) -> Attention | None:
    """None where eager would not fuse it either."""
    query, key, value = (argument(node, *own) for own in enumerate(("query", "key", "value")))
    mask, result = traced(argument(node, 3, "attn_mask")), traced(node)
    if not all(is_plain(own) for own in (query, key, value)):
        return None
    if result.device.type != "npu" or (mask is not None and mask.dtype != torch.bool):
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
