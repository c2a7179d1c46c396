"""Kernels run from the final IR of each of Huawei's compilers. `make test-final-ir` runs more."""

import math

import numpy
import pytest
import torch
import workloads
from agreement import value_difference
from handmade_ir import pointwise
from support import compiled

from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.emit import helpers
from torch_ascend_backend.kernels.ascend.target import programs_for
from torch_ascend_backend.simulator import final_ir, generated, installation, session
from torch_ascend_backend.simulator.compiler.huawei_compiler import Request, compile_kernels

every_compiler = pytest.mark.parametrize("verdicts", installation.CANN_RELEASES, indirect=True)
oldest_compiler = pytest.mark.parametrize("verdicts", ["8.5"], indirect=True)


@pytest.fixture
def verdicts(request, monkeypatch):
    """As `simulate --final-ir --cann`. Gives the compiler's verdict on each launch."""
    if not (installation.is_set_up(request.param) and installation.has_compiler(request.param)):
        pytest.skip(f"needs `simulate --setup --cann {request.param}`")
    monkeypatch.setenv("_TORCH_ASCEND_SIMULATED_CANN", request.param)
    monkeypatch.setattr(session, "mode", lambda: "final-ir")
    seen = []

    def noted(requests):
        [verdict] = compile_kernels(requests)
        if not seen or verdict != seen[-1]:  # It is asked to choose the tiles, and again to run.
            seen.append(verdict)
        return [verdict]

    monkeypatch.setattr(generated, "compile_kernels", noted)
    return seen


def on_npu(function, *arguments):
    torch._dynamo.reset()
    step = compiled(function, verify="off", tune=False)
    return step(*(x.npu() for x in arguments)).cpu()


def rounds(x):
    return (x * 3).bfloat16().float() - (x * 5).half().float()


def clamps(x):
    return torch.maximum(x[0] * 2, x[1]) + torch.minimum(x[1] * 2, x[2])


@every_compiler
@pytest.mark.parametrize("shape", [(300,), ()], ids=["vector", "scalar"])
def test_rounding_is_kept(verdicts, shape):
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    assert on_npu(rounds, x).equal(rounds(x)) and len(verdicts) == 1


@every_compiler
def test_rounding_is_kept_beside_broadcasts(verdicts):
    def rounds_each_rank(x, rows, columns):
        return rounds(rounds(x) + rounds(rows)[:, None, None] + rounds(columns))

    torch.manual_seed(0)
    inputs = torch.rand(3, 5, 24), torch.rand(3), torch.rand(24)
    assert on_npu(rounds_each_rank, *inputs).equal(rounds_each_rank(*inputs)) and len(verdicts) == 1


@oldest_compiler
def test_a_kernel_that_overflows_the_buffer_gets_smaller_tiles(verdicts):
    def scaled_softmax(x):
        return (x * 0.5).softmax(-1)

    x = torch.randn(3, 20_011)
    torch.testing.assert_close(on_npu(scaled_softmax, x), scaled_softmax(x))
    assert "overflow" in verdicts[0].message and verdicts[-1].compiled


@oldest_compiler
def test_a_plain_cast_there_and_back_is_erased(verdicts, monkeypatch):
    plain = "def rounded_block(x, narrow: tl.constexpr):\n    return x.to(narrow).to(tl.float32)"
    monkeypatch.setitem(helpers._HELPERS, "rounded_block", plain)
    x = torch.rand(300)
    assert on_npu(rounds, x).equal(x * 3 - x * 5)


@every_compiler
@pytest.mark.parametrize("place", [0, 2])
def test_a_scalar_maximum_keeps_nan(verdicts, place):
    x = torch.ones(3).index_fill(0, torch.tensor(place), math.nan)
    assert on_npu(clamps, x).isnan() and len(verdicts) == 1


@oldest_compiler
def test_a_plain_scalar_maximum_drops_nan(verdicts, monkeypatch):
    monkeypatch.setitem(helpers._HELPERS, "maximum", "def maximum(a, b):\n    return larger(a, b)")
    assert on_npu(clamps, torch.tensor([math.nan, 1, 1])) == 2


@every_compiler
def test_ragged_rows_and_labels_have_no_scalar_loop(verdicts):
    def loss(x, labels):
        return torch.nn.functional.cross_entropy(x.tril(50) * 2, labels)

    x, labels = torch.randn(70, 333), torch.randint(333, (70,))
    assert value_difference(on_npu(loss, x, labels), loss(x, labels)) is None
    assert verdicts and not any(verdict.scalar_loop for verdict in verdicts)


SMALL = {
    workloads.gpt2: {"n_layer": 1},
    workloads.llama: {"num_hidden_layers": 1},
    workloads.bert: {"num_hidden_layers": 1},
}


@pytest.mark.slow
@every_compiler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("make", workloads.KERNELS + workloads.MODELS, ids=lambda f: f.__name__)
def test_a_workload_gives_eagers_values_with_no_scalar_loop(make, dtype, verdicts):
    def built(device):
        torch.manual_seed(0)
        return make(workloads.Setting(device, dtype), **SMALL.get(make, {}))

    def in_float64():
        exact = built("cpu")
        for x in (*exact.inputs, *exact.leaves):
            x.data = x.double() if x.is_floating_point() else x.data
        exact._upstream = None if workload._upstream is None else workload._upstream.cpu().double()
        return exact.step()

    workload = built("npu")
    got = workload.step(compiled(workload.function, verify="off", tune=False))
    for pair, exact in zip(zip(got, workload.step()), in_float64(), strict=True):
        assert value_difference(*pair, lambda exact=exact: exact) is None
    assert verdicts and not any(verdict.scalar_loop for verdict in verdicts)


@pytest.fixture(scope="module")
def exp():
    """The final IR of `out = exp(x)` for 100 floats, as one program."""
    [program] = programs_for(
        pointwise("exp", ["float32"], "float32", 100), [], find_chip("Ascend910B2")
    )
    request = Request(
        program.name, program.source, program.signature, program.constants, "Ascend910B2"
    )
    return compile_kernels([request])[0].final_ir


def run(text, size=100):
    x, out = numpy.zeros(size, "f4"), numpy.zeros(100, "f4")
    final_ir.run(text, 1, [final_ir.Pointer(array.view("u1"), 0) for array in (x, out)])
    return out


@pytest.mark.parametrize("known", ["vexp", "arith.muli", "hivm.hir.get_block_idx", "scf.for"])
def test_an_unknown_operation_is_an_error(exp, known):
    assert (run(exp) == 1).all()
    with pytest.raises(final_ir.FinalIrError, match=f"unknown operation.*{known}2"):
        run(exp.replace(known, f"{known}2"))


def test_reading_past_a_tensor_is_an_error(exp):
    with pytest.raises(final_ir.FinalIrError, match="leaves its tensor's storage"):
        run(exp, size=99)


def test_what_was_never_loaded_is_nan(exp):
    lines = [line for line in exp.splitlines() if "<gm>" not in line or "load" not in line]
    lines = [line for line in lines if "brc" not in line and "broadcast" not in line]
    assert numpy.isnan(run("\n".join(lines))).all()
