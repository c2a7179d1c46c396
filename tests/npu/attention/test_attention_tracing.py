"""Default attention keeps its sizes symbolic while it is traced, and its dropout is random."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from attention_support import heads, padding, seen
from support import assert_same, compiled
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint


def steps(rows, columns):
    """How far each key lies behind each query."""
    return torch.arange(rows, device="npu")[:, None] - torch.arange(columns, device="npu")


MASKINGS = {
    "causal": lambda b, n, m: {"is_causal": True},
    "no mask": lambda b, n, m: {},
    "left padding": lambda b, n, m: {"attn_mask": (steps(n, m) >= 0) & padding(b, m, "left")},
    "right padding": lambda b, n, m: {"attn_mask": padding(b, m, "right").repeat(1, 1, n, 1)},
    "window": lambda b, n, m: {"attn_mask": steps(n, m).abs() < 3},
    "one for each head": lambda b, n, m: {"attn_mask": (torch.rand(4, n, m) < 0.7).npu()},
    "float": lambda b, n, m: {"attn_mask": torch.randn(b, 1, n, m).npu()},
    "dropout": lambda b, n, m: {"is_causal": True, "dropout_p": 0.3},
}


def attend(query, key, value, masking):
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=True, **masking)


QUICK = ("left padding", "float", "dropout")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in MASKINGS],
)
def test_one_graph_serves_every_batch_and_length(name):
    compiled(attend)  # The backend has registered its kernels, which other backends then see too.
    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(attend, backend=counter, fullgraph=True)
    for batch, rows, columns in ((2, 9, 11), (3, 13, 6), (5, 7, 7), (2, 20, 33)):
        operands = heads(batch, 4, rows), heads(batch, 2, columns), heads(batch, 2, columns)
        args = *operands, MASKINGS[name](batch, rows, columns)
        assert_same(seen(run, *args), seen(attend, *args))
    assert counter.frame_count == 2  # Dynamo's first graph is always for one size.


def test_a_call_that_eager_refuses_is_refused_in_its_words():
    x, mask = heads(2, 4, 8), torch.ones(8, 8, dtype=torch.bool).npu()
    with pytest.raises(RuntimeError, match="attn_mask should"):
        compiled(attend)(x, x, x, {"attn_mask": mask, "is_causal": True})


def by_torch(query, key, value):
    return F.scaled_dot_product_attention(query, key, value, dropout_p=0.5) * 2


def by_torch_npu(query, key, value):
    fused = torch_npu.npu_fusion_attention
    return fused(query, key, value, 4, "BNSD", scale=0.25, keep_prob=0.5)[0] * 2


@pytest.mark.parametrize("call", [by_torch, by_torch_npu])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_two_like_calls_draw_eagers_two_masks_and_keep_them(call, is_checkpointed):
    def once(*operands):
        return (
            checkpoint(call, *operands, use_reentrant=False) if is_checkpointed else call(*operands)
        )

    def twice(*operands):
        return once(*operands), once(*operands)

    operands, run = [heads(2, 4, 12) for _ in range(3)], compiled(twice, fullgraph=True)
    for seed in (1, 2):
        got = seen(run, *operands, seed=seed)
        assert not torch.equal(*got["outputs"])
        assert_same(got, seen(twice, *operands, seed=seed))


class ByHand(torch.autograd.Function):
    """As ring attention does it: the seed goes to the gradient through Python."""

    @staticmethod
    def forward(ctx, query, key, value):
        fused = torch_npu.npu_fusion_attention
        mixed, peak, total, _, *ctx.state = fused(query, key, value, 4, "BNSD", keep_prob=0.5)
        ctx.save_for_backward(query, key, value, peak, total, mixed)
        return mixed

    @staticmethod
    def backward(ctx, upstream):
        names = ("softmax_max", "softmax_sum", "attention_in", "seed", "offset", "numels")
        saved = dict(zip(names, (*ctx.saved_tensors[3:], *ctx.state)))
        gradient = torch_npu.npu_fusion_attention_grad
        return gradient(*ctx.saved_tensors[:3], upstream, 4, "BNSD", keep_prob=0.5, **saved)[:3]


def test_a_gradient_written_by_hand_gets_the_real_seed():
    def fn(*operands):
        return ByHand.apply(*operands) * 2

    operands = [heads(2, 4, 12) for _ in range(3)]
    assert_same(seen(compiled(fn), *operands), seen(fn, *operands))


def test_dropout_on_frozen_operands_stays_in_the_graph():
    operands = [heads(2, 4, 12).detach() for _ in range(3)]
    run = compiled(by_torch_npu, fullgraph=True)
    assert_same(seen(run, *operands), seen(by_torch_npu, *operands))
