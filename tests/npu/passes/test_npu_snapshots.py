"""What each pass for the NPU makes of a small graph, on a 910B with the newest torch_npu.

Run with `EXPECTTEST_ACCEPT=1` to rewrite the snapshots, and read the difference.
"""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from device_support import npu_leaf, on_npu, simulated_only
from expecttest import assert_expected_inline
from snapshots import after

from torch_ascend_backend.kernels.ascend.target import NpuTarget

pytestmark = [
    simulated_only,
    pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases trace other operators"),
]


def test_check_labels():
    def loss(scores, labels):
        return F.cross_entropy(scores, labels)

    graph = after("check_labels", loss, on_npu(3, 5), torch.arange(3, device="npu"))
    assert_expected_inline(
        graph,
        """\
_log_softmax: float32[3, 5] = aten._log_softmax(arg0_1, 1, False)
nll_loss_forward = aten.nll_loss_forward(_log_softmax, arg1_1, None, 1, -100)
counted_default: float32[3] = ascend.counted(arg1_1, 5, -100)
isnan_default: bool[3] = aten.isnan(counted_default)
_to_copy_default: int32[3] = aten._to_copy(isnan_default, dtype=torch.int32)
mul_tensor: int32[3] = aten.mul(_to_copy_default, 5)
getitem: float32[] = getitem(nll_loss_forward, 0)
empty_memory_format: float32[5] = aten.empty([5], dtype=torch.float32, device=device(type='npu', index=0))
view_default: int32[3] = aten.view(mul_tensor, [-1])
index_select_default: float32[3] = aten.index_select(empty_memory_format, 0, view_default)
return (getitem,)
""",
    )


def test_attention():
    def grouped(q, k, v):
        causal = torch.ones(8, 8, dtype=torch.bool, device=q.device).tril()
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        return F.scaled_dot_product_attention(q, k, v, causal).tanh() * 2

    graph = after("attention", grouped, *(on_npu(1, heads, 8, 16) for heads in (4, 2, 2)))
    assert_expected_inline(
        graph,
        """\
ones: bool[8, 8] = ones(8, 8, dtype=torch.bool, device=device(type='npu', index=0))
causal: bool[8, 8] = tril(ones)
attention_plan_default = ascend.attention_plan(causal, [1, 4, 8, 8], [], [], '["0e87830b6fb2d9aacf4c3e6606f856d8 ([True], True)", "zero", false, ["first", true], "float32", "float32"]')
getitem: int64[1] = getitem(attention_plan_default, 0)
getitem_1: bool[1] = getitem(attention_plan_default, 1)
getitem_2: bool[1] = getitem(attention_plan_default, 2)
getitem_3: int64[1] = getitem(attention_plan_default, 3)
permute: float32[1, 4, 8, 16] = permute(l_q_, [0, 1, 2, 3])
permute_1: float32[1, 2, 8, 16] = permute(l_k_, [0, 1, 2, 3])
permute_2: float32[1, 2, 8, 16] = permute(l_v_, [0, 1, 2, 3])
fusion_attention_default = ascend.fusion_attention(permute, permute_1, permute_2, None, None, getitem, getitem_1, getitem_2, getitem_3, 1.0, '[{"head_num": 4, "input_layout": "BNSD", "scale": 0.25}, true, [0, 2147483647, 2147483647, 0, 0], "zero", ["first", true]]')
getitem_4: float32[1, 4, 8, 16] = getitem(fusion_attention_default, 0)
tanh: float32[1, 4, 8, 16] = tanh(getitem_4)
mul: float32[1, 4, 8, 16] = mul(tanh, 2)
return (mul,)
""",
    )


def test_written_out_attention():
    def spelled(q, k, v):
        return ((q @ k.transpose(2, 3) / 4).softmax(-1) @ v).tanh() * 2

    graph = after("written_out_attention", spelled, *(on_npu(1, 2, 8, 16) for _ in range(3)))
    assert_expected_inline(
        graph,
        """\
transpose: float32[1, 2, 16, 8] = transpose(l_k_, 2, 3)
permute: float32[1, 2, 8, 16] = permute(l_q_, [0, 1, 2, 3])
permute_1: float32[1, 2, 8, 16] = permute(transpose, [0, 1, 3, 2])
permute_2: float32[1, 2, 8, 16] = permute(l_v_, [0, 1, 2, 3])
fusion_attention_default = ascend.fusion_attention(permute, permute_1, permute_2, None, None, None, None, None, None, 1.0, '[{"head_num": 2, "input_layout": "BNSD", "scale": 0.25}, true, [0, 2147483647, 2147483647, 0, 0], "zero", ["first", true]]')
getitem: float32[1, 2, 8, 16] = getitem(fusion_attention_default, 0)
tanh: float32[1, 2, 8, 16] = tanh(getitem)
mul: float32[1, 2, 8, 16] = mul(tanh, 2)
return (mul,)
""",
    )


def test_weight_gradients():
    def layer(x, weight):
        return (x @ weight.t()).exp() * 2

    graph = after("weight_gradients", layer, on_npu(2, 3, 4), npu_leaf(5, 4))
    assert_expected_inline(
        graph,
        """\
t: float32[4, 5] = aten.t(primals_1)
matmul: float32[2, 3, 5] = aten.matmul(primals_2, t)
exp: float32[2, 3, 5] = aten.exp(matmul)
detach: float32[2, 3, 5] = aten.detach(exp)
mul: float32[2, 3, 5] = aten.mul(exp, 2)
mul_1: float32[2, 3, 5] = aten.mul(tangents_1, 2)
detach_1: float32[2, 3, 5] = aten.detach(detach)
mul_2: float32[2, 3, 5] = aten.mul(mul_1, detach_1)
view_default: float32[6, 5] = aten.view(mul_2, [6, 5])
t_default: float32[5, 6] = aten.t(view_default)
view_default_1: float32[6, 4] = aten.view(primals_2, [6, 4])
mm_default: float32[5, 4] = aten.mm(t_default, view_default_1)
t_default_1: float32[4, 5] = aten.t(mm_default)
t_1: float32[5, 4] = aten.t(t_default_1)
return [mul, t_1, None]
""",
    )


def test_grouped_matmul():
    def experts(x, weights, ends):
        return torch._grouped_mm(x, weights, ends).relu() * 2

    x, weights = (on_npu(*shape, dtype=torch.bfloat16) for shape in ((16, 16), (2, 16, 8)))
    graph = after("grouped_matmul", experts, x, weights, torch.tensor([8, 16]).int().npu())
    assert_expected_inline(
        graph,
        """\
_to_copy_default: int64[2] = aten._to_copy(arg2_1, dtype=torch.int64)
npu_grouped_matmul_default = npu.npu_grouped_matmul([arg0_1], [arg1_1], group_list=_to_copy_default, split_item=2, group_type=0)
getitem: bfloat16[16, 8] = getitem(npu_grouped_matmul_default, 0)
relu: bfloat16[16, 8] = aten.relu(getitem)
mul: bfloat16[16, 8] = aten.mul(relu, 2)
return (mul,)
""",
    )


@pytest.mark.filterwarnings("ignore:ascend backend. these operators run on the CPU")
def test_place():
    def running(x):
        return x.cumsum(0).t().cumprod(0).exp() * 2

    graph = after("place", running, on_npu(2, 3), cpu_ops=["cumsum", "cumprod"])
    assert_expected_inline(
        graph,
        """\
_to_copy_default: float32[2, 3] = aten._to_copy(arg0_1, device=device(type='cpu'))
cumsum: float32[2, 3] = aten.cumsum(_to_copy_default, 0)
t_1: float32[3, 2] = aten.t(cumsum)
cumprod: float32[3, 2] = aten.cumprod(t_1, 0)
_to_copy_default_2: float32[3, 2] = aten._to_copy(cumprod, device=device(type='npu', index=0), dtype=torch.float32)
exp: float32[3, 2] = aten.exp(_to_copy_default_2)
mul: float32[3, 2] = aten.mul(exp, 2)
return (mul,)
""",
    )


@pytest.mark.filterwarnings("ignore:ascend backend. no kernel can be generated")
def test_vendor_ops():
    def norm(x, weight):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * weight

    with mock.patch.object(NpuTarget, "unavailable", lambda _: "triton-ascend is not installed"):
        graph = after("vendor_ops", norm, on_npu(2, 8), on_npu(8), kernels=0, strict=False)
    assert_expected_inline(
        graph,
        """\
npu_rms_norm_default = npu.npu_rms_norm(arg0_1, arg1_1, 1e-06)
getitem: float32[2, 8] = getitem(npu_rms_norm_default, 0)
return (getitem,)
""",
    )
