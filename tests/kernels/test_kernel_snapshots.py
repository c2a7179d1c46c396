"""What a kernel looks like in the IR, in C and in Triton.

Run with `EXPECTTEST_ACCEPT=1` to rewrite the snapshots, and read the difference.
"""

import torch
from expecttest import assert_expected_inline
from support import kernels_of

from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.emit.triton_emitter import emit
from torch_ascend_backend.kernels.ascend.target import NpuTarget
from torch_ascend_backend.kernels.host.c_emitter import emit_c
from torch_ascend_backend.kernels.host.target import HostTarget
from torch_ascend_backend.kernels.ir.printer import text_of


def rms_norm(x, weight):
    return x * (x.float().pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt().bfloat16() * weight


def only_kernel(fn, *shapes, target):
    [kernel] = kernels_of(fn, *(torch.ones(shape).bfloat16() for shape in shapes), target=target)
    return kernel


def test_a_norm_in_the_ir_and_in_c():
    kernel = only_kernel(rms_norm, (512, 1024), (1024,), target=HostTarget())
    assert_expected_inline(
        text_of(kernel),
        """\
kernel fused_to_copy_pow_mean_add_rsqrt_mul_0(in0: bfloat16*, in1: bfloat16*, out0: bfloat16*)
  nest i0 < 512, lane i1
    loop i1 < 1024
      v0 = in0[1024 * i0 + i1]
      v1 = mul(v0, v0)
      v2 = reduce sum(v1)
    v3 = mul(v2, 0.0009765625)
    v4 = add(v3, 1e-06)
    v5 = rsqrt(v4)
    v6 = round_bfloat16(v5)
    loop i1 < 1024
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
    int status = 0;
    for (i64 task = first; task < last; task++) {
        const i64 i0 = task;
        float total_v2 = (float)0.0;
        {
            float part0s[(2 * STRIP)];
            #pragma omp simd
            for (i64 j = 0; j < (2 * STRIP); j++) {
                part0s[j] = (float)0.0;
            }
            for (i64 strip = 0; strip + (2 * STRIP) <= 1024; strip += (2 * STRIP)) {
                #pragma omp simd
                for (i64 j = 0; j < (2 * STRIP); j++) {
                    const i64 i1 = strip + j;
                    const float v0 = from_bfloat16(in0[1024 * i0 + i1]);
                    const float v1 = v0 * v0;
                    part0s[j] = part0s[j] + v1;
                }
            }
            FOLD_2(float, SUM, part0, part0s)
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
    return status;
}

int run(const u16 *restrict in0, const u16 *restrict in1, u16 *restrict out0, int threads) {
    int status = 0;
    SHARE(512, 512 * (0.0 + 20 + 4096 + 6144), nest0(in0, in1, out0, first, last))
    return status;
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
        v7 = rounded_block(v6, tl.bfloat16)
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
    loop i1 < 64
      v0 = in0[64 * i0 + i1]
      v1 = reduce max(v0)
    loop i1 < 64
      v0 = in0[64 * i0 + i1]
      v2 = sub(v0, v1)
      v3 = exp(v2)
      v4 = reduce sum(v3)
    v5 = div(1.0, v4)
    loop i1 < 64
      v0 = in0[64 * i0 + i1]
      v2 = sub(v0, v1)
      v3 = exp(v2)
      v6 = mul(v3, v5)
      v7 = round_bfloat16(v6)
      partial0[64 * worker + i1] sum= v7
      out0[64 * i0 + i1] = v6
then
  nest i0 < 64, lane i0
    loop i1 < 16
      v0 = partial0[i0 + 64 * i1]
      v1 = reduce sum(v0)
    out1[i0] = v1
""",
    )
