"""Reads a call of attention over the batch's own rows, and says what each query sees."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...graph import match
from ...graph.nodes import argument, fake_value, is_on_npu, shape_of
from ...graph.scopes import Scopes, is_plain
from ...ops.attention import host, vendor
from ...ops.attention.facts import CAUSAL, EVERYTHING, Band
from ..attention import layouts
from ..attention.layouts import BNSD, BSND, Operand
from .axes import Axes, Grid
from .known import Known

KINDS = ("scaled_dot_product_attention", "flash_attention")


class Sight(NamedTuple):
    """Which keys each query sees. A mask is a node at first, and a tensor for each batch."""

    band: Band
    mask: Node | Tensor | None = None  # True where a key is visible.
    real: Node | Tensor | None = None  # Or (batch, length): only these see, and are seen.

    @property
    def source(self) -> Node | Tensor | None:
        return self.real if self.mask is None else self.mask


@dataclass(frozen=True)
class Attention:
    node: Node
    operands: tuple[Operand, Operand, Operand]  # The query, the key and the value.
    sight: Sight
    scale: float | None  # None if it must run on the padded batch, as it was written.

    @property
    def is_flash(self) -> bool:
        return match.kind(self.node) == "flash_attention"


def axes_of(operand: Operand, grid: Grid) -> Axes:
    return grid.axes(operand.order[0] - 4, operand.order[2] - 4)


def grid_of(node: Node) -> Grid | None:
    """That of its queries, if it is an attention."""
    if match.kind(node) not in KINDS:
        return None
    shape = shape_of(argument(node, 0, "query"))
    length_axis = 1 if match.kind(node) == "flash_attention" else 2
    return Grid(shape[0], shape[length_axis]) if len(shape) == 4 else None


def attention_in(node: Node, grid: Grid, scopes: Scopes, known: Known) -> Attention | str:
    """Or why it must be taken to mix all the rows."""
    is_flash = match.kind(node) == "flash_attention"
    given = [argument(node, at, name) for at, name in enumerate(("query", "key", "value"))]
    if not all(is_plain(x) and len(shape_of(x)) == 4 for x in given):
        return "is given no plain batch of heads"
    query, key, value = (Operand(x, BSND if is_flash else BNSD) for x in given)
    if any(shape_of(x.value)[::2] != (grid.batch, grid.length) for x in (query, key, value)):
        return "has other keys than queries"
    sight = _flash_sight(node) if is_flash else _sight(node)
    if isinstance(sight, str):
        return sight
    if not known.has(sight.source, node):
        return "has a mask that is not known before the graph runs"

    scale = _scale_if_packable(node, query, key, value)
    unrepeated_key = layouts.unrepeated(key, scopes)
    unrepeated_value = layouts.unrepeated(value, scopes)
    if scale is not None and unrepeated_key and unrepeated_value:
        pairs = (key, unrepeated_key), (value, unrepeated_value)
        keeps_gradients = all(a.value.requires_grad == b.value.requires_grad for a, b in pairs)
        if keeps_gradients and unrepeated_key.heads == unrepeated_value.heads:
            key = unrepeated_key
            value = unrepeated_value
    return Attention(node, (query, key, value), sight, scale)


def _sight(node: Node) -> Sight | str:
    mask = argument(node, 3, "attn_mask")
    is_causal = argument(node, 5, "is_causal")
    if isinstance(is_causal, Node):
        return "is causal only for some sizes"
    if mask is None:
        return Sight(CAUSAL if is_causal else EVERYTHING)
    if not is_plain(mask) or fake_value(mask).dtype != torch.bool or is_causal:
        return "has a mask that is added to its scores"
    return Sight(EVERYTHING, mask=mask)


def _flash_sight(node: Node) -> Sight | str:
    real, *packing = node.args[3:7]
    if any(x is not None for x in packing):
        return "is given sequences that may be packed already"
    return Sight(CAUSAL if node.args[9] else EVERYTHING, real=real)  # type: ignore[arg-type]


def _scale_if_packable(node: Node, query: Operand, key: Operand, value: Operand) -> float | None:
    is_flash = match.kind(node) == "flash_attention"
    dropout = node.args[7] if is_flash else argument(node, 4, "dropout_p", 0)
    scale = node.args[8] if is_flash else node.kwargs.get("scale")
    # On other rows dropout would draw other numbers, and so would all that draws after it.
    if dropout != 0 or isinstance(scale, Node) or key.heads != value.heads:
        return None
    values = query.value, key.value, value.value
    dtype = fake_value(node).dtype
    if is_on_npu(node):
        fits = query.heads <= vendor.MOST_PACKED_HEADS
        fits &= int(value.value.size(3)) <= int(key.value.size(3))
        can_pack = fits and vendor.can_fuse(*values, dtype)
    else:
        can_pack = host.can_attend(*values, dtype)
    if not can_pack:
        return None
    return int(query.value.size(3)) ** -0.5 if scale is None else float(scale)  # type: ignore[arg-type]
