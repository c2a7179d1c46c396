"""The simulator's attention over packed sequences, and what its gradient reads."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
import torch_npu

ENDS = [3, 4, 4, 11]
MODES = {
    "no mask": ({}, lambda ahead: ahead < 99),
    "causal": ({"sparse_mode": 3}, lambda ahead: ahead <= 0),
    "window": (
        {"sparse_mode": 4, "pre_tockens": 2, "next_tockens": 0},
        lambda ahead: (ahead <= 0) & (ahead >= -2),
    ),
}


def operands():
    return [torch.randn(11, heads, 16, requires_grad=True) for heads in (4, 2, 2)]


def packed(query, key, value, ends=ENDS, key_ends=None, is_third=False, **mode):
    if mode.get("sparse_mode"):
        mode["atten_mask"] = torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()
    convert = torch.tensor if is_third else list
    mode |= {"actual_seq_qlen": convert(ends), "actual_seq_kvlen": convert(key_ends or ends)}
    call = torch_npu.npu_fusion_attention_v3 if is_third else torch_npu.npu_fusion_attention
    return call(query.npu(), key.npu(), value.npu(), 4, "TND", scale=0.25, **mode)[0].cpu()


def one_by_one(query, key, value, is_visible):
    results = []
    for start, end in pairwise([0, *sorted(set(ENDS))]):
        places = torch.arange(start, end)
        sequence = (x[start:end].transpose(0, 1) for x in (query, key, value))
        mask = is_visible(places - places[:, None])
        results.append(F.scaled_dot_product_attention(*sequence, mask, enable_gqa=True))
    return torch.cat(results, 1).transpose(0, 1)


@pytest.mark.parametrize("is_third", [False, True])
@pytest.mark.parametrize("name", MODES)
def test_each_sequence_attends_to_itself(name, is_third):
    if is_third and not hasattr(torch_npu, "npu_fusion_attention_v3"):
        pytest.skip("this torch_npu has no third version")
    mode, is_visible = MODES[name]
    inputs = operands()
    got = packed(*inputs, is_third=is_third, **mode)
    want = one_by_one(*inputs, is_visible)
    torch.testing.assert_close(got, want)
    upstream = torch.randn_like(want)
    gradients = [torch.autograd.grad(result, inputs, upstream) for result in (got, want)]
    torch.testing.assert_close(*gradients)


def test_tokens_after_the_last_end_get_no_value():
    result = packed(*operands(), ends=[3, 8, 0])
    assert result[:8].isfinite().all() and result[8:].isnan().all()


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        ({"ends": [5, 3, 11]}, "ends that never fall"),
        ({"ends": [5, 12]}, "ends within the tokens"),
        ({"ends": [11] * 2049}, "at most 2048 sequences"),
        ({"ends": [6, 11], "key_ends": [4, 11], "sparse_mode": 3}, "each packed query to see"),
        ({"sparse_mode": 4, "pre_tockens": -1}, "`pre_tockens` of at least 0"),
        ({"atten_mask": torch.zeros(11, 11, dtype=torch.bool)}, "a mask of the longest query"),
    ],
)
def test_what_cann_refuses_is_refused(arguments, limit):
    arguments = {name: x.npu() if torch.is_tensor(x) else x for name, x in arguments.items()}
    with pytest.raises(RuntimeError, match=f"CANN requires {limit}"):
        packed(*operands(), **arguments)


def test_the_gradient_reads_the_saved_result():
    def query_gradient(change):
        query = torch.linspace(-1, 1, 320).view(1, 4, 5, 16).npu().requires_grad_()
        result = F.scaled_dot_product_attention(query, query.detach(), query.detach())
        result.data.add_(change)
        return torch.autograd.grad(result.sum(), query)[0].cpu()

    assert not torch.allclose(query_gradient(0), query_gradient(1))
