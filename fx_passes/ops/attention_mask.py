"""`ascend::attention_mask` looks once for padding, and builds only the mask that will be used.

That is a dense one of four dimensions, the compressed one, or an empty tensor for none. The traced
shape is none of these, so only `ascend::fusion_attention` may read the result.
"""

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

    def drawn(self, like: Tensor, rows: int, columns: int) -> Tensor:
        level, near = columns - rows if self.is_from_end else 0, like.new_ones(rows, columns)
        near = near if self.after == UNLIMITED else near.tril(level + self.after)
        return near if self.before == UNLIMITED else near.triu(level - self.before)


def _mask(
    allowed: Tensor,
    shape: Sequence[int],
    before: int,
    after: int,
    is_from_end: bool,
    is_guess: bool,
) -> Tensor:
    """Keys are visible if `allowed` and in the band. With `is_guess`, `allowed` alone decides."""
    band = Band(before, after, is_from_end)
    # A graph that is being captured cannot wait, and must hold for later batches too.
    may_wait = not torch.get_device_module("npu").is_current_stream_capturing()
    if may_wait and (allowed == band.drawn(allowed, *shape[2:]) if is_guess else allowed).all():
        return allowed.new_empty(0) if band.is_everything else attention.compressed_mask(allowed)
    if not (is_guess or band.is_everything):
        allowed = allowed & band.drawn(allowed, *shape[2:])
    return allowed.expand(shape).logical_not()


_library = torch.library.Library("ascend", "FRAGMENT")
_library.define(
    "attention_mask(Tensor allowed, SymInt[] shape, int before, int after, bool is_from_end,"
    " bool is_guess) -> Tensor"
)
_library.impl("attention_mask", _mask, "CompositeExplicitAutograd")
torch.library.register_fake("ascend::attention_mask", lambda x, *_: x.new_empty(1), lib=_library)
