"""The launcher's logic, against stand-ins for Triton and torch_npu. No test here runs a kernel."""

import contextlib
import dataclasses
import sys
from types import SimpleNamespace

import pytest
from handmade_ir import N, column_reduction, pointwise

from torch_ascend_backend.kernels import ir, notices
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.driver import Driver
from torch_ascend_backend.kernels.ascend.launch import KernelLauncher
from torch_ascend_backend.kernels.ascend.target import NpuTarget
from torch_ascend_backend.kernels.target import BuildError

CHIP = find_chip("Ascend910B2")
EXP = pointwise("exp", ["float32"], "float32", N)


class Machine:
    """Triton and torch_npu, as far as the driver uses them, with a record of what it did."""

    def __init__(self):
        self.device, self.stream = 0, "first"
        self.compiles, self.launches = [], []
        self.refuses = lambda name, constants: False
        self.broken = set()
        self.compiler = SimpleNamespace(ASTSource=lambda *source: source)
        self.language = SimpleNamespace(constexpr=int)
        self.npu = SimpleNamespace(current_device=lambda: self.device, device=self.on_device)
        self._C = SimpleNamespace(
            _npu_getCurrentRawStream=lambda device: ("drained", device, self.stream),
            _npu_getCurrentRawStreamNoWait=lambda device: ("queued", device, self.stream),
        )

    def launcher(self, kernel, release="3.2.0"):
        return KernelLauncher(kernel, CHIP, Driver(self, self, release))

    @contextlib.contextmanager
    def on_device(self, device):
        previous, self.device = self.device, device
        yield
        self.device = previous

    def jit(self, fn, do_not_specialize=()):
        return Function(self, fn, do_not_specialize)

    def compile(self, source):
        function, _, constants = source
        if "compile" in self.broken:
            raise TypeError("another signature")
        self.build(function.fn.__name__, constants)
        handle = function.fn.__name__, self.device

        def run(x, y, z, stream, function, metadata, profile, enter, leave, *arguments):
            if "run" in self.broken:
                raise TypeError("another calling convention")
            assert (y, z, metadata, enter, leave) == (1, 1, {}, None, None)
            assert function[1] == self.device
            self.note("direct", function[0], x, arguments, stream)

        compiled = SimpleNamespace(packed_metadata={})
        compiled._init_handles = lambda: vars(compiled).update(run=run, function=handle)
        return compiled

    def build(self, name, constants):
        self.compiles.append(constants)
        if self.refuses(name, constants):
            raise RuntimeError("ub overflow")

    def note(self, way, name, grid, arguments, stream=None):
        launch = SimpleNamespace(way=way, name=name, grid=grid, arguments=arguments, stream=stream)
        self.launches.append(launch)

    def seen(self, field):
        return [getattr(launch, field) for launch in self.launches]


@dataclasses.dataclass
class Function:
    machine: Machine
    fn: object
    general: list

    def warmup(self, *arguments, grid, **constants):
        assert len(self.general) == len(arguments)
        self.machine.build(self.fn.__name__, constants)

    def __getitem__(self, grid):
        return lambda *arguments, **_: self.machine.note("jit", self.fn.__name__, *grid, arguments)


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setitem(sys.modules, "triton", machine)
    monkeypatch.setitem(sys.modules, "triton.language", machine.language)
    monkeypatch.setattr(notices, "_given", set())
    monkeypatch.delenv("TRITON_ENABLE_TASKQUEUE", raising=False)
    return machine


def tensors(count, device=0):
    return [SimpleNamespace(get_device=lambda: device) for _ in range(count)]


def test_launches_directly_on_the_current_stream_without_draining_the_queue(machine):
    launch, arguments = machine.launcher(EXP), (*tensors(2), 10**7)
    launch(*arguments)
    machine.stream = "second"
    launch(*arguments)
    assert machine.seen("stream") == [("queued", 0, "first"), ("queued", 0, "second")]
    assert machine.seen("arguments") == [arguments] * 2
    assert machine.seen("grid") == [CHIP.cores] * 2
    assert len(machine.compiles) == 1


def test_waits_for_the_queue_when_triton_bypasses_it(machine, monkeypatch):
    monkeypatch.setenv("TRITON_ENABLE_TASKQUEUE", "0")
    machine.launcher(EXP)(*tensors(2), 100)
    assert machine.seen("stream") == [("drained", 0, "first")]


def test_an_older_torch_npu_has_only_the_waiting_getter(machine):
    del machine._C._npu_getCurrentRawStreamNoWait
    machine.launcher(EXP)(*tensors(2), 100)
    assert machine.seen("stream") == [("drained", 0, "first")]


def test_runs_on_the_device_of_the_tensors(machine):
    launch = machine.launcher(EXP)
    for device in (3, 0, 3):
        launch(*tensors(2, device), 100)
    assert [stream[1] for stream in machine.seen("stream")] == [3, 0, 3]
    assert (machine.device, len(machine.compiles)) == (0, 2)


def test_an_unknown_release_gets_the_ordinary_launch(machine):
    machine.launcher(EXP, release="9.9")(*tensors(2), 100)
    assert machine.seen("way") == ["jit"]


@pytest.mark.parametrize("step", ["compile", "run"])
def test_a_direct_launch_that_raises_falls_back_with_one_warning(machine, step):
    machine.broken.add(step)
    launch = machine.launcher(EXP)
    with pytest.warns(UserWarning, match="ordinary launch") as warnings:
        for size in (100, 100, 10**7):
            launch(*tensors(2), size)
    assert (machine.seen("way"), len(warnings)) == (["jit"] * 3, 1)


@pytest.mark.parametrize("release", ["3.2.0", "9.9"])
def test_nothing_runs_if_the_second_stage_does_not_compile(machine, release):
    machine.refuses = lambda name, _: name.endswith("_finish")
    launch = machine.launcher(column_reduction("sum", "float32", 999, 64, CHIP.cores), release)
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
    assert machine.seen("way") == ["direct"]
    assert machine.compiles[0]["BLOCK0"] > 2048 >= machine.compiles[-1]["BLOCK0"]


def test_no_work_is_no_compile_and_no_launch(machine):
    machine.launcher(EXP)(*tensors(2), 0)
    assert machine.compiles == machine.launches == []


def test_offsets_past_int32_are_refused_at_launch(machine):
    with pytest.raises(BuildError, match="32 bits"):
        machine.launcher(pointwise("exp", ["float32"], "float32", N, stride=4))(
            *tensors(2), 2**29 + 9
        )
    assert machine.launches == []


def test_many_sizes_share_a_few_compiles(machine):
    launch = machine.launcher(EXP)
    for size in (*range(1, 5000, 37), *range(5000, 10**7, 99_991)):
        launch(*tensors(2), size)
    assert len(machine.compiles) <= 4


def test_kernels_that_differ_in_name_and_comments_share_a_compile(machine):
    driver = Driver(machine, machine, "3.2.0")
    for kernel in (EXP, dataclasses.replace(EXP, name="other", comments=("model.py:3",))):
        KernelLauncher(kernel, CHIP, driver)(*tensors(2), 100)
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
        ("triton/backends/ascend", None),
    ],
)
def test_says_why_triton_is_unavailable(tmp_path, monkeypatch, folder, advice):
    if folder:
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / "triton" / "__init__.py").write_text("raise AssertionError('imported')")
    with monkeypatch.context() as patch:
        patch.delitem(sys.modules, "triton", raising=False)
        patch.setattr(sys, "path", [str(tmp_path)])
        reason = NpuTarget(CHIP).unavailable()
    assert reason is None if advice is None else advice in reason
