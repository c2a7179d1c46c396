"""What each pass makes of a small graph, and what a kernel looks like at each level.

Run with `EXPECTTEST_ACCEPT=1` to rewrite the snapshots, and read the difference.
"""

from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from head_cases import slicing_everything
from snapshots import after
from support import kernels_of, leaf
from versions import needs_torch

import torch_ascend_backend as ascend
from torch_ascend_backend._tiles.tile import CAN_TRACE
from torch_ascend_backend.fx_passes.head import slices
from torch_ascend_backend.fx_passes.pipeline import PASSES
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.emit.triton_emitter import emit
from torch_ascend_backend.kernels.ascend.target import NpuTarget
from torch_ascend_backend.kernels.host.c_emitter import emit_c
from torch_ascend_backend.kernels.host.target import HostTarget
from torch_ascend_backend.kernels.ir.printer import text_of


def test_every_pass_has_a_snapshot():
    here = Path(__file__)
    text = here.read_text() + (here.parents[1] / "npu/passes/test_npu_snapshots.py").read_text()
    assert [name for name in PASSES if f"def test_{name}(" not in text] == []


def test_adapters():
    def adapted(x, *weights):
        return [F.linear(F.linear(x, a), b).relu() for a, b in (weights[:2], weights[2:])]

    graph = after("adapters", adapted, *map(torch.randn, [(3, 16), *[(2, 16), (5, 2)] * 2]))
    assert_expected_inline(
        graph,
        """\
cat: float32[4, 16] = cat([l_weights_0_, l_weights_2_])
flatten: float32[3, 16] = flatten(l_x_, 0, -2)
t: float32[16, 3] = t(flatten)
mm: float32[4, 3] = mm(cat, t)
split = split(mm, [2, 2])
getitem: float32[2, 3] = getitem(split, 0)
t_1: float32[3, 2] = t(getitem)
getitem_1: float32[2, 3] = getitem(split, 1)
t_2: float32[3, 2] = t(getitem_1)
t_3: float32[2, 5] = t(l_weights_1_)
mm_1: float32[3, 5] = mm(t_1, t_3)
size = size(l_x_, 0)
view: float32[3, 5] = view(mm_1, size, 5)
relu: float32[3, 5] = relu(view)
t_4: float32[2, 5] = t(l_weights_3_)
mm_2: float32[3, 5] = mm(t_2, t_4)
size_1 = size(l_x_, 0)
view_1: float32[3, 5] = view(mm_2, size_1, 5)
relu_1: float32[3, 5] = relu(view_1)
return (relu, relu_1)
""",
    )


def test_repeated_layers():
    def layers(x, *weights):
        for weight in weights:
            x = x @ weight
            for _ in range(16):
                x = x.sin() * 0.5
        return x

    graph = after("repeated_layers", layers, *map(torch.randn, [(2, 2)] * 4))
    assert_expected_inline(
        graph,
        """\
piece_0 = piece_0(l_x_, l_weights_0_)
getitem: float32[2, 2] = getitem(piece_0, 0)
piece_1 = piece_0(getitem, l_weights_1_)
getitem_1: float32[2, 2] = getitem(piece_1, 0)
piece_2 = piece_0(getitem_1, l_weights_2_)
getitem_2: float32[2, 2] = getitem(piece_2, 0)
return (getitem_2,)
""",
    )


def picked(h, weight, labels):
    return (h @ weight).log_softmax(1).gather(1, labels)


@needs_torch("2.13", "older releases trace each detach twice")
def test_head_and_loss():
    inputs = leaf(3, 4), torch.randn(4, 512), torch.randint(512, (3, 1))
    graph = after("head_and_loss", picked, *inputs)
    assert_expected_inline(
        graph,
        """\
mm: float32[3, 512] = aten.mm(primals_1, primals_2)
softmax_moments_default = ascend.softmax_moments(mm, 1)
getitem: float32[3, 1] = getitem(softmax_moments_default, 0)
getitem_1: float32[3, 1] = getitem(softmax_moments_default, 1)
log_default: float32[3, 1] = aten.log(getitem_1)
centred_default: float32[3, 512] = ascend.centred(mm, getitem)
sub_tensor: float32[3, 512] = aten.sub(centred_default, log_default)
detach: float32[3, 512] = aten.detach(sub_tensor)
counted_default: float32[3, 1] = ascend.counted(primals_3, 512, None)
pick_default: float32[3, 1] = ascend.pick(mm, primals_3, 1, 0)
sub_tensor_1: float32[3, 1] = aten.sub(pick_default, getitem)
sub_tensor_2: float32[3, 1] = aten.sub(sub_tensor_1, log_default)
mul_tensor: float32[3, 1] = aten.mul(sub_tensor_2, counted_default)
place_default: float32[3, 512] = ascend.place(tangents_1, primals_3, 1, 0, 512)
detach_1: float32[3, 512] = aten.detach(detach)
exp_default: float32[3, 512] = aten.exp(detach_1)
mul_tensor_1: float32[3, 512] = aten.mul(exp_default, tangents_1)
sub_tensor_3: float32[3, 512] = aten.sub(place_default, mul_tensor_1)
t: float32[512, 4] = aten.t(primals_2)
mm_1: float32[3, 4] = aten.mm(sub_tensor_3, t)
return [mul_tensor, mm_1, None, None]
""",
    )


@needs_torch("2.13", "older releases trace each detach twice")
def test_inner_copies():
    graph = after("inner_copies", lambda x: x.exp().clone().sin(), leaf(4))
    assert_expected_inline(
        graph,
        """\
exp: float32[4] = aten.exp(primals_1)
detach: float32[4] = aten.detach(exp)
sin: float32[4] = aten.sin(exp)
cos: float32[4] = aten.cos(exp)
mul: float32[4] = aten.mul(tangents_1, cos)
detach_1: float32[4] = aten.detach(detach)
mul_1: float32[4] = aten.mul(mul, detach_1)
return [sin, mul_1]
""",
    )


@needs_torch("2.13", "older releases trace each detach twice")
def test_missing_gradients():
    def loss_and_features(x):
        return (y := x.exp()).sum(), y * 2

    graph = after("missing_gradients", loss_and_features, leaf(4))
    assert_expected_inline(
        graph,
        """\
expand: float32[4] = aten.expand(tangents_1, [4])
clone_default: float32[4] = aten.clone(expand, memory_format=torch.contiguous_format)
mul_2: float32[4] = aten.mul(clone_default, detach_1)
return (mul_2,)
""",
    )


def test_unroll_foreach():
    graph = after("unroll_foreach", lambda *x: torch._foreach_mul(x, 2), *map(torch.ones, (3, 4)))
    assert_expected_inline(
        graph,
        """\
mul_scalar: float32[3] = aten.mul(arg0_1, 2)
mul_scalar_1: float32[4] = aten.mul(arg1_1, 2)
return (mul_scalar, mul_scalar_1)
""",
    )


def test_tidy_views():
    graph = after("tidy_views", lambda x: x.view(2, 3).view(3, 2).t().t().exp(), torch.ones(6))
    assert_expected_inline(
        graph,
        """\
view_default: float32[3, 2] = aten.view(arg0_1, [3, 2])
exp: float32[3, 2] = aten.exp(view_default)
return (exp,)
""",
    )


@pytest.mark.skipif(not CAN_TRACE, reason="this torch runs tiles in eager")
def test_valid_shapes():
    def tail(x, out):
        ascend.assemble(ascend.view(x, [4, 2], [4, 0]).exp(), [4, 0], out)

    graph = after("valid_shapes", tail, torch.randn(6, 2), torch.zeros(6, 2))
    assert_expected_inline(
        graph,
        """\
tile_window: float32[4, 2] = ascend.tile_window(arg0_1, [4, 2], [4, 0], [2, 2])
exp: float32[4, 2] = aten.exp(tile_window)
tile_mask: float32[4, 2] = ascend.tile_mask(exp, 0, [2, 2])
tile_place: float32[6, 2] = ascend.tile_place(arg1_1, tile_mask, [4, 0], [2, 2])
copy: float32[6, 2] = aten.copy(arg1_1, tile_place)
copy_: float32[6, 2] = aten.copy_(arg1_1, copy)
return ()
""",
    )


def test_zero_size():
    graph = after("zero_size", lambda x: x.exp()[:0].sum(0) + x, torch.ones(2, 3))
    assert_expected_inline(
        graph,
        """\
full_default: float32[3] = aten.full([3], 0, dtype=torch.float32, device=device(type='cpu'))
add: float32[2, 3] = aten.add(full_default, arg0_1)
return (add,)
""",
    )


def test_fold_constants():
    graph = after("fold_constants", lambda x: x * torch.arange(3.0).cumsum(0), torch.ones(3))
    assert_expected_inline(
        graph,
        """\
folded_0: float32[3] = constant
mul: float32[3] = aten.mul(arg0_1, folded_0)
return (mul,)
""",
    )


def test_head_slices():
    def total(h, weight):
        return (h @ weight).logsumexp(1)

    with slicing_everything(), mock.patch.object(slices, "_FEWEST", 2):
        graph = after("head_slices", total, torch.randn(3, 4), torch.randn(4, 512))
    assert_expected_inline(
        graph,
        """\
slice_tensor: float32[4, 256] = aten.slice(arg1_1, 1, 0, 256)
mm_default: float32[3, 256] = aten.mm(arg0_1, slice_tensor)
softmax_moments_default_1 = ascend.softmax_moments(mm_default, 1)
slice_tensor_1: float32[4, 256] = aten.slice(arg1_1, 1, 256, 512)
mm_default_1: float32[3, 256] = aten.mm(arg0_1, slice_tensor_1)
softmax_moments_default_2 = ascend.softmax_moments(mm_default_1, 1)
getitem_3: float32[3, 1] = getitem(softmax_moments_default_1, 0)
getitem_4: float32[3, 1] = getitem(softmax_moments_default_2, 0)
getitem_5: float32[3, 1] = getitem(softmax_moments_default_1, 1)
getitem_6: float32[3, 1] = getitem(softmax_moments_default_2, 1)
maximum_default: float32[3, 1] = aten.maximum(getitem_3, getitem_4)
sub_tensor: float32[3, 1] = aten.sub(getitem_3, maximum_default)
eq_tensor: bool[3, 1] = aten.eq(getitem_3, maximum_default)
masked_fill_scalar: float32[3, 1] = aten.masked_fill(sub_tensor, eq_tensor, 0)
exp_default: float32[3, 1] = aten.exp(masked_fill_scalar)
mul_tensor_1: float32[3, 1] = aten.mul(getitem_5, exp_default)
sub_tensor_1: float32[3, 1] = aten.sub(getitem_4, maximum_default)
eq_tensor_1: bool[3, 1] = aten.eq(getitem_4, maximum_default)
masked_fill_scalar_1: float32[3, 1] = aten.masked_fill(sub_tensor_1, eq_tensor_1, 0)
exp_default_1: float32[3, 1] = aten.exp(masked_fill_scalar_1)
mul_tensor_4: float32[3, 1] = aten.mul(getitem_6, exp_default_1)
add_tensor_3: float32[3, 1] = aten.add(mul_tensor_1, mul_tensor_4)
log_default: float32[3, 1] = aten.log(add_tensor_3)
add_tensor: float32[3, 1] = aten.add(maximum_default, log_default)
view_default: float32[3] = aten.view(add_tensor, [3])
return (view_default,)
""",
    )


def test_softmax_backward():
    def spelled(grad, y):
        return 0.5 * y * (grad - (y * grad).sum(-1, keepdim=True))

    graph = after("softmax_backward", spelled, torch.randn(2, 3), torch.rand(2, 3))
    assert_expected_inline(
        graph,
        """\
softmax_grad_ext_scalar: float32[2, 3] = ascend.softmax_grad_ext(arg1_1, arg0_1, 0.5, 1)
return (softmax_grad_ext_scalar,)
""",
    )


def test_many_tensors():
    def decay(*tensors):
        for x in tensors:
            x.mul_(0.5)

    graph = after("many_tensors", decay, *map(torch.randn, (2, 3, 4, 5)))
    assert_expected_inline(
        graph,
        """\
fused_mul_copy_each_0 = fused_mul_copy_each_0(arg0_1, columns=[[arg0_1, arg1_1, arg2_1, arg3_1]])
return ()
""",
    )


def test_split_concats():
    def joined(x):
        return torch.cat([(x + n).sin().cos().exp().tanh().abs().sqrt() for n in range(14)])

    graph = after("split_concats", joined, torch.randn(2))
    graph = "".join(line for line in graph.splitlines(True) if "cat" in line)
    assert_expected_inline(
        graph,
        """\
cat_default: float32[14] = aten.cat([sqrt, sqrt_1, sqrt_2, sqrt_3, sqrt_4, sqrt_5, sqrt_6], 0)
cat_default_1: float32[14] = aten.cat([sqrt_7, sqrt_8, sqrt_9, sqrt_10, sqrt_11, sqrt_12, sqrt_13], 0)
cat: float32[28] = aten.cat([cat_default, cat_default_1], 0)
return (cat,)
""",
    )


def test_recompute():
    def around_a_matmul(x, weight):
        wide = x.float()
        return (wide @ weight).relu() * wide

    graph = after("recompute", around_a_matmul, torch.randn(4, 4).bfloat16(), torch.randn(4, 4))
    assert_expected_inline(
        graph,
        """\
_to_copy: float32[4, 4] = aten._to_copy(arg0_1, dtype=torch.float32)
mm: float32[4, 4] = aten.mm(_to_copy, arg1_1)
relu: float32[4, 4] = aten.relu(mm)
_to_copy_1: float32[4, 4] = aten._to_copy(arg0_1, dtype=torch.float32)
mul: float32[4, 4] = aten.mul(relu, _to_copy_1)
return (mul,)
""",
    )


def test_fuse():
    graph = after(
        "fuse", lambda x, w: ((x + 1).relu() @ w).softmax(-1), *map(torch.rand, [(2, 2)] * 2)
    )
    assert_expected_inline(
        graph,
        """\
fused_add_relu_0 = fused_add_relu_0(arg0_1)
relu: float32[2, 2] = getitem(fused_add_relu_0, 0)
mm: float32[2, 2] = aten.mm(relu, arg1_1)
fused_softmax_1 = fused_softmax_1(mm)
_softmax: float32[2, 2] = getitem(fused_softmax_1, 0)
return (_softmax,)
""",
    )


def rms_norm(x, weight):
    return x * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt().bfloat16() * weight


def only_kernel(fn, *shapes, target):
    [kernel] = kernels_of(fn, *(torch.ones(own).bfloat16() for own in shapes), target=target)
    return kernel


def test_a_norm_in_the_ir_and_in_c():
    kernel = only_kernel(rms_norm, (512, 1024), (1024,), target=HostTarget())
    assert_expected_inline(
        text_of(kernel),
        """\
kernel fused_to_copy_pow_mean_add_rsqrt_mul_0(in0: bfloat16*, in1: bfloat16*, out0: bfloat16*)
  nest i0 < 512, lane i1
    sweep i1 < 1024
      v0 = in0[1024 * i0 + i1]
      v1 = mul(v0, v0)
      v2 = reduce sum(v1)
    v3 = mul(v2, 0.0009765625)
    v4 = add(v3, 1e-06)
    v5 = rsqrt(v4)
    v6 = round_bfloat16(v5)
    sweep i1 < 1024
      v0 = in0[1024 * i0 + i1]
      v7 = mul(v0, v6)
      v8 = in1[i1]
      v9 = mul(v7, v8)
      out0[1024 * i0 + i1] = v9
""",
    )
    assert_expected_inline(
        emit_c(kernel),
        """\
NEST int nest0(const u16 *restrict in0,
        const u16 *restrict in1,
        u16 *restrict out0,
        i64 first, i64 last) {
    int fault = 0;
    for (i64 task = first; task < last; task++) {
        const i64 i0 = task;
        float total_v2 = (float)0.0;
        {
            float part0 = (float)0.0;
            #pragma omp simd reduction(+: part0)
            for (i64 i1 = 0; i1 < 1024; i1++) {
                const float v0 = from_bfloat16(in0[1024 * i0 + i1]);
                const float v1 = v0 * v0;
                part0 = part0 + v1;
            }
            total_v2 = total_v2 + part0;
        }
        const float v2 = total_v2;
        const float v3 = (float)0.0009765625;
        const float v4 = v2 * v3;
        const float v5 = (float)1e-06;
        const float v6 = v4 + v5;
        const float v7 = 1.0f / __builtin_sqrtf(v6);
        const float v8 = round_bfloat16(v7);
        {
            #pragma omp simd
            for (i64 i1 = 0; i1 < 1024; i1++) {
                const float v0 = from_bfloat16(in0[1024 * i0 + i1]);
                const float v9 = v0 * v8;
                const float v10 = from_bfloat16(in1[i1]);
                const float v11 = v9 * v10;
                out0[1024 * i0 + i1] = to_bfloat16(v11);
            }
        }
    }
    return fault;
}

int run(const u16 *restrict in0, const u16 *restrict in1, u16 *restrict out0, int threads) {
    int fault = 0;
    SHARE(512, 512 * (0.0 + 20 + 4096 + 6144), nest0(in0, in1, out0, first, last))
    return fault;
}
""",
    )


def test_a_norm_in_triton():
    chip = find_chip("Ascend910B2")
    [program] = emit(only_kernel(rms_norm, (512, 1024), (1024,), target=NpuTarget(chip)), {}, chip)
    assert_expected_inline(
        program.function,
        """\
@triton.jit
def fused_to_copy_pow_mean_add_rsqrt_mul_0(in0, in1, out0, BLOCK0: tl.constexpr, BLOCK1: tl.constexpr):
    i1 = tl.arange(0, BLOCK1)
    v0 = tl.load(in1 + i1).to(tl.float32)
    for tile in range(tl.program_id(0), 86, tl.num_programs(0)):
        start0 = tile * BLOCK0
        i0 = start0 + tl.arange(0, BLOCK0)
        inside0 = i0 < 512
        v1 = tl.load(in0 + i0[:, None] * 1024 + i1[None, :], mask=inside0[:, None], other=0).to(tl.float32)
        v2 = v1 * v1
        v3 = tl.sum(v2, 1)
        v4 = v3 * 0.0009765625
        v5 = v4 + 1e-06
        v6 = tl.rsqrt(v5)
        v7 = rounded(v6, tl.bfloat16)
        v8 = v1 * v7[:, None]
        v9 = v8 * v0[None, :]
        tl.store(out0 + i0[:, None] * 1024 + i1[None, :], v9.to(tl.bfloat16), mask=inside0[:, None])""",
    )


def test_a_concat_is_cut_into_pieces():
    def rotate_half(x):
        return torch.cat([-x[:, 32:], x[:, :32]], -1)

    kernel = only_kernel(rotate_half, (16, 64), target=HostTarget())
    assert_expected_inline(
        text_of(kernel),
        """\
kernel fused_neg_cat_0(in0: bfloat16*, out0: bfloat16*)
  nest i0 < 16, i1 < 32, lane i1
    v0 = in0[64 * i0 + i1 + 32]
    v1 = neg(v0)
    v2 = in0[64 * i0 + i1]
    out0[64 * i0 + i1] = v1
    out0[64 * i0 + i1 + 32] = v2
""",
    )


def test_a_column_sum_beside_a_row_sum_has_a_second_stage():
    kernel = only_kernel(lambda x: ((y := x.softmax(1)), y.sum(0)), (512, 64), target=HostTarget())
    assert_expected_inline(
        text_of(kernel),
        """\
kernel fused_softmax_sum_0(in0: bfloat16*, out0: bfloat16*, out1: bfloat16*, partial0: float32*)
  nest i0 < 512, lane i1, 16 workers
    sweep i1 < 64
      v0 = in0[64 * i0 + i1]
      v1 = reduce max(v0)
    sweep i1 < 64
      v0 = in0[64 * i0 + i1]
      v2 = sub(v0, v1)
      v3 = exp(v2)
      v4 = reduce sum(v3)
    v5 = div(1.0, v4)
    sweep i1 < 64
      v0 = in0[64 * i0 + i1]
      v2 = sub(v0, v1)
      v3 = exp(v2)
      v6 = mul(v3, v5)
      v7 = round_bfloat16(v6)
      partial0[64 * worker + i1] sum= v7
      out0[64 * i0 + i1] = v6
then
  nest i0 < 64, lane i0
    sweep i1 < 16
      v0 = partial0[i0 + 64 * i1]
      v1 = reduce sum(v0)
    out1[i0] = v1
""",
    )
