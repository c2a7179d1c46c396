"""`ascend::attention_masks` looks once for padding, and builds only the mask that will be used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import attention
from .attention import UNLIMITED


class Band(NamedTuple):
    """How far before and after its query a visible key may lie.

    The first query is level with the first key, or else the last with the last.
    """

    before: int = UNLIMITED
    after: int = UNLIMITED
    is_from_end: bool = False

    @property
    def is_everything(self) -> bool:
        return self.before == self.after == UNLIMITED

    @property
    def is_causal(self) -> bool:
        return (self.before, self.after) == (UNLIMITED, 0)

    @property
    def name(self) -> str:
        return "no mask" if self.is_everything else "causal mode" if self.is_causal else "band mode"

    @property
    def settings(self) -> dict[str, int]:
        if self.is_causal:
            mode = attention.CAUSAL_FROM_END if self.is_from_end else attention.CAUSAL
            return {"sparse_mode": mode, "next_tockens": 0}
        limits = {"pre_tockens": self.before, "next_tockens": self.after}
        return {} if self.is_everything else {"sparse_mode": attention.BAND} | limits


def _masks(
    allowed: Tensor, shape: Sequence[int], before: int, after: int, is_from_end: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The dense mask, the compressed one, and on the host which of the two has memory."""
    band = Band(before, after, is_from_end)
    dense = allowed.new_empty(()).expand(shape)
    compressed = allowed.new_empty(()).expand(attention.COMPRESSED, attention.COMPRESSED)
    # A graph that is being captured cannot wait, and must hold for later batches too.
    may_wait = not torch.get_device_module("npu").is_current_stream_capturing()
    if may_wait and allowed.all():
        compressed = compressed if band.is_everything else attention.compressed_mask(allowed)
        return dense, compressed, torch.tensor(1, device="cpu")
    if not band.is_everything:
        level = shape[3] - shape[2] if is_from_end else 0
        near = allowed.new_ones(shape[2:])
        near = near if after == UNLIMITED else near.tril(level + after)
        allowed = allowed & (near if before == UNLIMITED else near.triu(level - before))
    return allowed.expand(shape).logical_not(), compressed, torch.tensor(0, device="cpu")


def _infer(allowed: Tensor, shape: Sequence[int], *band: int) -> tuple[Tensor, Tensor, Tensor]:
    compressed = allowed.new_empty(attention.COMPRESSED, attention.COMPRESSED)
    choice = allowed.new_empty((), dtype=torch.int64, device="cpu")
    return allowed.new_empty(shape), compressed, choice


_library = torch.library.Library("ascend", "FRAGMENT")
_library.define(
    "attention_masks(Tensor allowed, SymInt[] shape, int before, int after, bool is_from_end)"
    " -> (Tensor, Tensor, Tensor)"
)
_library.impl("attention_masks", _masks, "CompositeExplicitAutograd")
torch.library.register_fake("ascend::attention_masks", _infer, lib=_library)
