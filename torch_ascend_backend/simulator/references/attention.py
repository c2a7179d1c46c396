"""`npu_fusion_attention` and its third version, which is what SDPA becomes on the NPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_ascend_backend.simulator.errors import SimulatorError
from torch_ascend_backend.simulator.references.table import FLOATS, reference, require

_NAME = "npu_fusion_attention"
_SCHEDULING = "inner_precise gen_mask_parallel sync"
# The gradient recomputes the forward pass, so it reads none of what that saved.
_SAVED = "softmax_max softmax_sum softmax_in attention_in numels"
_GIVEN_MASK, _WHOLE_MASK, _CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND = range(5)


@dataclass(frozen=True)
class _Layout:
    """Converts between an `input_layout` and fp32 (batch, head, sequence, width)."""

    name: str
    width: int

    def split(self, x: Tensor, heads: int | None = None) -> Tensor:
        x = x.float().transpose(0, 1) if self.name == "SBH" else x.float()
        if x.dim() == 3:
            x = x.unflatten(-1, (heads, -1) if heads else (-1, self.width))
        return x if self.name == "BNSD" else x.transpose(1, 2)

    def join(self, x: Tensor) -> Tensor:
        """In the layout's order of elements. Storing merges the last axes where needed."""
        x = x if self.name == "BNSD" else x.transpose(1, 2)
        return x.transpose(0, 1) if self.name == "SBH" else x


def _split_operands(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout_name: str
) -> tuple[_Layout, Tensor, Tensor, Tensor, int]:
    """Also repeats each key and value head for its group of queries, and gives the group's size."""
    if layout_name.upper() not in ("BNSD", "BSND", "BSH", "SBH"):
        raise SimulatorError(f"the simulator's {_NAME} does not model the layout {layout_name}")
    same_type = query.dtype == key.dtype == value.dtype
    require(same_type and query.dtype in FLOATS, _NAME, "one of float32, float16 and bfloat16")
    layout = _Layout(layout_name.upper(), query.shape[-1] // (heads if query.dim() == 3 else 1))
    require(layout.width <= 768, _NAME, "a head size of at most 768")
    q, k = layout.split(query), layout.split(key)
    v = layout.split(value, k.shape[1])
    require(q.shape[1] == heads, _NAME, "`head_num` to be the query's number of heads")
    require(heads % k.shape[1] == 0, _NAME, "a whole number of query heads for each key head")
    group = heads // k.shape[1]
    return layout, q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1), group


def _hidden(mask: Tensor, rows: int, columns: int, mode: int, before: int, after: int) -> Tensor:
    require(mask.dtype in (torch.bool, torch.uint8), _NAME, "a bool or uint8 mask")
    ahead = torch.arange(columns) - torch.arange(rows)[:, None]
    if mode in (_GIVEN_MASK, _WHOLE_MASK):
        fits = mask.dim() in (2, 4) and mask.shape[-2:] == (rows, columns)
        require(fits, _NAME, "a mask of 2 or 4 dimensions that ends in the two sequence lengths")
        outside = (ahead > after) | (ahead < -before)
        return mask.bool() | outside if mode == _GIVEN_MASK else mask.bool()
    if mode not in (_CAUSAL_FROM_START, _CAUSAL_FROM_END, _BAND):
        raise SimulatorError(f"the simulator's {_NAME} does not model sparse_mode={mode}")
    require(mask.shape == (2048, 2048), _NAME, f"a 2048 by 2048 mask for sparse_mode={mode}")
    if mode != _CAUSAL_FROM_START:
        ahead = ahead - (columns - rows)
    return (ahead > after) | (ahead < -before) if mode == _BAND else ahead > 0


def _softmax(
    scores: Tensor, mask: Tensor | None, mode: int, before: int, after: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, each row's maximum and its sum. A row with nothing visible has zero weights."""
    if mask is not None:
        hidden = _hidden(mask, scores.shape[-2], scores.shape[-1], mode, before, after)
        scores = scores.masked_fill(hidden, -torch.inf)
    peak = scores.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)
    powers = (scores - peak).exp()
    total = powers.sum(-1, keepdim=True)
    return powers / total.clamp_min(1), peak, total


def _scores(q: Tensor, k: Tensor, pse: Tensor | None, scale: float, dtype: torch.dtype) -> Tensor:
    scores = q @ k.mT
    if pse is not None:
        b, n, rows, columns = scores.shape
        forms = (b, n, rows, columns), (b, n, 1, columns), (1, n, rows, columns)
        require(pse.shape in forms, _NAME, "a `pse` of the form BNSS, BN1S or 1NSS")
        require(pse.dtype == dtype, _NAME, "a `pse` of the query's type")
        scores = scores + pse.float()
    return scores * scale


def _dropout_factors(
    like: Tensor, keep_prob: float, seed: Tensor | int, offset: Tensor | int
) -> Tensor | float:
    """Those of `dropout` on the weights, whose mask torch_npu draws with the same CANN call."""
    require(0 < keep_prob <= 1, _NAME, "`keep_prob` above 0 and at most 1")
    if keep_prob == 1:
        return 1.0
    mixed = int(seed) if isinstance(seed, Tensor) else hash((seed, offset)) % 2**63
    drawn = torch.rand(
        like.shape, generator=torch.Generator("cpu").manual_seed(mixed), dtype=like.dtype
    )
    return (drawn >= 1 - keep_prob) / keep_prob


@reference(
    "npu::npu_fusion_attention", "npu::npu_fusion_attention_v3", ignored=_SCHEDULING, is_random=True
)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None,
    atten_mask: Tensor | None,
    scale: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    sparse_mode: int,
    outputs: Sequence[Tensor | int],
) -> tuple[Tensor | int | None, ...]:
    layout, q, k, v, _ = _split_operands(query, key, value, head_num, input_layout)
    weights, peak, total = _softmax(
        _scores(q, k, pse, scale, query.dtype), atten_mask, sparse_mode, pre_tockens, next_tockens
    )
    random_state = outputs[4:]
    if isinstance(random_state[0], Tensor):
        # The third version returns its seed and offset as tensors, which a replay must refresh.
        random_state = torch.tensor([[torch.initial_seed()], [0]]).unbind()
    mixed = (weights * _dropout_factors(weights, keep_prob, *random_state[:2])) @ v
    statistics = (x.expand(-1, -1, -1, 8) for x in (peak, total))
    return layout.join(mixed), *statistics, None, *random_state


@reference(
    "npu::npu_fusion_attention_grad",
    "npu::npu_fusion_attention_grad_v3",
    ignored=f"{_SCHEDULING} {_SAVED}",
)
def attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None,
    atten_mask: Tensor | None,
    scale_value: float,
    keep_prob: float,
    pre_tockens: int,
    next_tockens: int,
    sparse_mode: int,
    seed: Tensor | int,
    offset: Tensor | int,
) -> tuple[Tensor | None, ...]:
    layout, q, k, v, group = _split_operands(query, key, value, head_num, input_layout)
    weights, _, _ = _softmax(
        _scores(q, k, pse, scale_value, query.dtype),
        atten_mask,
        sparse_mode,
        pre_tockens,
        next_tockens,
    )
    kept = _dropout_factors(weights, keep_prob, seed, offset)
    grad = layout.split(dy, head_num)
    weights_grad = grad @ v.mT * kept
    centred = weights_grad - (weights_grad * weights).sum(-1, keepdim=True)
    scores_grad = weights * centred * scale_value
    key_grad, value_grad = (
        repeated.unflatten(1, (-1, group)).sum(2)
        for repeated in (scores_grad.mT @ q, (weights * kept).mT @ grad)
    )
    pse_grad = None if pse is None else torch.full_like(pse, torch.nan)  # No document promises it.
    return *map(layout.join, (scores_grad @ k, key_grad, value_grad)), pse_grad, None
