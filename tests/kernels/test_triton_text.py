"""What the Triton emitter writes, and what it declines. Needs no Triton."""

import ast
import dataclasses
import pickle

import pytest
from expecttest import assert_expected_inline
from handmade_ir import N, column_reduction, pointwise, row_reduction

from torch_ascend_backend.kernels import ir
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.target import NpuTarget, programs_for
from torch_ascend_backend.kernels.target import BuildError

A2 = NpuTarget(find_chip("Ascend910B2"))
A5 = NpuTarget(find_chip("Ascend950PR_9589"))
F, I64 = "float32", "int64"


def test_a_row_that_outgrows_the_buffer_is_looped():
    assert_expected_inline(
        A2.source(row_reduction("max", "bfloat16", N, 150_000)),
        """\
# Tiles are chosen at launch. These are for sizes of 1024.
# Launched as max_of_rows[(48,)](..., BLOCK1=5376)
import triton
import triton.language as tl


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(a, b):
    result = larger(a, b)
    if len(result.shape) == 0:  # Of scalars, the compilers of CANN 8.5 and 9.0 drop NaN.
        result = tl.where((a > b) | (a != a), a, b)
    return result


@triton.jit
def largest(x, axis: tl.constexpr):
    return tl.reduce(x, axis, larger)


@triton.jit
def max_of_rows(in0, out0, n0, BLOCK1: tl.constexpr):
    for tile in range(tl.program_id(0), n0, tl.num_programs(0)):
        i0 = tile
        total0 = tl.full((BLOCK1,), float("-inf"), tl.float32)
        for start1 in range(0, 150000 // BLOCK1 * BLOCK1, BLOCK1):
            i1 = start1 + tl.arange(0, BLOCK1)
            v1 = tl.load(in0 + i0 * 150000 + i1).to(tl.float32)
            total0 = maximum(total0, v1)
        for start1 in range(150000 // BLOCK1 * BLOCK1, 150000, BLOCK1):
            i1 = start1 + tl.arange(0, BLOCK1)
            inside1 = i1 < 150000
            v2 = tl.load(in0 + i0 * 150000 + i1, mask=inside1, other=0).to(tl.float32)
            kept3 = (tl.arange(0, BLOCK1).to(tl.float32) < (150000 - start1) * 1.0)
            total0 = maximum(total0, tl.where(kept3, v2, float("-inf")))
        v4 = largest(total0, 0)
        tl.store(out0 + i0, v4.to(tl.bfloat16))
""",
    )


def test_a_column_sum_keeps_one_partial_result_for_each_core():
    assert_expected_inline(
        A2.source(column_reduction("sum", F, 4000, 1024, 48)),
        """\
# Launched as sum_of_columns[(48,)](..., BLOCK0=14, BLOCK1=1024)
# Launched as sum_of_columns_finish[(16,)](..., BLOCK0=64, BLOCK1=64)
import triton
import triton.language as tl


@triton.jit
def sum_of_columns(in0, out0, partial0, BLOCK0: tl.constexpr, BLOCK1: tl.constexpr):
    i1 = tl.arange(0, BLOCK1)
    total0 = tl.full((BLOCK1,), 0.0, tl.float32)
    for tile in range(tl.program_id(0), 286, tl.num_programs(0)):
        start0 = tile * BLOCK0
        i0 = start0 + tl.arange(0, BLOCK0)
        inside0 = i0 < 4000
        v1 = tl.load(in0 + i0[:, None] * 1024 + i1[None, :], mask=inside0[:, None], other=0)
        v2 = tl.sum(v1, 0)
        total0 = total0 + v2
    tl.store(partial0 + tl.program_id(0) * 1024 + i1, total0)


@triton.jit
def sum_of_columns_finish(in0, out0, partial0, BLOCK0: tl.constexpr, BLOCK1: tl.constexpr):
    i0 = tl.arange(0, BLOCK0)
    inside0 = i0 < 48
    for tile in range(tl.program_id(0), 16, tl.num_programs(0)):
        start1 = tile * BLOCK1
        i1 = start1 + tl.arange(0, BLOCK1)
        v0 = tl.load(partial0 + i0[:, None] * 1024 + i1[None, :], mask=inside0[:, None], other=0)
        v1 = tl.sum(v0, 0)
        tl.store(out0 + i1, v1)
""",
    )


@pytest.mark.parametrize(
    ("soc", "helper"), [("Ascend910B2", "rounded_block("), ("Ascend950PR_9589", "rounded(")]
)
def test_only_the_950_pays_an_instruction_to_keep_a_rounding(soc, helper):
    kernel = pointwise("round_bfloat16", ["float32"], "float32", 5000)
    [program] = programs_for(kernel, [], find_chip(soc))
    assert helper in program.body


def test_comments_cannot_become_code():
    plain = pointwise("exp", [F], F, 100)
    commented = dataclasses.replace(plain, comments=("x = 1\nraise SystemExit\r\x00 模型 \\",))
    assert "raise SystemExit" in A2.source(commented)
    assert ast.dump(ast.parse(A2.source(commented))) == ast.dump(ast.parse(A2.source(plain)))


def test_names_keep_their_start_within_the_length_that_ascend_keeps():
    kernel = dataclasses.replace(column_reduction("sum", F, 99, 64, 48), name="add_" * 30)
    names = [program.name for program in programs_for(kernel, (), A2.chip)]
    assert [len(name) for name in names] == [49, 49] and names[0] != names[1]


def test_targets_are_plain_data():
    assert pickle.loads(pickle.dumps(A2)) == A2 and repr(A2) != repr(A5)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (pointwise("pow", [F, F], F, 100), "no fast and exact form of pow"),
        (pointwise("exp", [F], F, 100, stride=-1), "backwards"),
        (row_reduction("prod", "int32", 8, 100), "multiplying"),
    ],
)
def test_declined_on_every_chip(kernel, reason):
    assert reason in A2.declines(kernel) and reason in A5.declines(kernel)


@pytest.mark.parametrize(
    "kernel",
    [
        pointwise("add", [I64, (I64, 1)], I64, 100),
        pointwise("lt", [I64, I64], "bool", 100),
        pointwise("lt", [I64, (I64, 2**24)], "bool", 100),
        pointwise("cast", [I64], F, 100, stride=3),
        row_reduction("max", I64, 8, 100),
        column_reduction("sum", I64, 999, 64, 48),
    ],
)
def test_int64_that_may_be_large_is_declined_below_950(kernel):
    assert "int64" in A2.declines(kernel)
    assert A5.declines(kernel) is None


def squared_positions():
    kernel = pointwise("mul", [(I64, 1), (I64, 1)], I64, N)
    (nest,) = kernel.nests()
    at = nest.writes[0].at
    position, square = ir.Index(I64, at.axes, (), at), nest.body[-1]
    nest.body, square.operands = [position, square], (position, position)
    return kernel


def test_narrowing_is_proved_at_the_sizes_of_each_launch():
    kernel = squared_positions()
    assert A2.declines(kernel) is None
    assert programs_for(kernel, [46_000], A2.chip)[0].body.count("tl.int64") == 1  # At the store.
    with pytest.raises(BuildError, match="int64"):
        programs_for(kernel, [47_000], A2.chip)
    assert programs_for(kernel, [47_000], A5.chip)[0].body.count(".to(tl.int64) *") == 1
