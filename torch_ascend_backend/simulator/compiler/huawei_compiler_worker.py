"""The script that `huawei_compiler` runs: Triton source to linalg to the compiler's final IR.

It imports nothing of this package. It reads one job a line, and answers each with one line.
"""

import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# The last stage is in no public wheel. Every release hands its final IR to whatever has that name.
_LAST_STAGE = '#!/bin/sh\n[ "$1" = --version ] || cp "$1" final.mlir\n'
_TRIAL = "import triton.language as tl, triton\n@triton.jit\ndef f(x):\n    tl.store(x, 1.0)\n"


Job = dict[str, Any]  # A `Request`, with "is_950", "compiler" and "timeout".


def _lower_to_linalg(job: Job, scratch: Path) -> str:
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend

    path = scratch / "kernel_module.py"  # Triton reads a kernel's text back from its file.
    path.write_text(job["source"])
    kernels = {"__name__": path.stem}
    exec(compile(job["source"], path, "exec"), kernels)
    backend = make_backend(GPUTarget("npu", job["soc"], 0))
    switches = dict.fromkeys(("compile_on_910_95", "enable_select_analysis"), job["is_950"])
    options = backend.parse_options(switches)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options)
    context = ir.context()
    ir.load_dialects(context)
    source = ASTSource(kernels[job["name"]], job["signature"], job["constants"])
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    metadata = dict(vars(options))
    for stage in ("ttir", "ttadapter"):
        module = stages[stage](module, metadata)
    # triton-ascend drops this attribute too before it calls the compiler.
    return re.sub(r', mix_mode\s*=\s*"[^"]*"', "", module)


def _compile(linalg: str, job: Job, scratch: Path) -> tuple[str, str]:
    (scratch / "kernel.mlir").write_text(linalg)
    for name in ("hivmc", "hivmc-a5"):
        (scratch / name).write_text(_LAST_STAGE)
        (scratch / name).chmod(0o755)
    # What triton-ascend passes, given the options of `kernels.ascend.driver`.
    switches = {"hfusion-compile": True, "triton-kernel-compile": True}
    if job["is_950"]:
        switches |= {"auto-multi-buffer": False, "print-memory-allocated-size": True}
    else:
        switches |= {"auto-multi-buffer": True, "auto-bind-sub-block": True}
    flags = [f"--enable-{name}={str(is_on).lower()}" for name, is_on in switches.items()]
    command = [job["compiler"], "kernel.mlir", f"--target={job['soc']}", "-o", "kernel"]
    done = subprocess.run(
        [*command, *flags],
        cwd=scratch,
        env=os.environ | {"PATH": f"{scratch}{os.pathsep}{os.defpath}", "TMPDIR": str(scratch)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode in (-signal.SIGKILL, -signal.SIGTERM):
        signal.raise_signal(-done.returncode)  # not the kernel's fault: leave no verdict behind
    log = done.stdout + done.stderr
    final = scratch / "final.mlir"
    if done.returncode or not final.exists():
        return "", log or f"exit status {done.returncode}"
    return final.read_text(), log


def _answer(job: Job, scratch: Path) -> tuple[str, str]:
    """The final IR, which is empty if there is none, and the log."""
    try:
        linalg = _lower_to_linalg(job, scratch)
    except OSError:
        raise  # the machine's fault, not the kernel's
    except subprocess.CalledProcessError as error:
        return "", error.stderr.decode(errors="replace") or str(error)
    except Exception as error:
        causes = filter(None, (error.__cause__, error))
        return "", "\n".join(f"{type(cause).__name__}: {cause}" for cause in causes)
    return _compile(linalg, job, scratch)


def _main(triton_site: str, support_site: str, trial: str = "") -> None:
    sys.path[:0] = triton_site, support_site
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Triton prints.
    importlib.import_module("triton")  # a broken installation must not become a cached verdict
    if trial:
        job = {"name": "f", "source": _TRIAL, "signature": {"x": "*fp32"}, "constants": {}}
        with tempfile.TemporaryDirectory() as scratch:
            _lower_to_linalg(job | {"soc": "Ascend910B2", "is_950": False}, Path(scratch))
        return
    for asked in map(json.loads, sys.stdin):
        signal.alarm(asked["timeout"])
        with tempfile.TemporaryDirectory() as scratch:
            answer = _answer(asked, Path(scratch))
        signal.alarm(0)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
