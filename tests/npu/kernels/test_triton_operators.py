"""Every row of the operator table, as Triton, against eager."""

import math

import pytest
import torch
from guarded_npu import SMALL_CHIP, GuardedNpu
from handmade_ir import N, column_reduction, pointwise, row_reduction
from triton_cases import BOOL, I32, I64, OPERATORS, REDUCED, F

from torch_ascend_backend.kernels import ir
from torch_ascend_backend.kernels.ir.ops import OPS, REDUCTIONS, identity

TARGET = GuardedNpu(SMALL_CHIP)

EDGES = {
    F: [0.0, -0.0, 1e-20, -3e-5, 0.5, -0.5, 1.5, 2.5, -1, 0.625, 12, -95, 95, 2**23 + 1],
    I32: [0, 1, -1, 7, 2**24 + 1, 2**31 - 1, -(2**31)],
    I64: [0, 1, -1, 7, 2**24 + 1, 2**32, 2**32 + 7, 2**53, 2**53 + 1, -(2**63)],
    BOOL: [False, True],
}
EDGES[F] += [math.inf, -math.inf, math.nan]
REFERENCES = {
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.logical_not,
    "cast": lambda x: x,
    "round_float16": torch.Tensor.half,
    "round_bfloat16": torch.Tensor.bfloat16,
    "valid_label": lambda loss, is_valid: loss.where(is_valid, math.nan),
}


def columns_of(types):
    """Every combination of edge cases, then 700 random rows."""
    generator = torch.Generator().manual_seed(0)
    edges = [torch.tensor(EDGES[ir.value_type(t)], dtype=getattr(torch, t)) for t in types]
    columns = []
    picks = torch.meshgrid(*(torch.arange(len(edge)) for edge in edges), indexing="ij")
    for edge, pick in zip(edges, picks):
        noise = torch.randn(700, generator=generator) * torch.logspace(-2, 1, 700)
        noise = noise > 0 if edge.dtype == torch.bool else noise.to(edge.dtype)
        columns.append(torch.cat([edge[pick.flatten()], noise]))
    return columns


def evaluate(op, operands, result, *scalars):
    columns = columns_of([operand for operand in operands if isinstance(operand, str)])
    got = torch.zeros(len(columns[0]), dtype=getattr(torch, result))
    TARGET.run(pointwise(op, operands, result, len(got)), *columns, got, *scalars)
    return got, columns


def test_every_row_with_a_triton_form_has_a_case():
    assert {op for op, _, _ in OPERATORS} == {name for name, op in OPS.items() if op.triton}


@pytest.mark.parametrize(("op", "operands", "result"), OPERATORS, ids=str)
def test_operator_matches_eager(op, operands, result):
    got, columns = evaluate(op, operands, result)
    arguments = [columns.pop(0) if isinstance(x, str) else torch.tensor(x[1]) for x in operands]
    want = (REFERENCES.get(op) or getattr(torch, op))(*arguments).to(got.dtype)
    absolute = 1e-6 if op in ("sin", "cos") else 1e-37
    tolerance = {"rtol": 2e-6, "atol": absolute} if result == F else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(got, want, equal_nan=True, **tolerance)


@pytest.mark.parametrize("op", ["neg", "round", "trunc", "tanh", "expm1", "log1p"])
def test_zero_keeps_its_sign(op):
    got, (x,) = evaluate(op, (F,), F)
    assert got[x == 0].signbit().equal(getattr(torch, op)(x[x == 0]).signbit())


@pytest.mark.parametrize("number", [-0.0, 1e-42, 1e39, -math.inf, math.nan, -3.4028234663852886e38])
def test_constants_are_float32(number):
    got, (x,) = evaluate("div", (F, (F, number)), F)
    torch.testing.assert_close(got, x / torch.tensor(number).float(), equal_nan=True)


@pytest.mark.parametrize(
    ("op", "dtype", "number"),
    [("mul", F, 2), ("add", I32, 1), ("xor", I64, 2**40), ("or", BOOL, True)],
)
def test_scalar_arguments(op, dtype, number):
    scalar = ir.Scalar(dtype, frozenset(), (), "a0")
    got, (x,) = evaluate(op, (dtype, scalar), dtype, number)
    want = (REFERENCES.get(op) or getattr(torch, op))(x, number)
    torch.testing.assert_close(got, want, equal_nan=True)


EAGER = {"sum": torch.sum, "prod": torch.prod, "max": torch.amax, "min": torch.amin}


def matrix(op, dtype, rows, columns):
    """All of one sign, so that a tail filled with zeros would change a maximum or a minimum."""
    x = 1 + torch.rand(rows, columns, generator=torch.Generator().manual_seed(0)) / 100
    x = -x if op == "max" else x
    if dtype != F:
        return (x * 1000).int()
    x[0, 1], x[1, -1], x[-1, 2] = math.nan, math.inf, -math.inf
    return x


@pytest.mark.parametrize("columns", [7, 2500], ids=["held", "looped"])
@pytest.mark.parametrize(("op", "dtype"), REDUCED)
def test_row_reduction(op, dtype, columns):
    x = matrix(op, dtype, 5, columns)
    got = x.new_zeros(5)
    TARGET.run(row_reduction(op, dtype, 5, columns), x, got)
    torch.testing.assert_close(got, EAGER[op](x, 1).to(x.dtype), rtol=1e-4, atol=0, equal_nan=True)


@pytest.mark.parametrize("columns", [70, 1100], ids=["held", "looped"])
@pytest.mark.parametrize(("op", "dtype"), REDUCED)
def test_column_reduction_through_partial_results(op, dtype, columns):
    x = matrix(op, dtype, 37, columns)
    got, partial = x.new_zeros(columns), x.new_full((3, columns), 99)
    TARGET.run(column_reduction(op, dtype, 37, columns, workers=3), x, got, partial)
    torch.testing.assert_close(got, EAGER[op](x, 0).to(x.dtype), rtol=1e-4, atol=0, equal_nan=True)


@pytest.mark.parametrize("op", REDUCTIONS)
def test_reductions_over_nothing_give_the_identity(op):
    rows, columns, nothing = torch.full((5,), 9.0), torch.full((5,), 9.0), torch.empty(0)
    TARGET.run(row_reduction(op, F, 5, N), nothing, rows, 0)
    TARGET.run(column_reduction(op, F, N, 5, 3), nothing, columns, torch.full((3, 5), 9.0), 0)
    assert rows.tolist() == columns.tolist() == [identity(op, F)] * 5
