"""Run by `test_real_launcher.py`. Whatever reaches `rtKernelLaunch` is run from its last IR.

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

from torch_ascend_backend.kernels import ir, notices
from torch_ascend_backend.kernels.ascend import driver
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.launch import KernelLauncher, programs_for
from torch_ascend_backend.kernels.target import BuildError
from torch_ascend_backend.simulator import final_ir

RUNTIME = ctypes.CDLL("libruntime.so")
CHIP = find_chip(torch.npu.get_device_name())
SCALE = pointwise("mul", ["float32", ir.Scalar("float32", frozenset(), (), "a0")], "float32", N)
both_ways = pytest.mark.parametrize("release", ["3.2.0", "9.9"], ids=["direct", "ordinary"])
launches = []
gate = threading.Event()  # While it is clear, the queue's thread is stuck in a launch.


@ctypes.CFUNCTYPE(
    None, *[ctypes.c_char_p, ctypes.c_uint32, ctypes.c_void_p], ctypes.c_uint32, ctypes.c_uint64
)
def on_launch(binary, blocks, packed, size, stream):
    was_let_through = gate.wait(10)
    ffts, lock, workspace, x, out, n, factor, *grid = struct.unpack_from(
        "<5Qif3i", ctypes.string_at(packed, size)
    )
    if not CHIP.is_950:
        pointers = [final_ir.Pointer.into(address, 4 * n, 0) for address in (x, out)]
        final_ir.run(binary.decode(), blocks, [*pointers, n, factor])
    launches.append(
        SimpleNamespace(
            binary=binary.decode(),
            arguments=(ffts, lock, workspace, x, out, n, factor),
            grid=(blocks, *grid),
            stream=stream,
            was_queued=threading.get_ident() != threading.main_thread().ident,
            was_let_through=was_let_through,
        )
    )


ctypes.c_void_p.in_dll(RUNTIME, "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
    launches.clear()
    gate.set()
    yield
    gate.set()
    torch.npu.synchronize()


def launcher(release="3.2.0", extension=torch_npu._C):
    module = SimpleNamespace(npu=torch_npu.npu, _C=extension)
    return KernelLauncher(SCALE, CHIP, driver.Driver(triton, module, release))


def pair(size=5000, device="npu:0"):
    return torch.arange(float(size)).to(device), torch.full((size,), math.nan).to(device)


def finished():
    torch.npu.synchronize()
    return launches


@both_ways
@pytest.mark.filterwarnings("error:ascend backend")
def test_arguments_grid_and_stream(release):
    (x, out), stream, launch = pair(), torch.npu.Stream(), launcher(release)
    launch(x, out, 5000, 2)  # A whole number for a float.
    assert out.cpu().equal(torch.arange(5000.0) * 2)
    with torch.npu.stream(stream):
        launch(x[1:], out, 4999, 0.5)  # An odd address.
    first, second = finished()
    assert out.cpu()[:-1].equal(torch.arange(1.0, 5000) / 2)
    assert first.arguments == (0xFF75, 0, 0, x.data_ptr(), out.data_ptr(), 5000, 2.0)
    assert second.arguments[3:] == (x.data_ptr() + 4, out.data_ptr(), 4999, 0.5)
    grid = programs_for(SCALE, [5000], CHIP)[0].grid
    assert grid > 1 and first.grid == (grid, grid, 1, 1)
    assert first.stream == torch.npu.current_stream().npu_stream != second.stream
    assert second.stream == stream.npu_stream


def test_runs_on_the_stream_of_the_tensors_device():
    launcher()(*pair(device="npu:1"), 5000, 2.0)
    with torch.npu.device(1):
        assert finished()[0].stream == torch.npu.current_stream().npu_stream
    assert launches[0].stream != torch.npu.current_stream().npu_stream
    assert torch.npu.current_device() == 0


OLDER = SimpleNamespace(
    _npu_getCurrentRawStream=torch_npu._C._npu_getCurrentRawStream,
    _npu_getCurrentStream=torch_npu._C._npu_getCurrentStream,
)


@pytest.mark.parametrize("extension", [torch_npu._C, OLDER], ids=["installed", "older"])
def test_keeps_its_place_in_the_task_queue_and_does_not_drain_it(extension):
    (x, before), (ones, after) = pair(), pair()
    ones.copy_(torch.ones(5000))
    launch = launcher(extension=extension)
    launch(x, before, 5000, 1.0)
    finished().clear()
    gate.clear()
    launch(x, before, 5000, 2.0)
    x.copy_(ones)
    launch(x, after, 5000, 3.0)
    assert launches == []
    gate.set()
    assert [own.was_queued and own.was_let_through for own in finished()] == [True, True]
    assert before.cpu().equal(torch.arange(5000.0) * 2) and after.cpu().eq(3).all()


def test_the_ordinary_getter_drains_the_queue():
    """Or the test above could not fail."""
    launch = launcher()
    launch(*pair(), 5000, 1.0)
    x, out = pair()
    finished().clear()
    gate.clear()
    launch(x, out, 5000, 2.0)
    threading.Timer(0.5, gate.set).start()
    torch_npu._C._npu_getCurrentRawStream(0)
    assert len(launches) == 1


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
    assert out.cpu().equal(torch.arange(5000.0) * 3)
    assert (len(finished()), sum("ascend backend" in str(own.message) for own in given)) == (2, 1)


def test_a_slow_first_load_says_what_it_is_doing(monkeypatch):
    said, load = threading.Event(), triton.compiler.CompiledKernel._init_handles
    monkeypatch.setattr(driver, "_PATIENCE_SECONDS", 0.01)
    monkeypatch.setattr(driver.log, "warning", lambda text: "header" in text and said.set())
    monkeypatch.setattr(
        triton.compiler.CompiledKernel, "_init_handles", lambda own: said.wait(10) and load(own)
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
    own = stages["linalg_to_bin_enable_npu_compile_910_95"]
    spy = lambda *arguments: used.append(True) or own(*arguments)  # noqa: E731
    monkeypatch.setitem(stages, own.__name__, spy)
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    launcher(release)(*pair(), 5000, 2.0)
    assert used == [True] and "Ascend950" in finished()[0].binary


def test_a_950_on_cann_8_5_falls_back_and_names_the_release(monkeypatch):
    monkeypatch.setattr(driver, "cann_version", lambda: "8.5.0")
    driver._started.cache_clear()
    with pytest.raises(BuildError, match=r"use CANN 9\.0"):
        KernelLauncher(SCALE, CHIP)
