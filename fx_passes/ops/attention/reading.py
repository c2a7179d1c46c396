"""Finds out from a dense mask's values which of the operator's modes it stands for.

The device reduces each row to its first visible key, its last, and their count. The host does the
rest with those few numbers:

    1 . . . .     first  0 0 0 3 3
    1 1 . . .     last   0 1 2 3 4     No row has a gap, since count = last - first + 1.
    1 1 1 . .     count  1 2 3 1 2     Row 3 sees nothing before itself, so a sequence starts there.
    . . . 1 .
    . . . 1 1     Packed sequences that end at 3 and 5, in causal mode.

Each guess is accepted only if it gives back every row's span exactly.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .facts import (
    CAUSAL,
    EVERYTHING,
    LONGEST_PADDING,
    MOST_PACKED_TOKENS,
    MOST_SEQUENCES,
    UNLIMITED,
    Band,
    EmptyRows,
    Facts,
    Form,
    positions,
)

_MOST_ELEMENTS = 1 << 26  # Of the mask at a time, since each takes four bytes while it is read.


class Reading(NamedTuple):
    facts: Facts
    has_empty_rows: bool


class Spans(NamedTuple):
    """Each is (batch, heads, queries), on the host. In an empty row, only the count means much."""

    first: Tensor
    last: Tensor
    count: Tensor  # type: ignore[assignment]


def read(visible: Tensor, batch: int, empty_rows: EmptyRows, may_pack: bool) -> Reading:
    """`visible` is (1 or batch, 1 or heads, queries, keys)."""
    return reading_of(spans_of(visible), visible.size(3), batch, empty_rows, may_pack)


def reading_of(
    spans: Spans, keys: int, batch: int, empty_rows: EmptyRows, may_pack: bool
) -> Reading:
    """The most specific mode that fits: a band, else packed sequences, else a dense mask."""
    _, heads, queries = spans.count.shape
    is_empty = spans.count == 0
    has_empty_rows = bool(is_empty.any())
    is_unbroken = spans.count == spans.last - spans.first + 1
    has_gaps = not (is_empty | is_unbroken).all()

    if not (has_gaps or has_empty_rows) and (band := _band_of(spans, keys)):
        return Reading(Facts(band=band), False)
    # Unless they give zeros, empty rows are made to see every key.
    has_open_rows = has_empty_rows and empty_rows is not EmptyRows.ZERO
    may_be_sequences = queries == keys and heads == 1 and not (has_gaps or has_open_rows)
    if may_pack and may_be_sequences:
        rows = Spans(*(x[:, 0].expand(batch, -1) for x in spans))
        if facts := _sequences_of(rows):
            return Reading(facts, has_empty_rows)
    is_causal = not has_open_rows and (spans.last <= positions(queries)).all()
    return Reading(Facts(Form.DENSE, CAUSAL if is_causal else EVERYTHING), has_empty_rows)


def spans_of(visible: Tensor) -> Spans:
    """Each query's first visible key, its last, and their count. This waits for the device."""
    shape = visible.shape
    keys = shape[3]
    for axis in range(3):
        if visible.stride(axis) == 0:
            visible = visible.narrow(axis, 0, 1)
    # With the keys numbered from 1, the largest visible number gives the last key. Numbered from
    # the other end, it gives the first.
    rising = positions(keys).int() + 1
    rising, falling = torch.stack([rising, rising.flip(0)]).to(visible.device)

    parts = []
    rows_at_a_time = max(1, _MOST_ELEMENTS // (visible.size(0) * visible.size(1) * keys))
    for rows in visible.split(rows_at_a_time, dim=2):
        from_the_end = (rows * falling).amax(3)
        from_the_start = (rows * rising).amax(3)
        count = rows.sum(3, dtype=torch.int32)
        parts.append(torch.stack([from_the_end, from_the_start, count]).cpu())
    from_the_end, from_the_start, count = torch.cat(parts, dim=3).long().expand(3, *shape[:3])
    return Spans(keys - from_the_end, from_the_start - 1, count)


def _band_of(spans: Spans, keys: int) -> Band | None:
    """The band that has exactly these spans, if there is one."""
    queries = spans.first.size(-1)
    candidates = [EVERYTHING, CAUSAL]
    if keys >= queries:
        level = positions(queries) + keys - queries
        candidates.append(_widest_band(spans, level, 0, keys - 1))
    for band in candidates:
        first, last = band.spans(queries, keys)
        is_same = (first == spans.first).all() and (last == spans.last).all()
        if is_same and band.before >= 0 and band.after >= 0:
            return band
    return None


def _widest_band(spans: Spans, level: Tensor, start: Tensor | int, end: Tensor | int) -> Band:
    """The band that holds every span. A side on which each span reaches its limit has none."""
    before = UNLIMITED if (spans.first == start).all() else int((level - spans.first).max())
    after = UNLIMITED if (spans.last == end).all() else int((spans.last - level).max())
    return Band(before, after, is_from_end=True)


def _sequences_of(rows: Spans) -> Facts | None:
    """For (batch, length) spans. None unless some row of the batch holds several sequences."""
    batch, length = rows.first.shape
    tokens = positions(batch * length)
    row_starts = tokens - tokens % length
    is_empty = rows.count.flatten() == 0
    first = torch.where(is_empty, tokens, rows.first.flatten() + row_starts)
    last = torch.where(is_empty, tokens, rows.last.flatten() + row_starts)

    # For now, each empty row is a sequence of one token.
    follows_empty = is_empty.roll(1)
    is_start = (first == tokens) & (last == tokens).roll(1)
    is_start |= is_empty | follows_empty | (tokens == row_starts)
    if (is_start & ~is_empty).sum() <= batch:
        return None
    starts = tokens[is_start]
    sequence = is_start.cumsum(0) - 1
    start = starts[sequence]
    end = torch.cat([starts[1:] - 1, tokens[-1:]])[sequence]

    band = _widest_band(Spans(first, last, rows.count), tokens, start, end)
    is_same = first == torch.maximum(start, tokens - band.before)
    is_same &= last == torch.minimum(end, tokens + band.after)
    if not is_same.all() or band.before < 0 or band.after < 0:
        return None

    # A run of empty rows becomes a few sequences, instead of one for each row.
    continues_padding = is_empty & follows_empty & (tokens % LONGEST_PADDING != 0)
    ends = (*tokens[is_start & ~continues_padding][1:].tolist(), len(tokens))
    if len(ends) > MOST_SEQUENCES or len(tokens) > MOST_PACKED_TOKENS:
        return None
    return Facts(Form.BAND, band, ends, ends)
