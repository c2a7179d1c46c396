"""`npu_fusion_attention` and its third version, which is what SDPA becomes on the NPU."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ..errors import SimulatorError
from .evaluation import FLOATS, reference, require

_NAME = "npu_fusion_attention"
_SCHEDULING = "inner_precise gen_mask_parallel sync"
# The gradient recomputes the forward pass, so it reads none of what that saved.
_SAVED = f"softmax_max softmax_sum softmax_in attention_in numels {_SCHEDULING}"
_GIVEN_MASK, _WHOLE_MASK, _CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND = range(5)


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

    def __post_init__(self) -> None:
        query, heads, self.layout = self.query, self.head_num, self.input_layout.upper()
        if self.layout not in ("BNSD", "BSND", "BSH", "SBH"):
            raise SimulatorError(f"the simulator's {_NAME} does not model the layout {self.layout}")
        same_type = query.dtype == self.key.dtype == self.value.dtype
        require(same_type and query.dtype in FLOATS, _NAME, "one of float32, float16 and bfloat16")
        width = query.shape[-1] // (heads if query.dim() == 3 else 1)
        require(width <= 768, _NAME, "a head size of at most 768")
        self.q, k = self.split(query, -1, width), self.split(self.key, -1, width)
        require(self.q.shape[1] == heads, _NAME, "`head_num` to be the query's number of heads")
        require(heads % k.shape[1] == 0, _NAME, "a whole number of query heads for each key head")
        self.group, v = heads // k.shape[1], self.split(self.value, k.shape[1], -1)
        self.k, self.v = (x.repeat_interleave(self.group, 1) for x in (k, v))

    def split(self, x: Tensor, heads: int, width: int) -> Tensor:
        """As fp32 (batch, head, sequence, width)."""
        x = x.float().transpose(0, 1) if self.layout == "SBH" else x.float()
        x = x.unflatten(-1, (heads, width)) if x.dim() == 3 else x
        return x if self.layout == "BNSD" else x.transpose(1, 2)

    def join(self, x: Tensor) -> Tensor:
        """In the layout's order of elements. Storing merges the last axes where needed."""
        x = x if self.layout == "BNSD" else x.transpose(1, 2)
        return x.transpose(0, 1) if self.layout == "SBH" else x

    def softmax(self, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, each row's maximum and its sum. A row that sees nothing has zero weights."""
        scores = self.q @ self.k.mT
        b, n, rows, columns = scores.shape
        if self.pse is not None:
            forms = (b, n, rows, columns), (b, n, 1, columns), (1, n, rows, columns)
            require(self.pse.shape in forms, _NAME, "a `pse` of the form BNSS, BN1S or 1NSS")
            require(self.pse.dtype == self.query.dtype, _NAME, "a `pse` of the query's type")
            scores = scores + self.pse.float()
        scores = scores * scale
        if self.atten_mask is not None:
            scores = scores.masked_fill(self._hidden(self.atten_mask, rows, columns), -torch.inf)
        peak = scores.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
        powers = (scores - peak).exp()
        total = powers.sum(-1, keepdim=True)
        return powers / total.clamp_min(1), peak, total

    def _hidden(self, mask: Tensor, rows: int, columns: int) -> Tensor:
        require(mask.dtype in (torch.bool, torch.uint8), _NAME, "a bool or uint8 mask")
        mode, ahead = self.sparse_mode, torch.arange(columns) - torch.arange(rows)[:, None]
        ahead -= columns - rows if mode in (_CAUSAL_FROM_END, _BAND) else 0
        outside = (ahead > self.next_tockens) | (ahead < -self.pre_tockens)
        if mode in (_GIVEN_MASK, _WHOLE_MASK):
            fits = mask.dim() in (2, 4) and mask.shape[-2:] == (rows, columns)
            require(fits, _NAME, "a mask of 2 or 4 dimensions that ends in the two lengths")
            return mask.bool() | outside if mode == _GIVEN_MASK else mask.bool()
        if mode not in (_CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND):
            raise SimulatorError(f"the simulator's {_NAME} does not model sparse_mode={mode}")
        require(mask.shape == (2048, 2048), _NAME, f"a 2048 by 2048 mask for sparse_mode={mode}")
        return outside if mode == _BAND else ahead > 0

    def dropout(self, like: Tensor, seed: Tensor | int, offset: Tensor | int) -> Tensor | float:
        """The factors of `dropout`, whose mask torch_npu draws with the same CANN call."""
        require(0 < self.keep_prob <= 1, _NAME, "`keep_prob` above 0 and at most 1")
        if self.keep_prob == 1:
            return 1.0
        mixed = int(seed) if isinstance(seed, Tensor) else hash((seed, offset)) % 2**63
        generator = torch.Generator("cpu").manual_seed(mixed)
        drawn = torch.rand(like.shape, generator=generator, dtype=like.dtype)
        return (drawn >= 1 - self.keep_prob) / self.keep_prob


_SHARED = " ".join(field.name for field in fields(_Call))


@reference(f"npu::{_NAME}", f"npu::{_NAME}_v3", takes=_SHARED, ignored=_SCHEDULING, is_random=True)
def attention(scale: float, outputs: Sequence[Tensor | int], **shared: Any) -> object:
    call, random_state = _Call(**shared), outputs[4:]
    weights, peak, total = call.softmax(scale)
    if isinstance(random_state[0], Tensor):
        # The third version returns its seed and offset as tensors, which a replay must refresh.
        random_state = torch.tensor([[torch.initial_seed()], [0]]).unbind()
    mixed = (weights * call.dropout(weights, *random_state[:2])) @ call.v
    statistics = (x.expand(-1, -1, -1, 8) for x in (peak, total))
    return call.join(mixed), *statistics, None, *random_state


@reference(f"npu::{_NAME}_grad", f"npu::{_NAME}_grad_v3", takes=_SHARED, ignored=_SAVED)
def gradient(dy: Tensor, scale_value: float, seed: int, offset: int, **shared: Any) -> object:
    call = _Call(**shared)
    weights, grad = call.softmax(scale_value)[0], call.split(dy, call.head_num, -1)
    kept = call.dropout(weights, seed, offset)
    weights_grad = grad @ call.v.mT * kept
    centred = weights_grad - (weights_grad * weights).sum(-1, keepdim=True)
    scores_grad = weights * centred * scale_value
    repeated = scores_grad.mT @ call.q, (weights * kept).mT @ grad
    key_grad, value_grad = (x.unflatten(1, (-1, call.group)).sum(2) for x in repeated)
    pse_grad = None if call.pse is None else call.pse * torch.nan  # No document promises it.
    return *map(call.join, (scores_grad @ call.k, key_grad, value_grad)), pse_grad, None
