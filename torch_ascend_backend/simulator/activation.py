"""Turns a freshly imported torch_npu into the simulator."""

import contextlib
import ctypes
import importlib
from collections.abc import Callable
from pathlib import Path

from .._common.environment import variable_set
from . import gpu_builds, installation


def load_torch_npu(execute: Callable[[], None], init_file: str) -> None:
    """`execute` runs torch_npu's `__init__.py`."""
    gpu_builds.hide_gpus()
    with contextlib.ExitStack() as while_loading:
        # An operator's launches must happen on its own thread, before it returns.
        while_loading.enter_context(variable_set("TASK_QUEUE_ENABLE", "0"))
        if built := installation.gpu_build_library():
            # The keys are there only once torch is, and a script may import torch_npu first.
            with variable_set("TORCH_DEVICE_BACKEND_AUTOLOAD", "0"):
                importlib.import_module("torch")
            while_loading.enter_context(gpu_builds.allocator_keys_set_aside(built))
        execute()
        # The setting is read once, on first use. Use it now, and the script cannot change it.
        library = ctypes.CDLL(str(Path(init_file).parent / "lib" / "libtorch_npu.so"))
        if read_setting := getattr(library, "_Z23OpApiGetTaskQueueEnablev", None):
            read_setting()
        else:  # In older releases, npuSynchronizeDevice(false) reads it and starts nothing.
            library["_ZN7c10_npu20npuSynchronizeDeviceEb"](False)

    from ..kernels.ascend.target import loaders
    from . import generated, graphs, operators, session, timeline
    from .no_values import host

    runtime = ctypes.CDLL("libascendcl.so")
    operators.install(runtime)
    graphs.install()
    loaders.append(generated.load)  # The last compiler stage and the launch need CANN.
    if session.mode() == "no-values":
        host.install()
    timeline.clock_us = ctypes.c_double.in_dll(runtime, "sim_clock_us")
