"""Matmul, softmax and matmul become the fused operator, with eager's values on every row."""

import math

import pytest
import torch
import torch.nn.functional as F
from attention_support import check_attention, heads, padding, seen
from device_support import simulated_only
from torch.utils.checkpoint import checkpoint

pytestmark = simulated_only


def future(x):
    return torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).triu(1)


def lowest(x):
    return torch.finfo(x.dtype).min


def attend(q, k, v, masking=lambda scores: scores, weighing=lambda weights: weights):
    scores = masking(q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)))
    return weighing(F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)) @ v


def in_place(q, k, v):
    scores = torch.matmul(q, k.mT)
    scores *= 0.3
    scores.masked_fill_(future(scores), -math.inf)
    return torch.matmul(scores.softmax(3), v)


def by_einsum(q, k, v):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = torch.einsum("bkhd,bqhd->bhqk", k, q).mul(0.2).softmax(-1)
    return torch.einsum("bhqk, bkhd -> bqhd", weights, v).reshape(2, 6, -1)


def by_bmm(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = torch.bmm(q, k.transpose(1, 2)) / torch.full((), 4.0, device=q.device)
    return torch.bmm(torch.softmax(scores.masked_fill(future(scores), -1e9), -1), v)


SPELLINGS = {
    "plain": attend,
    "in place": in_place,
    "einsum": by_einsum,
    "bmm": by_bmm,
    "one key head": lambda q, k, v: attend(q, k[:, :1], v[:, :1]),
    "added triangle": lambda *x: attend(*x, lambda s: torch.full_like(s, -math.inf).triu(1) + s),
    "dropout": lambda *x: attend(*x, weighing=lambda w: F.dropout(w, 0.4)),
    "dropout, off": lambda *x: attend(*x, lambda s: s * 2, lambda w: F.dropout(w, training=False)),
}


def test_each_spelling_is_fused():
    def fn(*operands):
        return [spelling(*operands) for spelling in SPELLINGS.values()]

    calls, report = check_attention(fn, heads(2, 4, 6), heads(2, 4, 9), heads(2, 4, 9))
    assert [call.sparse_mode for call in calls] == [0, 2, 0, 2, 0, 2, 0, 0]
    assert not any("matmul" in op.op or "bmm" in op.op for op in report.eager_ops)


# With padding on the left, the first queries of a causal model see no key at all.
MASKINGS = {
    "filled": lambda s, hidden, bias: s.masked_fill(hidden, lowest(s)),
    "filled twice": lambda s, hidden, bias: s.masked_fill(hidden, -1e9).masked_fill(
        future(s), -1e9
    ),
    "chosen": lambda s, hidden, bias: torch.where(~hidden, s, -1e4),
    "added": lambda s, hidden, bias: s + torch.where(hidden, lowest(s), s.new_zeros(())),
    "added, -1e4": lambda s, hidden, bias: s + hidden.to(s.dtype) * -1e4,
    "a bias": lambda s, hidden, bias: s + bias,
    "a bias, filled": lambda s, hidden, bias: (s + bias).masked_fill(future(s), -math.inf),
}


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_rows_with_no_key_keep_eagers_values_and_gradients(dtype):
    def fn(q, k, v, real, bias):
        hidden = ~real | future(q[..., :6])
        maskings = [lambda s, m=m: m(s, hidden, bias) for m in MASKINGS.values()]
        return [attend(q, k, v + n, masking) for n, masking in enumerate(maskings)]

    q, k, v = (heads(2, 4, 6, dtype=dtype) for _ in range(3))
    bias = torch.randn(4, 1, 6).to("npu", dtype)
    # Beside -1e4, float32 keeps a score to three decimals.
    tol = 3e-2 if dtype == torch.bfloat16 else 1e-3
    calls, _ = check_attention(fn, q, k, v, padding(2, 6, "left"), bias, tol=tol)
    assert len(calls) == len(MASKINGS)


def test_one_head_without_an_axis_takes_a_mask_for_each_sequence():
    def fn(x, real, bias):
        maskings = (lambda s: s.masked_fill(~real | future(s), -1e9), lambda s: s + bias)
        return [attend(x, x, x, masking) for masking in maskings]

    x, bias = torch.randn(3, 6, 16).npu().requires_grad_(), torch.randn(3, 1, 6).npu()
    calls, _ = check_attention(fn, x, padding(3, 6, "left")[:, 0], bias, disable=["fuse"])
    assert (calls[0].atten_mask.shape, calls[1].pse.shape) == ((3, 1, 6, 6), (3, 1, 1, 6))


def test_rows_that_are_nan_in_eager_stay_so():
    def fn(q, k, v, real):
        hidden = ~real | future(q[..., :6])
        added = torch.where(hidden, -math.inf, 0.0)
        return [
            attend(q, k, v, m)
            for m in (lambda s: s.masked_fill(hidden, -math.inf), lambda s: s + added)
        ]

    args = *(heads(2, 4, 6).detach() for _ in range(3)), padding(2, 6, "left")
    assert all(x.isnan().any() for x in seen(fn, *args)["outputs"])
    assert len(check_attention(fn, *args)[0]) == 2


def test_a_bias_is_stored_once_if_layers_share_it_and_else_inside_each_checkpoint():
    def layer(x, bias):
        return attend(x, x, x, lambda scores: scores + bias)

    def fn(x, *biases):
        for bias in (biases[0], *biases):
            x = checkpoint(layer, x, bias, use_reentrant=False)
        return x

    calls, _ = check_attention(fn, heads(2, 4, 6), *(torch.randn(6, 6).npu() for _ in range(2)))
    shared, _, own, own_again = (call.pse.data_ptr() for call in calls[:4])
    assert [call.pse.data_ptr() for call in calls].count(shared) == 4
    assert own != own_again


def weights_returned(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def weights_without_gradient(q, k, v):
    with torch.no_grad():
        weights = (q @ k.mT).softmax(-1)
    return weights @ v


def query_changed_in_between(q, k, v):
    q = q.detach() * 2
    weights = (q @ k.detach().mT).softmax(-1)
    q.add_(1)
    return weights @ v


NEAR_MISSES = [
    weights_returned,
    weights_without_gradient,
    query_changed_in_between,
    lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    lambda q, k, v: v[..., :6] @ (q @ k.mT).softmax(-1),
    lambda *x: attend(*x, lambda s: s.tanh()),
    lambda *x: attend(*x, lambda s: s.masked_fill(future(s), -5.0)),
    lambda *x: attend(*x, lambda s: s + x[0][..., :6]),  # A bias that is trained.
    lambda *x: attend(*x, weighing=lambda w: w * 2),
    lambda q, k, v: attend(q, k[:1], v[:1]),
]


def test_near_misses_are_left_alone():
    def fn(*operands):
        return [near_miss(*operands) for near_miss in NEAR_MISSES]

    calls, report = check_attention(fn, *(heads(2, 4, 6) for _ in range(3)), disable=["fuse"])
    assert not calls
    assert any(rewrite.pass_name == "softmax_backward" for rewrite in report.rewrites)


def test_the_pass_can_be_disabled():
    operands = [heads(2, 4, 6) for _ in range(3)]
    assert not check_attention(attend, *operands, disable=["written_out_attention"])[0]
