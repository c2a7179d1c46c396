"""Attention of packed sequences on the CPU: torch's own fused kernel, once for each sequence."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ...._torch_private import padding as private
from .facts import Facts, Form
from .vendor import STATISTICS_WIDTH

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


def can_attend(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """For (batch, heads, length, width). Not float64, since the statistics are float32."""
    if query.device.type != "cpu" or dtype not in _FLOATS:
        return False
    widths = {int(x.size(3)) for x in (query, key, value)}
    return len(widths) == 1 and int(query.size(1)) % int(key.size(1)) == 0


@dataclass(frozen=True)
class HostCall:
    """Does what a `Call` does. The operands are (batch, length, heads, width)."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    facts: Facts
    mask: Tensor | None
    empty_rows: Tensor | None

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        batch, length, heads, _ = self.query.shape
        result = self.query.new_empty(self.query.shape)
        # In the shape of torch_npu's statistics. Only each row's first number is used.
        totals = self.query.new_empty(batch, heads, length, STATISTICS_WIDTH, dtype=torch.float32)
        for place, mode in self._sequences():
            operands = self._operands(place)
            attended, log_total = private.attention_on_cpu(*operands, 0.0, **mode)
            self._by_group(result, place).copy_(attended)
            self._by_group(totals.transpose(1, 2), place)[..., 0] = log_total
        result = self._without_empty_rows(result)
        return result, totals, torch.empty_like(totals), result.new_empty(0)

    def gradient(self, upstream: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        result, totals, *_ = saved
        upstream = self._without_empty_rows(upstream.contiguous())
        gradients = [x.new_empty(x.shape) for x in (self.query, self.key, self.value)]
        for place, mode in self._sequences():
            log_total = self._by_group(totals.transpose(1, 2), place)[..., 0]
            given = self._by_group(upstream, place), *self._operands(place)
            found = private.attention_gradient_on_cpu(
                *given, self._by_group(result, place), log_total, 0.0, **mode
            )
            for whole, part in zip(gradients, found):
                target = self._by_group(whole, place)
                target.copy_(part.sum_to_size(target.shape))
        return gradients

    def _sequences(self) -> Iterator[tuple[tuple[int, slice], dict[str, Any]]]:
        """Where each lies, and the kernel's arguments for it."""
        batch, length = self.query.shape[:2]
        row_ends = range(length, batch * length + 1, length)
        ends = self.facts.query_ends or row_ends
        for start, end in pairwise([0, *ends]):
            row, first = divmod(start, length)
            hidden = self._hidden_keys(row, end - start)
            bias = None
            if hidden is not None:
                bias = self.query.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
            is_causal = hidden is None and self.facts.band.is_causal
            mode = {"is_causal": is_causal, "attn_mask": bias, "scale": self.scale}
            yield (row, slice(first, first + end - start)), mode

    def _hidden_keys(self, row: int, length: int) -> Tensor | None:
        band = self.facts.band
        if self.facts.form is Form.DENSE:
            assert self.mask is not None
            hidden = self.mask[row]
            return hidden[0] if len(hidden) == 1 else hidden.unflatten(0, (self.key.size(2), -1))
        if band.is_causal or band.is_everything:
            return None
        return ~Facts(band=band).visible(length, length)

    def _operands(self, place: tuple[int, slice]) -> list[Tensor]:
        """Each group of heads stands as one member of a batch, so that no key is copied."""
        query, key, value = (self._by_group(x, place) for x in (self.query, self.key, self.value))
        return [query, key.expand_as(query), value.expand_as(query)]

    def _by_group(self, x: Tensor, place: tuple[int, slice]) -> Tensor:
        """One sequence, as (groups, heads in a group, length, width)."""
        return x[place].unflatten(1, (self.key.size(2), -1)).movedim(0, 2)

    def _without_empty_rows(self, x: Tensor) -> Tensor:
        return x if self.empty_rows is None else x.masked_fill(self.empty_rows.transpose(1, 2), 0)
