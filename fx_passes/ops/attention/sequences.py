"""Plans for a padded batch whose real tokens are to be attended to as packed sequences.

Nothing is gathered if it can be helped. The rows are taken end to end, each run of padding is a
sequence of its own, and the padding's results are then set to zero:

    a a a a .        sequences  aaaa | . . | bbb | .
    . b b b .        ends          4     6     9   10

A sequence with a gap has to be joined up, so then the real tokens are put first. That is also done
with dropout: eager gathers them, and a seed gives eager's mask only in that order.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor

from .facts import LONGEST_PADDING, MOST_SEQUENCES, Band, Facts, Form, Plan, plan_of, positions


def plan_for_padding(
    real: Tensor,
    ends: list[int],
    shape: torch.Size,
    band: Band,
    has_dropout: bool,
    device: torch.device,
) -> Plan:
    """`real` numbers the real tokens of a (batch, length) grid. `ends` cuts it into sequences."""
    batch, length = shape
    tokens = batch * length
    is_padding = torch.ones(tokens, dtype=torch.bool, device="cpu")
    is_padding.index_fill_(0, real, False)
    sequences = [(start, end) for start, end in pairwise([0, *ends]) if start < end]
    if len(real) == tokens and all(end - start == length for start, end in sequences):
        return plan_of(Facts(band=band), device)

    order = None
    places = real.tolist()
    # For each sequence, the tokens of the grid from its first to its last.
    stretches = [(places[start], places[end - 1] + 1) for start, end in sequences]
    has_gaps = sum(end - start for start, end in stretches) != len(real)
    all_ends = _with_padding(stretches, tokens)
    if has_gaps or has_dropout or len(all_ends) > MOST_SEQUENCES:
        joined = torch.cat([real, positions(tokens)[is_padding]])
        order = torch.stack([joined, joined.argsort()]).to(device)
        all_ends = _with_padding(sequences, tokens)
    empty_rows = is_padding.view(batch, 1, length, 1).to(device) if len(real) < tokens else None
    return plan_of(Facts(Form.BAND, band, all_ends, all_ends), device, None, empty_rows, order)


def _with_padding(sequences: list[tuple[int, int]], tokens: int) -> tuple[int, ...]:
    """The ends of the sequences, and of the pieces of padding between them."""
    # The pieces of padding are made longer if there would be too many of them.
    spare = max(1, MOST_SEQUENCES - 2 * len(sequences) - 1)
    longest = max(LONGEST_PADDING, math.ceil(tokens / spare))
    ends = {tokens}
    reached = 0
    for start, end in [*sequences, (tokens, tokens)]:
        ends.update(range(reached, start, longest), (start, end))
        reached = end
    return tuple(sorted(ends - {0}))
