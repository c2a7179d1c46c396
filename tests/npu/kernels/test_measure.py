"""What the final IR of Huawei's compiler shows of kernels at their real sizes."""

import json

import pytest
import torch
from handmade_ir import N, pointwise, row_reduction
from support import kernels_of
from torch.nn import functional

from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.target import NpuTarget, programs_for
from torch_ascend_backend.simulator import installation
from torch_ascend_backend.simulator.compiler import check
from torch_ascend_backend.simulator.compiler.huawei_compiler import compile_kernels
from torch_ascend_backend.simulator.final_ir.core import Core, compiled

pytestmark = pytest.mark.skipif(not installation.has_compiler(), reason="needs `simulate --setup`")
CHIP = find_chip("Ascend910B2")


def launches(kernel, *sizes):
    arguments = [None] * len(kernel.buffers) + list(sizes)
    return [
        check.launch_of(p, arguments, p.operand_bytes) for p in programs_for(kernel, sizes, CHIP)
    ]


def steps_of_last_program(text, grid, arguments):
    """Each operation on memory, in order, with none performed."""
    steps = []
    Core(grid - 1, None, steps.append).launch(compiled(text), grid, arguments)
    return steps


def rows_of(function, *arguments):
    kernels = kernels_of(function, *arguments, target=NpuTarget(CHIP))
    return [check.examine(launch) for kernel in kernels for launch in launches(kernel)]


def half(*shape, grad=False):
    return torch.empty(shape, dtype=torch.bfloat16, requires_grad=grad)


def test_the_json_has_a_row_for_each_set_of_sizes(tmp_path, capsys):
    kernel, file = pointwise("exp", ["float32"], "float32", N), tmp_path / "rows.json"
    assert check.report([*launches(kernel, 5), *launches(kernel, 3_000_001)], file) == 0
    small, large = json.loads(file.read_text())
    assert (small["moved_bytes"], small["cores"], small["bound"]) == (40, 1, "launch")
    assert large["moved_bytes"] == pytest.approx(large["operand_bytes"], rel=1e-3)
    assert (large["operand_bytes"], large["cores"], large["bound"]) == (24_000_008, 48, "memory")
    assert 2 <= large["vector_cycles"] / (3_000_001 / 64) <= 2.3  # `exp` takes 2 for 64 floats.
    assert large["compiles"] and not large["scalar_loop"]
    assert "None was run on hardware" in capsys.readouterr().out


def test_a_row_that_is_read_again_shows():
    (row,) = rows_of(lambda x: x.softmax(-1), half(96, 151_936))
    assert row.moved_bytes / row.operand_bytes == pytest.approx(1.5, abs=0.01)


def test_the_softmax_backward_holds_two_rows_of_4096():
    def backward(grad, y):
        return torch.ops.ascend.softmax_grad_ext(grad, y, None, -1)

    (row,) = rows_of(backward, half(4096, 4096), half(4096, 4096))
    assert row.tile == {"BLOCK0": 2, "BLOCK1": 4096} and row.double_buffered


def norm_and_rotary(q, adapter, weight, cos, sin):
    total = (q + adapter).to(q.dtype)
    normal = functional.rms_norm(total.unflatten(-1, (8, 128)), [128], weight)
    q = normal.transpose(1, 2)
    return total.float(), normal, q * cos + torch.cat((-q[..., 64:], q[..., :64]), -1) * sin


def add_and_norm(width):
    def function(x, residual, weight):
        return functional.rms_norm(x + residual, [width], weight), x + residual

    return function, [*(half(2048, width, grad=True) for _ in "xr"), half(width, grad=True)]


CASES = {
    "norm 3584": lambda: add_and_norm(3584),
    "norm 5120": lambda: add_and_norm(5120),
    "norm 8192": lambda: add_and_norm(8192),
    "logsumexp": lambda: (lambda x: x.logsumexp(-1), [half(96, 151_936)]),
    "four rows": lambda: (lambda x: x.logsumexp(-1), [half(4, 1_000_003)]),
    "std": lambda: (torch.std, [half(2000, 2001)]),
    "rotary": lambda: (
        norm_and_rotary,
        [half(4, 500, 1024), torch.empty(4, 500, 1024), half(128), half(500, 128), half(500, 128)],
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "norm 3584")) for name in CASES]
)
def test_large_kernels_move_their_operands_once_on_all_cores(name):
    function, arguments = CASES[name]()
    large = [row for row in rows_of(function, *arguments) if row.operand_bytes > 4e6]
    assert large
    for row in large:
        assert row.moved_bytes <= 1.15 * row.operand_bytes and row.cores >= 40, row
        assert row.double_buffered and not row.scalar_loop, row


@pytest.mark.parametrize("size", [N, 2**31 + 1005, 2**33 + 1005])
def test_positions_past_int32_reach_the_last_cell(size):
    cells = 2**31 + 1005 if size is N else size
    sizes = [cells] * (size is N)
    (launch,) = launches(pointwise("neg", ["bfloat16"], "bfloat16", size), *sizes)
    [verdict] = compile_kernels([launch.request])
    tiles = -(-cells // launch.request.constants["BLOCK0"])
    *_, store = steps_of_last_program(verdict.final_ir, tiles, launch.arguments)
    assert store.result.offset + store.result.shape[0] == cells and not verdict.scalar_loop


@pytest.mark.parametrize("columns", [128, 151_936])
def test_offsets_past_int32_reach_the_last_row(columns):
    rows = 2**32 // columns + 3
    (launch,) = launches(row_reduction("sum", "bfloat16", N, columns), rows)
    [verdict] = compile_kernels([launch.request])
    tiles = -(-rows // launch.request.constants.get("BLOCK0", 1))
    steps = steps_of_last_program(verdict.final_ir, tiles, launch.arguments)
    *_, last = (step.operands[0] for step in steps if step.op == "load")
    assert last.offset + torch.Size(last.shape).numel() == rows * columns
    assert not verdict.scalar_loop
