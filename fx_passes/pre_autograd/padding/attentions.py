"""Reads a call of attention over the batch's own rows, and says what each query sees."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...graph import match
from ...graph.nodes import argument, fake_value, is_on_npu, shape_of
from ...graph.scopes import is_plain
from ...ops.attention import host, vendor
from ...ops.attention.facts import CAUSAL, EVERYTHING, Band
from ..attention import layouts
from ..attention.layouts import BNSD, BSND, Operand
from .axes import Axes, Grid
from .known import Known

KINDS = ("scaled_dot_product_attention", "flash_attention")


class Visibility(NamedTuple):
    """Which keys each query sees. A mask is a node at first, and a tensor for each batch."""

    band: Band
    mask: Node | Tensor | None = None  # True where a key is visible.
    # Instead of `mask`, flash attention's (batch, length): only where it is true does a row see,
    # and is it seen.
    padding_mask: Node | Tensor | None = None

    @property
    def source(self) -> Node | Tensor | None:
        """Whichever mask there is."""
        return self.padding_mask if self.mask is None else self.mask


@dataclass(frozen=True)
class Attention:
    node: Node
    operands: tuple[Operand, Operand, Operand]  # The query, the key and the value.
    visibility: Visibility
    scale: float | None  # None if it must run on the padded batch, as it was written.

    @property
    def can_be_packed(self) -> bool:
        return self.scale is not None

    @property
    def is_flash(self) -> bool:
        return _is_flash(self.node)


def _is_flash(node: Node) -> bool:
    return match.kind(node) == "flash_attention"


def axes_of(operand: Operand, grid: Grid) -> Axes:
    batch_axis, _, length_axis, _ = operand.order
    return grid.axes(batch_axis - 4, length_axis - 4)


def grid_of(node: Node) -> Grid | None:
    """The batch and the length of its queries, if it is an attention."""
    if match.kind(node) not in KINDS:
        return None
    shape = shape_of(argument(node, 0, "query"))
    length_axis = 1 if _is_flash(node) else 2
    return Grid(shape[0], shape[length_axis]) if len(shape) == 4 else None


def attention_in(node: Node, known: Known) -> Attention | str:
    """The call as an `Attention`, or else why it must be taken to mix all the rows."""
    given = [argument(node, at, name) for at, name in enumerate(("query", "key", "value"))]
    if not all(is_plain(x) and len(shape_of(x)) == 4 for x in given):
        return "is given no plain batch of heads"
    layout = BSND if _is_flash(node) else BNSD
    query, key, value = (Operand(x, layout) for x in given)
    for operand in (query, key, value):
        batch, _, length, _ = shape_of(operand.value)
        if (batch, length) != (known.grid.batch, known.grid.length):
            return "has other keys than queries"
    visibility = _flash_visibility(node) if _is_flash(node) else _visibility(node)
    if isinstance(visibility, str):
        return visibility
    if not known.has(visibility.source, node):
        return "has a mask that is not known before the graph runs"

    scale = _scale_if_packable(node, query, key, value)
    if scale is not None:
        key, value = layouts.with_grouped_heads(key, value, known.scopes)
    return Attention(node, (query, key, value), visibility, scale)


def _visibility(node: Node) -> Visibility | str:
    mask = argument(node, 3, "attn_mask")
    is_causal = argument(node, 5, "is_causal")
    if isinstance(is_causal, Node):
        return "is causal only for some sizes"
    if mask is None:
        return Visibility(CAUSAL if is_causal else EVERYTHING)
    if not is_plain(mask) or fake_value(mask).dtype != torch.bool or is_causal:
        return "has a mask that is added to its scores"
    return Visibility(EVERYTHING, mask=mask)


def _flash_visibility(node: Node) -> Visibility | str:
    padding_mask, *sequence_bounds = node.args[3:7]
    is_causal = node.args[9]
    if any(x is not None for x in sequence_bounds):
        return "is given sequences that may be packed already"
    return Visibility(CAUSAL if is_causal else EVERYTHING, padding_mask=padding_mask)  # type: ignore[arg-type]


def _scale_if_packable(node: Node, query: Operand, key: Operand, value: Operand) -> float | None:
    """The scale of the scores. None unless our operator can attend on the packed rows."""
    if _is_flash(node):
        dropout, scale = node.args[7:9]
    else:
        dropout = argument(node, 4, "dropout_p", 0)
        scale = node.kwargs.get("scale")
    # On other rows dropout would draw other numbers, and so would all that draws after it.
    if dropout != 0 or isinstance(scale, Node) or key.heads != value.heads:
        return None
    if scale is not None and scale <= 0:  # type: ignore[operator]
        return None  # The CPU's causal kernel scales the -inf of its mask too, and gives NaN.
    values = query.value, key.value, value.value
    dtype = fake_value(node).dtype
    if is_on_npu(node):
        can_pack = layouts.can_pack_sequences(query, key, value) and vendor.can_fuse(*values, dtype)
    else:
        can_pack = host.can_attend(*values, dtype)
    if not can_pack:
        return None
    return query.width**-0.5 if scale is None else float(scale)  # type: ignore[arg-type]
