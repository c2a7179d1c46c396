"""The launcher's logic, with no kernel run. `tests/simulator/launcher` has the real launch."""

import contextlib
import dataclasses
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from handmade_ir import N, column_reduction, pointwise

from torch_ascend_backend.kernels import ir
from torch_ascend_backend.kernels.ascend import driver, stacks
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.driver import Driver
from torch_ascend_backend.kernels.ascend.target import KernelLauncher, NpuTarget
from torch_ascend_backend.kernels.target import BuildError

CHIP = find_chip("Ascend910B2")
EXP = pointwise("exp", ["float32"], "float32", N)


class Machine(Driver):
    """A driver with nothing below it, and a record of what it did."""

    def __init__(self):
        self.device, self._compiled = 0, {}
        self.compiles, self.launches = [], []
        self.refuses = lambda name, constants: False

    def launcher(self, kernel):
        return KernelLauncher(kernel, CHIP, self)

    def current_device(self):
        return self.device

    @contextlib.contextmanager
    def on_device(self, device):
        previous, self.device = self.device, device
        yield
        self.device = previous

    def _build(self, program, device, arguments):
        self.compiles.append(program.constants)
        if self.refuses(program.name, program.constants):
            raise RuntimeError("ub overflow")
        return lambda grid, arguments: self.launches.append(
            SimpleNamespace(name=program.name, grid=grid, arguments=arguments, device=self.device)
        )

    def seen(self, field):
        return [getattr(launch, field) for launch in self.launches]


@pytest.fixture
def machine():
    return Machine()


def tensors(count, device=0):
    return [SimpleNamespace(get_device=lambda: device) for _ in range(count)]


def test_waits_for_the_queue_when_triton_bypasses_it(monkeypatch):
    extension = SimpleNamespace(_npu_getCurrentRawStream=abs, _npu_getCurrentRawStreamNoWait=int)
    monkeypatch.setenv("TRITON_ENABLE_TASKQUEUE", "0")
    assert driver._stream_getter(extension) is abs


@pytest.mark.parametrize(("torch", "standard"), [("2.13.0", "c++17"), ("2.14.0+cpu", "c++20")])
def test_launchers_are_built_as_torchs_headers_need(torch, standard, monkeypatch):
    monkeypatch.setattr(stacks, "installed", lambda _: torch)
    monkeypatch.setenv("CC", "echo")
    with driver._toolchain():
        command = subprocess.check_output([os.environ["CC"], "a b.cxx", "-std=c++17"], text=True)
    assert command.startswith("a b.cxx") and command.endswith(f"-std={standard}\n")
    assert os.environ["CC"] == "echo"


@pytest.mark.parametrize(("torch", "chosen"), [("2.13.0", "clang++"), ("2.14.1", "g++")])
def test_the_compiler_is_one_that_gets_the_precompiled_header(torch, chosen, monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(stacks.shutil, "which", lambda name: f"/bin/{name}")
    assert stacks.launcher_compiler(torch) == chosen


def test_runs_on_the_device_of_the_tensors(machine):
    launch = machine.launcher(EXP)
    for device in (3, 0, 3):
        launch(*tensors(2, device), 100)
    assert machine.seen("device") == [3, 0, 3]
    assert (machine.device, len(machine.compiles)) == (0, 2)


def test_nothing_runs_if_the_second_stage_does_not_compile(machine):
    machine.refuses = lambda name, _: name.endswith("_finish")
    launch = machine.launcher(column_reduction("sum", "float32", 999, 64, CHIP.cores))
    with pytest.raises(BuildError, match="ub overflow"):
        launch(*tensors(3))
    assert machine.launches == []


def test_two_stages_are_two_launches(machine):
    machine.launcher(column_reduction("sum", "float32", 5, 64, CHIP.cores))(*tensors(3))
    assert machine.seen("name") == ["sum_of_columns", "sum_of_columns_finish"]
    assert machine.seen("grid") == [CHIP.cores, 1]  # An idle core still leaves its identity.


def test_a_tile_that_overflows_is_tried_smaller(machine):
    machine.refuses = lambda _, constants: constants["BLOCK0"] > 2048
    machine.launcher(EXP)(*tensors(2), 10**7)
    assert len(machine.launches) == 1
    assert machine.compiles[0]["BLOCK0"] > 2048 >= machine.compiles[-1]["BLOCK0"]


def test_a_slight_overflow_costs_only_a_little_of_the_tile(machine):
    machine.refuses = lambda _, constants: constants == machine.compiles[0]
    machine.launcher(EXP)(*tensors(2), 10**7)
    first, second = (constants["BLOCK0"] for constants in machine.compiles)
    assert first > second >= first / 2


def test_no_work_is_no_compile_and_no_launch(machine):
    machine.launcher(EXP)(*tensors(2), 0)
    assert machine.compiles == machine.launches == []


def test_offsets_past_int32_take_a_function_of_their_own(machine):
    launch = machine.launcher(pointwise("exp", ["float32"], "float32", N, stride=64))
    for size in (2**24 + 9, 2**25 + 9):
        launch(*tensors(2), size)
    assert len(machine.compiles) == len(machine.launches) == 2


def test_many_sizes_share_a_few_compiles(machine):
    launch = machine.launcher(EXP)
    for size in (*range(1, 5000, 37), *range(5000, 10**7, 99_991)):
        launch(*tensors(2), size)
    assert len(machine.compiles) <= 4


def test_kernels_that_differ_in_name_and_comments_share_a_compile(machine):
    for kernel in (EXP, dataclasses.replace(EXP, name="other", comments=("model.py:3",))):
        machine.launcher(kernel)(*tensors(2), 100)
    assert (len(machine.compiles), len(machine.launches)) == (1, 2)


def test_a_whole_number_is_passed_as_the_float_that_the_kernel_takes(machine):
    scale = ir.Scalar("float32", frozenset(), (), "a0")
    machine.launcher(pointwise("mul", ["float32", scale], "float32", 100))(*tensors(2), 2)
    assert repr(machine.launches[0].arguments[-1]) == "2.0"


@pytest.mark.parametrize(
    ("folder", "advice"),
    [
        ("", "not installed"),
        ("triton/backends/nvidia", "no Ascend backend"),
        ("triton/backends/ascend", "pip install pybind11"),
        ("triton/backends/ascend pybind11", None),
    ],
)
def test_says_why_triton_is_unavailable(tmp_path, monkeypatch, folder, advice):
    for part in folder.split():
        (tmp_path / part).mkdir(parents=True)
        (tmp_path / "triton" / "__init__.py").write_text("raise AssertionError('imported')")
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "triton", raising=False)
        patch.setattr(sys, "path", [str(tmp_path)])
        reason = NpuTarget(CHIP).unavailable()
    assert reason is None if advice is None else advice in reason
