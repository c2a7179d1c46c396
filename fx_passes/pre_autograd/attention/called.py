"""Gives `scaled_dot_product_attention` what a model can only tell it in eager.

While it is traced, transformers cannot look at its mask, so it passes a dense one and repeats the
key heads. The graph still shows how both were made.
"""

import torch
from torch.fx import Graph, Node

from ...graph import Context
from ...graph.nodes import argument, traced
from ...ops import attention as ops
from . import fused
from .formulas import Formulas
from .fused import Attention, Operand
from .masks import Masks
from .scopes import is_plain


def run(graph: Graph, context: Context) -> Graph:
    return fused.each("scaled_dot_product_attention", _fuse, "fused attention(s)", graph, context)


def _fuse(node: Node, known: Formulas, context: Context) -> str | None:
    if not (found := _read(node)):
        return None
    masks = Masks(known, context, node, found.sizes)
    if (mask := argument(node, 3, "attn_mask")) is None:
        masking = masks.of_band(ops.Band(after=0) if argument(node, 5, "is_causal") else ops.Band())
    else:
        masking = masks.of_booleans([(mask, True)], blind_rows_are_zero=True)
    return fused.replace(found, masking, known.scopes)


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
