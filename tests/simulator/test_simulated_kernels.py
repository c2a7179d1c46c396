"""Generated kernels on the simulated device: as C, and as Triton under `--interpret`."""

import math
import subprocess
import sys

import pytest
import torch
from handmade_ir import N, column_reduction, pointwise

from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.target import NpuTarget
from torch_ascend_backend.kernels.target import BuildError
from torch_ascend_backend.simulator import record_launches, session

TARGET = NpuTarget(find_chip(session.soc()))
EXP = pointwise("exp", ["float32"], "float32", N)


@pytest.fixture(params=[False, True], ids=["c", "interpreter"])
def load(request, monkeypatch):
    if request.param and session.mode() != "interpret":
        pytest.skip("needs `simulate --interpret`")
    monkeypatch.setattr(session, "mode", lambda: "interpret" * request.param)
    return lambda kernel: TARGET.load([kernel])[0]


def test_each_stage_is_recorded_with_its_bytes(load):
    x = torch.randn(200, 10)
    tensors = [t.npu() for t in (x, torch.empty(10), torch.empty(TARGET.cores, 10))]
    with record_launches() as launches:
        load(column_reduction("sum", "float32", 200, 10, TARGET.cores))(*tensors)
    assert launches == ["sum_of_columns", "sum_of_columns_finish"]
    source, result, partial = (t.nbytes for t in tensors)
    assert (launches.bytes_read, launches.bytes_written) == (source + partial, partial + result)
    torch.testing.assert_close(tensors[1].cpu(), x.sum(0), rtol=1e-4, atol=1e-4)


def test_launches_only_what_a_device_would(load):
    launch, nothing = load(EXP), torch.empty(0, device="npu")
    with record_launches() as launches:
        launch(nothing, nothing, 0)
        with pytest.raises(BuildError, match="backwards"):
            load(pointwise("exp", ["float32"], "float32", 5, stride=N))(nothing, nothing, -1)
    assert launches == []


def test_a_bad_label_gives_nan_as_on_a_device(load):
    loss, is_valid = torch.ones(2).npu(), torch.tensor([True, False]).npu()
    out = torch.empty(2, device="npu")
    load(pointwise("valid_label", ["float32", "bool"], "float32", 2))(loss, is_valid, out)
    first, second = out.tolist()
    assert first == 1 and math.isnan(second)


def test_a_captured_kernel_runs_at_each_replay(load):
    launch, x, out = load(EXP), torch.zeros(5, device="npu"), torch.zeros(5, device="npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        launch(x, out, 5)
    x.fill_(1)
    graph.replay()
    torch.testing.assert_close(out.cpu(), torch.full((5,), math.e))


def test_check_gets_every_variant_that_is_launched(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch\n"
        "f = torch.compile(lambda x: (x * 2).softmax(-1) + 1, backend='ascend', dynamic=True)\n"
        "for width in (50, 60, 900):\n"
        "    f(torch.randn(8, width).to('npu'))\n"
    )
    command = "from torch_ascend_backend.cli import main; raise SystemExit(main())"
    done = subprocess.run(
        [sys.executable, "-c", command, "simulate", "--check", str(script)],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 of 3 kernels compile" in done.stdout
