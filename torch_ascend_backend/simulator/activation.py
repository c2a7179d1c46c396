"""Turns a freshly imported torch_npu into the simulator."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def loading_torch_npu(init_file: str) -> Iterator[None]:
    """Surrounds the execution of torch_npu's `__init__.py`."""
    with _task_queue_off():
        yield
        # The setting is read once, on first use. Use it now, and the script cannot change it.
        library = ctypes.CDLL(str(Path(init_file).parent / "lib" / "libtorch_npu.so"))
        if read_setting := getattr(library, "_Z23OpApiGetTaskQueueEnablev", None):
            read_setting()
        else:  # In older releases, npuSynchronizeDevice(false) reads it and starts nothing.
            library["_ZN7c10_npu20npuSynchronizeDeviceEb"](False)
    _activate()


@contextmanager
def _task_queue_off() -> Iterator[None]:
    """An operator's launches must happen on its own thread, before it returns."""
    wanted = os.environ.get("TASK_QUEUE_ENABLE")
    os.environ["TASK_QUEUE_ENABLE"] = "0"
    try:
        yield
    finally:
        del os.environ["TASK_QUEUE_ENABLE"]
        if wanted is not None:
            os.environ["TASK_QUEUE_ENABLE"] = wanted


def _activate() -> None:
    from torch_ascend_backend.simulator import (
        generated,
        graphs,
        no_values,
        operators,
        session,
        timeline,
    )

    runtime = ctypes.CDLL("libascendcl.so")
    operators.install(runtime)
    graphs.install()
    generated.install()
    if session.skips_values():
        no_values.install()
    timeline.attach_clock(ctypes.c_double.in_dll(runtime, "sim_clock_us"))
