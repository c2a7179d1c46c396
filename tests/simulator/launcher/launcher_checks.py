"""Run by `test_real_launcher.py`. They look at what reaches `rtKernelLaunch`.

torch_npu's operators have no values here, so tensors are only made empty, copied and viewed.
"""

import ctypes
import math
import struct
import threading
from types import SimpleNamespace

import pytest
import torch
import torch_npu
import triton
from handmade_ir import N, pointwise

from torch_ascend_backend._common import notices
from torch_ascend_backend.kernels import ir
from torch_ascend_backend.kernels.ascend import driver
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.target import KernelLauncher, programs_for
from torch_ascend_backend.kernels.target import BuildError
from torch_ascend_backend.simulator import final_ir

RUNTIME = ctypes.CDLL("libruntime.so")
CHIP = find_chip(torch.npu.get_device_name())
SCALE = pointwise("mul", ["float32", ir.Scalar("float32", frozenset(), (), "a0")], "float32", N)
both_ways = pytest.mark.parametrize("release", ["3.2.0", "3.2.1"], ids=["direct", "ordinary"])
count, is_held = (ctypes.c_int.in_dll(RUNTIME, name) for name in ("launch_count", "is_held"))


class Launch(ctypes.Structure):
    _fields_ = (
        ("binary", ctypes.c_char_p),
        ("stream", ctypes.c_void_p),
        *((name, ctypes.c_uint32) for name in ("blocks", "is_queued", "timed_out")),
        ("first_input", ctypes.c_float),
        ("packed", ctypes.c_ubyte * 256),
    )

    @property
    def arguments(self):
        """The FFTS address, a lock and a workspace; the kernel's four; and the grid."""
        return struct.unpack_from("<5Qif3i", self.packed)

    def run(self):
        x, out, n, factor = self.arguments[3:7]
        pointers = [final_ir.Pointer.into(address, 4 * n, 0) for address in (x, out)]
        final_ir.run(self.binary.decode(), self.blocks, [*pointers, n, factor])


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
    yield
    finished()


def launcher(release="3.2.0", extension=torch_npu._C):
    module = SimpleNamespace(npu=torch_npu.npu, _C=extension)
    return KernelLauncher(SCALE, CHIP, driver.Driver(triton, module, release))


def pair(size=5000, device="npu:0"):
    return torch.arange(float(size)).to(device), torch.full((size,), math.nan).to(device)


def finished():
    """The launches since the last call."""
    is_held.value = 0
    torch.npu.synchronize()
    launches, count.value = (Launch * 16).in_dll(RUNTIME, "launches")[: count.value], 0
    return list(map(Launch.from_buffer_copy, launches))


@both_ways
@pytest.mark.filterwarnings("error:ascend backend")
def test_arguments_grid_and_stream(release):
    (x, out), stream, launch = pair(), torch.npu.Stream(), launcher(release)
    launch(x, out, 5000, 2)  # A whole number for a float.
    [first] = finished()
    first.run()
    assert out.cpu().equal(torch.arange(5000.0) * 2)
    with torch.npu.stream(stream):
        launch(x[1:], out, 4999, 0.5)  # An odd address.
    [second] = finished()
    second.run()
    assert out.cpu()[:-1].equal(torch.arange(1.0, 5000) / 2)
    grid = programs_for(SCALE, [5000], CHIP)[0].grid
    assert first.arguments == (0xFF75, 0, 0, x.data_ptr(), out.data_ptr(), 5000, 2.0, grid, 1, 1)
    assert second.arguments[3:7] == (x.data_ptr() + 4, out.data_ptr(), 4999, 0.5)
    assert first.blocks == grid > 1
    assert first.stream == torch.npu.current_stream().npu_stream != second.stream
    assert second.stream == stream.npu_stream


def test_runs_on_the_stream_of_the_tensors_device():
    launcher()(*pair(device="npu:1"), 5000, 2.0)
    assert torch.npu.current_device() == 0
    with torch.npu.device(1):
        [launch] = finished()
    streams = [torch.npu.current_stream(device).npu_stream for device in (0, 1)]
    assert streams.index(launch.stream) == 1


OLDER = SimpleNamespace(
    _npu_getCurrentRawStream=torch_npu._C._npu_getCurrentRawStream,
    _npu_getCurrentStream=torch_npu._C._npu_getCurrentStream,
)


@pytest.mark.parametrize("extension", [torch_npu._C, OLDER], ids=["installed", "older"])
def test_keeps_its_place_in_the_task_queue_and_does_not_drain_it(extension):
    (x, out), ones, launch = pair(), torch.ones(5000).pin_memory(), launcher(extension=extension)
    launch(x, out, 5000, 1.0)
    finished()
    is_held.value = 1
    launch(x, out, 5000, 2.0)
    x.copy_(ones, non_blocking=True)
    launch(x, out, 5000, 3.0)
    assert count.value == 0
    seen = [(record.is_queued, record.timed_out, record.first_input) for record in finished()]
    assert seen == [(1, 0, 0.0), (1, 0, 1.0)]


def test_tritons_own_launch_drains_the_queue():
    """Or the test above could not fail."""
    (x, out), launch = pair(), launcher("3.2.1")
    is_held.value = 1
    launch(x, out, 5000, 2.0)
    launch(x, out, 5000, 3.0)
    assert finished()[0].timed_out


@both_ways
def test_a_refused_binary_is_an_error_and_is_not_launched(release):
    refuses = ctypes.c_int.in_dll(RUNTIME, "refuses_binaries")
    refuses.value = 1
    try:
        with pytest.raises(BuildError, match="refused the binary"):
            launcher(release)(*pair(), 5000, 2.0)
    finally:
        refuses.value = 0
    assert finished() == []


def test_a_direct_launch_that_raises_falls_back_with_one_warning():
    def another_convention(device):
        raise TypeError("another calling convention")

    extension = SimpleNamespace(**vars(OLDER), _npu_getCurrentRawStreamNoWait=another_convention)
    (x, out), launch = pair(), launcher(extension=extension)
    with pytest.warns(UserWarning, match="ordinary launch") as given:
        launch(x, out, 5000, 2.0)
        launch(x, out, 5000, 3.0)
    assert [record.arguments[6] for record in finished()] == [2.0, 3.0]
    assert sum("ascend backend" in str(warning.message) for warning in given) == 1


def test_a_slow_first_load_says_what_it_is_doing(monkeypatch):
    said, load = threading.Event(), triton.compiler.CompiledKernel._init_handles
    monkeypatch.setattr(driver, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(driver.log, "warning", lambda text: "header" in text and said.set())
    monkeypatch.setattr(
        triton.compiler.CompiledKernel,
        "_init_handles",
        lambda kernel: said.wait(10) and load(kernel),
    )
    launcher()(*pair(), 5000, 2.0)
    assert said.is_set() and len(finished()) == 1


def test_an_unmatched_set_is_used_with_one_warning(monkeypatch):
    monkeypatch.setattr(driver, "cann_version", lambda: "9.0.0")
    driver._started.cache_clear()
    with pytest.warns(UserWarning, match="CANN 9.0 goes with triton-ascend 3.2.1"):
        KernelLauncher(SCALE, CHIP)(*pair(), 5000, 2.0)
    assert len(finished()) == 1


@both_ways
def test_a_950_gets_its_own_pipeline(release, monkeypatch):
    stages, used = triton.backends.backends["ascend"].compiler.add_stages.__globals__, []
    stage = stages["linalg_to_bin_enable_npu_compile_910_95"]
    spy = lambda *arguments: used.append(True) or stage(*arguments)  # noqa: E731
    monkeypatch.setitem(stages, stage.__name__, spy)
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    launcher(release)(*pair(), 5000, 2.0)
    assert used == [True] and b"Ascend950" in finished()[0].binary


def test_a_950_on_cann_8_5_falls_back_and_names_the_release(monkeypatch):
    monkeypatch.setattr(driver, "cann_version", lambda: "8.5.0")
    driver._started.cache_clear()
    with pytest.raises(BuildError, match=r"use CANN 9\.0"):
        KernelLauncher(SCALE, CHIP)
