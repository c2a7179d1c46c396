"""What one mask means for a batch's live rows: what they attend to, and as which sequences."""

import functools

import torch
from torch import Tensor

from ...ops.attention import dense, reading
from ...ops.attention.facts import EmptyRows, Facts, Form, Plan, plan_of, positions
from ...ops.attention.reading import Spans
from .attentions import Sight


class Mask:
    """Rows are given as (batch, length) truth values, on the host."""

    def __init__(self, sight: Sight, batch: int, length: int) -> None:
        self._sight = sight
        self._batch = batch
        self._length = length

    def _visible(self) -> Tensor:
        """(1 or batch, 1 or heads, length, length)."""
        band, mask, real = self._sight
        length = self._length
        if isinstance(real, Tensor):
            real = real.bool()
            mask = real[:, None, :, None] & real[:, None, None, :]
            mask = mask.tril() if band.is_causal else mask
        if not isinstance(mask, Tensor):
            mask = Facts(band=band).visible(length, length)
        heads = mask.size(-3) if mask.dim() > 2 else 1
        return mask.expand(dense.mask_shape([self._batch, heads, length, length], [mask]))

    @functools.cached_property
    def _spans(self) -> Spans:
        if self._sight.source is None:
            first, last = self._sight.band.spans(self._length, self._length)
            spans = Spans(first[None, None], last[None, None], (last - first + 1)[None, None])
        else:
            spans = reading.spans_of(self._visible())
        return Spans(*(x.expand(self._batch, -1, -1) for x in spans))

    def seen_by(self, queries: Tensor) -> Tensor:
        """The rows from each one's first visible key to its last."""
        first, last, count = self._spans
        sees = (queries[:, None] & (count > 0)).flatten(1).long()
        changes = sees.new_zeros(self._batch, self._length + 1)
        changes.scatter_add_(1, first.flatten(1), sees)
        changes.scatter_add_(1, last.flatten(1) + 1, -sees)
        return changes.cumsum(1)[:, :-1] > 0

    def plan(self, live: Tensor, device: torch.device) -> Plan:
        """For the live rows laid end to end. They see no others."""
        index = live.flatten().nonzero().squeeze(1)
        spans = self._among(live)
        found = reading.reading_of(spans, len(index), 1, EmptyRows.ZERO, may_pack=True)
        if found.facts.form is Form.BAND:
            is_empty = (spans.count == 0).unsqueeze(-1)
            empty_rows = is_empty.to(device) if found.has_empty_rows else None
            return plan_of(found.facts, device, empty_rows=empty_rows)
        visible = self._visible().to(device)
        hidden = dense.hidden_keys(visible, [self._batch, *visible.shape[1:]])
        return plan_of(found.facts, device, hidden, order=index.to(device))

    def _among(self, live: Tensor) -> Spans:
        """The live rows' spans, as those of a batch of one row."""
        first, last, count = (x.transpose(1, 2)[live].t()[None] for x in self._spans)
        ranks = (live.flatten().cumsum(0) - 1).view(live.shape)
        sequences = positions(self._batch)[:, None].expand_as(live)[live]
        is_empty = count == 0

        def renumbered(keys: Tensor, if_empty: int) -> Tensor:
            return ranks[sequences, keys.masked_fill(is_empty, 0)].masked_fill(is_empty, if_empty)

        return Spans(renumbered(first, len(sequences)), renumbered(last, -1), count)
