"""What is known of the keys that each query sees, and the operator's mode for it."""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

UNLIMITED = 2**31 - 1  # For `pre_tockens` and `next_tockens`, as torch_npu spells them.
MOST_SEQUENCES = 1024  # The fewest that any of Huawei's documents allows in one packed call.
MOST_PACKED_TOKENS = 1 << 20
# Padding between packed sequences becomes sequences of its own, so short that they cost little.
LONGEST_PADDING = 128

# Values of `sparse_mode`.
_CAUSAL = 2
_CAUSAL_FROM_END = 3
_BAND = 4


def positions(count: int) -> Tensor:
    """On the host, whatever the default device."""
    return torch.arange(count, device="cpu")


class Band(NamedTuple):
    """How far before and after its query a visible key may lie.

    The first query is level with the first key, or with `is_from_end` the last with the last.
    """

    before: int = UNLIMITED
    after: int = UNLIMITED
    is_from_end: bool = False

    @property
    def is_everything(self) -> bool:
        return self.before == self.after == UNLIMITED

    @property
    def is_causal(self) -> bool:
        return self.before == UNLIMITED and self.after == 0

    @property
    def name(self) -> str:
        if self.is_everything:
            return "no mask"
        return "causal mode" if self.is_causal else "band mode"

    @property
    def arguments(self) -> dict[str, int]:
        """torch_npu's, to go with the compressed mask."""
        if self.is_everything:
            return {}
        if self.is_causal:
            mode = _CAUSAL_FROM_END if self.is_from_end else _CAUSAL
            return {"sparse_mode": mode, "next_tockens": 0}
        return {"sparse_mode": _BAND, "pre_tockens": self.before, "next_tockens": self.after}

    def spans(self, queries: int, keys: int) -> tuple[Tensor, Tensor]:
        """The first and the last key that each query sees."""
        level = positions(queries) + (keys - queries if self.is_from_end else 0)
        first = (level - self.before).clamp(min=0)
        last = (level + self.after).clamp(max=keys - 1)
        return first, last


EVERYTHING = Band()
CAUSAL = Band(after=0)


class Form(enum.IntEnum):
    """How the operator is told which keys are hidden."""

    BAND = 0  # The band, and the ends if there are any, say everything.
    DENSE = 1  # A mask tensor says which keys are hidden. Those outside the band all are.
    BIAS = 2  # A tensor is added to the scores.


class EmptyRows(str, enum.Enum):
    """What eager gives a query that sees no key."""

    ZERO = "zero"  # `scaled_dot_product_attention`, and padding under flash attention.
    UNIFORM = "uniform"  # Its scores were filled with one low number, so it weighs all keys alike.
    NAN = "nan"  # They were filled with -inf.


@dataclass(frozen=True)
class Facts:
    """Which keys each query sees, as far as the host knows.

    If there are ends, the sequences are *packed*: the batch's rows lie end to end, each sequence
    stops at its end, and the band holds within it.
    """

    form: Form = Form.BAND
    band: Band = EVERYTHING
    query_ends: tuple[int, ...] = ()
    key_ends: tuple[int, ...] = ()

    @property
    def is_packed(self) -> bool:
        return bool(self.query_ends)

    @property
    def name(self) -> str:
        if self.form is Form.BIAS:
            return "an added mask"
        if self.form is Form.DENSE:
            return "a dense causal mask" if self.band.is_causal else "a dense mask"
        return f"packed sequences with {self.band.name}" if self.is_packed else self.band.name

    def spans(self, queries: int, keys: int) -> tuple[Tensor, Tensor]:
        """As `Band.spans`. Packed queries and keys are numbered through the whole batch."""
        if not self.is_packed:
            return self.band.spans(queries, keys)
        spans = []
        query_start = key_start = 0
        for query_end, key_end in zip(self.query_ends, self.key_ends):
            inside = self.band.spans(query_end - query_start, key_end - key_start)
            spans.append(torch.stack(inside) + key_start)
            query_start = query_end
            key_start = key_end
        first, last = torch.cat(spans, dim=1)
        return first, last

    def visible(self, queries: int, keys: int) -> Tensor:
        """The (queries, keys) mask that the band and the ends stand for, on the host."""
        first, last = self.spans(queries, keys)
        return (positions(keys) >= first[:, None]) & (positions(keys) <= last[:, None])

    def encoded(self) -> tuple[int, ...]:
        """As numbers that a tensor can carry through a graph. `decoded` is the inverse."""
        header = self.form, *self.band, len(self.query_ends)
        return *map(int, header), *self.query_ends, *self.key_ends


@functools.lru_cache(64)
def decoded(numbers: tuple[int, ...]) -> Facts:
    form, before, after, is_from_end, count, *ends = numbers
    band = Band(before, after, bool(is_from_end))
    return Facts(Form(form), band, tuple(ends[:count]), tuple(ends[count:]))


class Plan(NamedTuple):
    """Facts as the attention operator's operands. A tensor that is not needed is empty.

    Their sizes depend on the batch and are not those that were traced, so nothing else reads them.
    """

    facts: Tensor  # Encoded, on the host.
    mask: Tensor  # True where a key is hidden, or else the bias.
    empty_rows: Tensor  # (batch, heads, queries, 1): true for a query that sees no key.
    # For packed sequences, (2, tokens): the permutation that joins up each one, and its inverse.
    # Under a dense mask, (live rows,): where in the padded batch each of the operands' rows lies.
    order: Tensor


def plan_of(
    facts: Facts,
    device: torch.device,
    mask: Tensor | None = None,
    empty_rows: Tensor | None = None,
    order: Tensor | None = None,
) -> Plan:
    tensors = (mask, empty_rows, order)
    operands = (torch.empty(0, device=device) if x is None else x for x in tensors)
    return Plan(torch.tensor(facts.encoded(), device="cpu"), *operands)


def traced_plan(like: Tensor) -> Plan:
    """The fake values that stand for every plan."""
    return Plan(
        facts=like.new_empty(1, dtype=torch.int64, device="cpu"),
        mask=like.new_empty(1, dtype=torch.bool),
        empty_rows=like.new_empty(1, dtype=torch.bool),
        order=like.new_empty(1, dtype=torch.int64),
    )
