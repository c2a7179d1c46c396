"""The direct launch against triton-ascend's own, with stand-ins for CANN's part alone.

It runs as a script, because a process that has imported the interpreter cannot compile.
"""

import os
import subprocess
import sys
from types import SimpleNamespace


def test_direct_launch_calls_the_launcher_as_triton_does(tmp_path):
    environment = {name: text for name, text in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    environment["PYTHONPATH"] += os.pathsep + os.path.join(
        os.path.dirname(__file__), "..", "support"
    )
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def compare_launches():
    import torch
    import torch_npu
    import triton
    from handmade_ir import N, row_reduction

    from torch_ascend_backend.kernels.ascend.chips import find_chip
    from torch_ascend_backend.kernels.ascend.driver import Driver
    from torch_ascend_backend.kernels.ascend.launch import KernelLauncher

    backend = triton.backends.backends["ascend"].compiler
    internals = backend.add_stages.__globals__

    def last_stage(linalg, metadata, options):
        internals["_parse_linalg_metadata"](linalg, metadata)
        return b"binary"

    internals["linalg_to_bin_enable_npu_compile_A2_A3"] = last_stage
    backend.hash = lambda _: "no CANN"
    built, calls = [], []

    def launcher(source, metadata):
        built.append((source.signature, source.constants))
        return lambda *arguments: calls.append((*arguments[:5], *arguments[6:]))

    device = SimpleNamespace(
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 1},
            load_binary=lambda *_: ("module", "function", 0, 0),
        ),
        get_current_target=lambda: triton.backends.compiler.GPUTarget("npu", "Ascend910B2", 0),
        get_current_device=torch.npu.current_device,
        get_current_stream=torch_npu._C._npu_getCurrentRawStream,
        launcher_cls=launcher,
    )
    triton.runtime.driver.set_active(device)

    kernel, chip = row_reduction("max", "float32", N, 100), find_chip("Ascend910B2")
    x, out = torch.zeros(400).npu(), torch.zeros(3).npu()
    odd, stream = x[1:], torch.npu.Stream()
    for release in ("3.2.0", "unknown"):
        launch = KernelLauncher(kernel, chip, Driver(triton, torch_npu, release))
        launch(x, out, 1)
        with torch.npu.stream(stream):
            launch(odd, out, 3)
    assert len(built) == 2 and built[0] == built[1], built
    assert len(calls) == 4 and calls[:2] == calls[2:], calls
    assert calls[1][3] == stream.npu_stream


if __name__ == "__main__":
    import warnings

    warnings.filterwarnings("error", "ascend backend")  # Falling back would hide a fault.
    compare_launches()
