"""What one mask means for a batch's live rows: what they attend to, and as which sequences."""

import functools

import torch
from torch import Tensor

from ...ops.attention import dense, reading
from ...ops.attention.facts import EmptyRows, Facts, Form, Plan, plan_of, positions
from ...ops.attention.reading import Spans
from .attentions import Visibility


class AttentionMask:
    """One batch's mask. A set of rows is (batch, length) truth values, on the host."""

    def __init__(self, visibility: Visibility, batch: int, length: int) -> None:
        self._visibility = visibility
        self._batch = batch
        self._length = length

    def _visible(self) -> Tensor:
        """(1 or batch, 1 or heads, length, length)."""
        band, mask, padding_mask = self._visibility
        length = self._length
        if isinstance(padding_mask, Tensor):
            real = padding_mask.bool()
            mask = real[:, None, :, None] & real[:, None, None, :]
            if band.is_causal:
                mask = mask.tril()
        if not isinstance(mask, Tensor):
            mask = Facts(band=band).visible(length, length)
        heads = mask.size(-3) if mask.dim() > 2 else 1
        return mask.expand(dense.mask_shape([self._batch, heads, length, length], [mask]))

    @functools.cached_property
    def _spans(self) -> Spans:
        if self._visibility.source is None:
            first, last = self._visibility.band.spans(self._length, self._length)
            spans = Spans(first[None, None], last[None, None], (last - first + 1)[None, None])
        else:
            spans = reading.spans_of(self._visible())
        return Spans(*(x.expand(self._batch, -1, -1) for x in spans))

    def seen_by(self, queries: Tensor) -> Tensor:
        """The rows that any of these queries sees, from its first visible key to its last."""
        # Each span adds 1 at its start and -1 after its end. The running sum then counts the spans
        # that cover a row.
        first, last, count = self._spans
        sees = (queries[:, None] & (count > 0)).flatten(1).long()
        changes = sees.new_zeros(self._batch, self._length + 1)
        changes.scatter_add_(1, first.flatten(1), sees)
        changes.scatter_add_(1, last.flatten(1) + 1, -sees)
        return changes.cumsum(1)[:, :-1] > 0

    def plan(self, live: Tensor, device: torch.device) -> Plan:
        """How to attend on the live rows laid end to end. None of them sees a dead row."""
        index = live.flatten().nonzero().squeeze(1)
        spans = self._among(live)
        found = reading.reading_of(spans, len(index), 1, EmptyRows.ZERO, may_pack=True)
        if found.facts.form is Form.BAND:
            is_empty = (spans.count == 0).unsqueeze(-1)
            empty_rows = is_empty.to(device) if found.has_empty_rows else None
            return plan_of(found.facts, device, empty_rows=empty_rows)
        # The mask is no set of sequences, so the operator spreads the rows out again.
        visible = self._visible().to(device)
        hidden = dense.hidden_keys(visible, [self._batch, *visible.shape[1:]])
        return plan_of(found.facts, device, hidden, order=index.to(device))

    def _among(self, live: Tensor) -> Spans:
        """The live rows' spans, numbered as in one sequence that holds only the live rows."""
        first, last, count = (_of_live_queries(x, live) for x in self._spans)
        packed_position = (live.flatten().cumsum(0) - 1).view(live.shape)
        sequence_of_query = positions(self._batch)[:, None].expand_as(live)[live]
        is_empty = count == 0

        def renumbered(keys: Tensor, if_empty: int) -> Tensor:
            in_range = keys.masked_fill(is_empty, 0)
            return packed_position[sequence_of_query, in_range].masked_fill(is_empty, if_empty)

        live_count = len(sequence_of_query)
        return Spans(renumbered(first, live_count), renumbered(last, -1), count)


def _of_live_queries(x: Tensor, live: Tensor) -> Tensor:
    """From (batch, heads, queries) to (1, heads, live queries)."""
    by_query = x.transpose(1, 2)[live]
    return by_query.t().unsqueeze(0)
