"""`npu_fusion_attention` and its third version, which is what SDPA becomes on the NPU.

A call is cut into blocks of (batch, head, length, width) that are computed apart. A padded layout
is one block. The packed layout, TND, has one for each sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ..errors import SimulatorError
from .evaluation import FLOATS, reference, require

_NAME = "npu_fusion_attention"
_SCHEDULING = "inner_precise gen_mask_parallel sync"
_GIVEN_MASK, _WHOLE_MASK, _CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND = range(5)
_MOST_SEQUENCES = 2048  # The most that every release documents.
_MOST_PACKED_HEADS = 256
_MOST_TOKENS = 1 << 20
_STATISTIC_COPIES = 8  # CANN stores each row's maximum and sum this many times.

Ends = Sequence[int] | Tensor | None


@dataclass
class _Call:
    """The arguments that the operator and its gradient share."""

    query: Tensor
    key: Tensor
    value: Tensor
    head_num: int
    input_layout: str
    pse: Tensor | None
    atten_mask: Tensor | None
    keep_prob: float
    pre_tockens: int
    next_tockens: int
    sparse_mode: int
    actual_seq_qlen: Ends
    actual_seq_kvlen: Ends
    softmax_layout: str | None

    def __post_init__(self) -> None:
        self.layout = self.input_layout.upper()
        if self.layout not in ("BNSD", "BSND", "BSH", "SBH", "TND"):
            raise SimulatorError(f"the simulator's {_NAME} does not model the layout {self.layout}")
        same_type = self.query.dtype == self.key.dtype == self.value.dtype
        is_float = self.query.dtype in FLOATS
        require(same_type and is_float, _NAME, "one of float32, float16 and bfloat16")
        require(0 < self.keep_prob <= 1, _NAME, "`keep_prob` above 0 and at most 1")

        width = self.query.size(-1)
        if "H" in self.layout:
            width //= self.head_num
        require(width <= 768, _NAME, "a head size of at most 768")
        self.q = self.split(self.query, -1, width)
        k = self.split(self.key, -1, width)
        v = self.split(self.value, k.size(1), -1)
        heads = self.q.size(1)
        require(heads == self.head_num, _NAME, "`head_num` to be the query's number of heads")
        require(heads % k.size(1) == 0, _NAME, "a whole number of query heads for each key head")
        self.group = heads // k.size(1)
        self.k = k.repeat_interleave(self.group, 1)
        self.v = v.repeat_interleave(self.group, 1)
        self.blocks = self._blocks()

    def split(self, x: Tensor, heads: int, width: int) -> Tensor:
        """As fp32 (batch, head, length, width). Packed sequences are a batch of one."""
        x = x.float()
        if self.layout == "TND":
            require(x.dim() == 3, _NAME, "three dimensions in the layout TND")
            x = x[None]
        elif self.layout == "SBH":
            x = x.transpose(0, 1)
        if "H" in self.layout:
            x = x.unflatten(-1, (heads, width))
        return x if self.layout == "BNSD" else x.transpose(1, 2)

    def join(self, x: Tensor) -> Tensor:
        """In the layout's order of elements. Storing merges axes where needed."""
        x = x if self.layout == "BNSD" else x.transpose(1, 2)
        return x.transpose(0, 1) if self.layout == "SBH" else x

    def _blocks(self) -> list[tuple[slice, slice]]:
        """The queries and the keys of each block."""
        query_ends = _listed(self.actual_seq_qlen)
        key_ends = _listed(self.actual_seq_kvlen)
        if self.layout != "TND":
            # Below the 950 the ends choose the packed kernel, whatever the layout says.
            require(not (query_ends and key_ends), _NAME, "the layout TND where ends are given")
            return [(slice(0, self.q.size(2)), slice(0, self.k.size(2)))]

        require(0 < self.q.size(2) <= _MOST_TOKENS, _NAME, "1 to 1M packed tokens")
        require(self.head_num <= _MOST_PACKED_HEADS, _NAME, "at most 256 heads in the layout TND")
        require(self.v.size(3) <= self.k.size(3), _NAME, "values no wider than the keys")
        require(len(query_ends) <= _MOST_SEQUENCES, _NAME, f"at most {_MOST_SEQUENCES} sequences")
        if self.pse is not None:
            raise SimulatorError(f"the simulator's {_NAME} does not model `pse` in the layout TND")
        while query_ends and query_ends[-1] == key_ends[-1] == 0:  # These are switched off.
            query_ends.pop()
            key_ends.pop()
        queries = _stretches(query_ends, self.q.size(2))
        keys = _stretches(key_ends, self.k.size(2))
        return list(zip(queries, keys, strict=True))

    def scores(self, queries: slice, keys: slice, scale: float) -> Tensor:
        """Those of one block, which are -inf where a key is hidden."""
        scores = self.q[:, :, queries] @ self.k[:, :, keys].mT
        batch, heads, rows, columns = scores.shape
        if self.pse is not None:
            forms = scores.shape, (batch, heads, 1, columns), (1, heads, rows, columns)
            require(self.pse.shape in forms, _NAME, "a `pse` of the form BNSS, BN1S or 1NSS")
            require(self.pse.dtype == self.query.dtype, _NAME, "a `pse` of the query's type")
            scores = scores + self.pse.float()
        scores = scores * scale
        if self.atten_mask is None or not scores.numel():
            return scores
        hidden = self._hidden(self.atten_mask, rows, columns)
        if self.layout == "TND" and self.sparse_mode != _CAUSAL_FROM_START:
            require(not hidden.all(-1).any(), _NAME, "each packed query to see a key")
        return scores.masked_fill(hidden, -torch.inf)

    def _hidden(self, mask: Tensor, rows: int, columns: int) -> Tensor:
        require(mask.dtype in (torch.bool, torch.uint8), _NAME, "a bool or uint8 mask")
        mode = self.sparse_mode
        ahead = torch.arange(columns) - torch.arange(rows)[:, None]
        if mode in (_CAUSAL_FROM_END, _BAND):
            ahead -= columns - rows
        outside = (ahead > self.next_tockens) | (ahead < -self.pre_tockens)
        if mode in (_GIVEN_MASK, _WHOLE_MASK):
            given = self._given_mask(mask, rows, columns)
            return given | outside if mode == _GIVEN_MASK else given
        if mode not in (_CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND):
            raise SimulatorError(f"the simulator's {_NAME} does not model sparse_mode={mode}")
        require(mask.shape == (2048, 2048), _NAME, f"a 2048 by 2048 mask for sparse_mode={mode}")
        if mode == _BAND and self.layout == "TND":
            require(self.pre_tockens >= 0, _NAME, "`pre_tockens` of at least 0 in the layout TND")
        return outside if mode == _BAND else ahead > 0

    def _given_mask(self, mask: Tensor, rows: int, columns: int) -> Tensor:
        if self.layout != "TND":
            fits = mask.dim() in (2, 4) and mask.shape[-2:] == (rows, columns)
            require(fits, _NAME, "a mask of 2 or 4 dimensions that ends in the two lengths")
            return mask.bool()
        longest = tuple(max(x.stop - x.start for x in side) for side in zip(*self.blocks))
        require(mask.shape == longest, _NAME, "a mask of the longest query by the longest key")
        return mask[:rows, :columns].bool()

    def generator(self, seed: Tensor | int, offset: Tensor | int) -> torch.Generator | None:
        """The one that `dropout` would use, whose mask torch_npu draws with the same CANN call."""
        if self.keep_prob == 1:
            return None
        mixed = int(seed) if isinstance(seed, Tensor) else hash((seed, offset)) % 2**63
        return torch.Generator("cpu").manual_seed(mixed)

    def dropout(self, like: Tensor, generator: torch.Generator | None) -> Tensor | float:
        """The factor of each weight."""
        if generator is None:
            return 1.0
        drawn = torch.rand(like.shape, generator=generator, dtype=like.dtype)
        return (drawn >= 1 - self.keep_prob) / self.keep_prob

    def stored(self, statistic: Tensor) -> Tensor:
        """A (batch, head, length, 1) statistic as CANN stores it: by block, and then by head."""
        statistic = statistic.expand(-1, -1, -1, _STATISTIC_COPIES)
        return statistic.flatten()[self._order_of(statistic)]

    def loaded(self, stored: Tensor) -> Tensor:
        """The inverse of `stored`."""
        statistic = torch.empty(*self.q.shape[:3], _STATISTIC_COPIES, dtype=torch.float32)
        require(stored.numel() == statistic.numel(), _NAME, "the forward's softmax statistics")
        statistic.view(-1)[self._order_of(statistic)] = stored.flatten()
        return statistic[..., :1]

    def _order_of(self, statistic: Tensor) -> Tensor:
        places = torch.arange(statistic.numel()).view(statistic.shape)
        if self.softmax_layout == "TND":
            return places.transpose(1, 2).flatten()
        ends = [queries.stop for queries, _ in self.blocks]
        return torch.cat([part.flatten() for part in places.tensor_split(ends, dim=2)])


def _listed(ends: Ends) -> list[int]:
    return ends.tolist() if isinstance(ends, Tensor) else list(ends or ())


def _stretches(ends: list[int], tokens: int) -> list[slice]:
    bounds = list(pairwise([0, *ends]))
    require(all(start <= end for start, end in bounds), _NAME, "ends that never fall")
    require(all(end <= tokens for end in ends), _NAME, "ends within the tokens")
    return [slice(start, end) for start, end in bounds]


def _unwritten(*shape: int) -> Tensor:
    """Nothing promises a value for the tokens after the last end."""
    return torch.full(shape, torch.nan, dtype=torch.float32)


_SHARED = " ".join(field.name for field in fields(_Call))


@reference(f"npu::{_NAME}", f"npu::{_NAME}_v3", takes=_SHARED, ignored=_SCHEDULING, is_random=True)
def attention(scale: float, outputs: Sequence[Tensor | int], **shared: Any) -> object:
    """A row that sees no key gives zeros."""
    call = _Call(**shared)
    random_state = outputs[4:]
    if isinstance(random_state[0], Tensor):
        # The third version returns its seed and offset as tensors, which a replay must refresh.
        random_state = torch.tensor([[torch.initial_seed()], [0]]).unbind()
    generator = call.generator(*random_state[:2])

    result = _unwritten(*call.q.shape[:3], call.v.size(3))
    maxima = _unwritten(*call.q.shape[:3], 1)
    sums = _unwritten(*call.q.shape[:3], 1)
    for queries, keys in call.blocks:
        scores = call.scores(queries, keys, scale)
        if not scores.numel():
            continue
        maximum = scores.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
        powers = (scores - maximum).exp()
        total = powers.sum(-1, keepdim=True)
        weights = powers / total.clamp_min(1)
        result[:, :, queries] = (weights * call.dropout(weights, generator)) @ call.v[:, :, keys]
        maxima[:, :, queries] = maximum
        sums[:, :, queries] = total
    return call.join(result), call.stored(maxima), call.stored(sums), None, *random_state


@reference(
    f"npu::{_NAME}_grad",
    f"npu::{_NAME}_grad_v3",
    takes=_SHARED,
    ignored=f"softmax_in numels {_SCHEDULING}",
)
def gradient(
    dy: Tensor,
    attention_in: Tensor | None,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    scale_value: float,
    seed: int,
    offset: int,
    **shared: Any,
) -> object:
    """Like a device's, it trusts the result and the statistics that the forward saved."""
    call = _Call(**shared)
    if attention_in is None or softmax_max is None or softmax_sum is None:
        raise RuntimeError(f"{_NAME}_grad: CANN requires the forward's result and statistics")
    result_grad = call.split(dy, call.head_num, -1)
    result = call.split(attention_in, call.head_num, -1)
    row_terms = (result_grad * result).sum(-1, keepdim=True)
    maxima = call.loaded(softmax_max)
    sums = call.loaded(softmax_sum).clamp_min(1)
    generator = call.generator(seed, offset)

    query_grad, key_grad, value_grad = (_unwritten(*x.shape) for x in (call.q, call.k, call.v))
    for queries, keys in call.blocks:
        scores = call.scores(queries, keys, scale_value)
        weights = (scores - maxima[:, :, queries]).exp() / sums[:, :, queries]
        kept = call.dropout(weights, generator)
        upstream = result_grad[:, :, queries]
        weights_grad = upstream @ call.v[:, :, keys].mT * kept
        scores_grad = weights * (weights_grad - row_terms[:, :, queries]) * scale_value
        query_grad[:, :, queries] = scores_grad @ call.k[:, :, keys]
        key_grad[:, :, keys] = scores_grad.mT @ call.q[:, :, queries]
        value_grad[:, :, keys] = (weights * kept).mT @ upstream

    key_grad = key_grad.unflatten(1, (-1, call.group)).sum(2)
    value_grad = value_grad.unflatten(1, (-1, call.group)).sum(2)
    pse_grad = None if call.pse is None else call.pse * torch.nan  # No document promises it.
    return *map(call.join, (query_grad, key_grad, value_grad)), pse_grad, None
