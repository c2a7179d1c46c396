"""A new user's first commands. `make test-starts` repeats these on other Pythons and torches."""

import json
import os
import subprocess
import sys

import pytest
from install_support import ROOT, ROUTES, install, needs_repository

from torch_ascend_backend import cli
from torch_ascend_backend.simulator import gpu_builds, installation
from torch_ascend_backend.simulator.errors import SimulatorError

needs_setup = pytest.mark.skipif(not installation.is_set_up(), reason="needs `simulate --setup`")

# As CUDA's runtime answers on a machine with one GPU.
ONE_GPU = """
#include <stdlib.h>
int cudaGetDeviceCount(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = !visible || *visible;
    return 0;
}
"""
TRAINS = """
import torch
import torch_ascend_backend as ascend

def scaled_softmax(x):
    return (x * 2).softmax(-1)

x = torch.randn(4, 8)
step = torch.compile(scaled_softmax, backend="ascend", options={"strict": True})
torch.testing.assert_close(step(x.npu()).cpu(), scaled_softmax(x))
kernels = ascend.explain(step, x.npu()).kernels
print([kernel.target for kernel in kernels], torch.cuda.is_available())
"""


@pytest.mark.slow
@needs_repository
@pytest.mark.parametrize("route", ROUTES)
def test_the_readmes_compare_runs(route, tmp_path):
    pytest.importorskip("peft")
    site = install(route, tmp_path)

    def run(*arguments):
        command = [sys.executable, site / "bin" / "ascend-backend", *arguments]
        subprocess.run(
            command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
        )

    run("simulate", "--setup")
    script = ROOT / "benchmarks" / "qwen3_lora.py"
    run("compare", "--json", "figures.json", script, "--batch", "16", "--layers", "2")
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert 0 < figures["compiled"]["launches"] < figures["eager"]["launches"] / 2


@pytest.mark.slow
@needs_setup
@pytest.mark.skipif(not gpu_builds.is_gpu_build(), reason="needs a CUDA build of torch")
def test_a_machine_with_a_gpu(tmp_path, monkeypatch, capfd):
    library = tmp_path / "one_gpu.so"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(build, input=ONE_GPU, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    asks = "import torch; assert torch.cuda.is_available()"
    subprocess.run([sys.executable, "-c", asks], check=True)

    (tmp_path / "train.py").write_text(TRAINS)
    assert cli.main(["simulate", str(tmp_path / "train.py")]) == 0
    assert capfd.readouterr().out == "['triton'] False\n"


@pytest.fixture
def without_triton(tmp_path, monkeypatch):
    """The simulator as Python 3.12 has it."""
    installation.libraries()
    installation.gpu_build_library()
    folder = tmp_path / "simulator"
    folder.mkdir()
    for part in installation.folder().iterdir():
        if not part.name.startswith(("triton-ascend", "ascendnpu-ir")):
            (folder / part.name).symlink_to(part)
    monkeypatch.setattr(installation, "folder", lambda: folder)
    monkeypatch.setattr(installation, "_COMMON_TRITON_HAS_WHEEL", False)


@pytest.mark.slow
@needs_setup
def test_values_need_no_triton(without_triton, tmp_path, capfd):
    (tmp_path / "train.py").write_text(TRAINS)
    assert cli.main(["simulate", str(tmp_path / "train.py")]) == 0
    assert capfd.readouterr().out == "['triton'] False\n"


@needs_setup
@pytest.mark.parametrize("flag", ["--check", "--interpret", "--final-ir"])
def test_the_flags_that_need_triton_say_so(flag, without_triton, capsys):
    assert cli.main(["simulate", flag, __file__]) == 1
    assert "need triton-ascend" in capsys.readouterr().err


def test_a_cuda_build_asks_for_a_cxx_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(SimulatorError, match=r"install g\+\+"):
        gpu_builds.build(tmp_path)


@pytest.mark.parametrize("arguments", [["--setup"], [__file__]])
def test_macos_is_told_what_it_needs(arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert cli.main(["simulate", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "needs Linux" in line


def test_windows_is_told_what_it_needs():
    code = (
        "import sys, argparse; sys.platform = 'win32'\n"
        "sys.modules.update(dict.fromkeys(['fcntl', 'grp', 'pwd', 'resource']))\n"
        "from torch_ascend_backend.cli import main; sys.exit(main(['doctor']))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "WSL" in line
