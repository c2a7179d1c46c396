"""The script that `huawei_compiler` runs: Triton source to linalg to memory-planned HIVM.

It imports nothing of this package. It reads `jobs.json` and writes one verdict file for each job.
"""

from __future__ import annotations

import importlib.util
import json
import math
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# The last stage is in no public wheel, so a compile that gets as far as needing it has succeeded.
_REACHED_LAST_STAGE = "Cannot find hivmc"
_LOST_DOUBLE_BUFFERING = "enable-auto-multi-buffer to false"
_ROUTINE_LINE = re.compile("hivmc|Failed to run BiSheng|Allocated|UB size =")
_SCALAR_ACCESS = re.compile(r"memref\.(?:load|store) .*: memref<((?:[\d?]+x)*).*address_space<ub>")


def _is_950(soc: str) -> bool:
    return soc.startswith(("Ascend950", "Ascend910_95"))


def _load_kernel(job: dict[str, Any], scratch: Path) -> Any:
    # Triton reads a kernel's text back from its file.
    path = scratch / "kernel_module.py"
    path.write_text(job["source"])
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, job["name"])


def _lower_to_linalg(job: dict[str, Any], scratch: Path) -> str:
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler.compiler import ASTSource, make_backend

    backend = make_backend(GPUTarget("npu", job["soc"], 0))
    switches = dict.fromkeys(("compile_on_910_95", "enable_select_analysis"), _is_950(job["soc"]))
    options = backend.parse_options(switches)
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options)
    context = ir.context()
    ir.load_dialects(context)
    source = ASTSource(_load_kernel(job, scratch), job["signature"], job["constants"])
    module = source.make_ir(options, backend.get_codegen_implementation(), {}, context)
    metadata = dict(vars(options))
    for stage in ("ttir", "ttadapter"):
        module = stages[stage](module, metadata)
    # triton-ascend drops this attribute too before it calls the compiler.
    return re.sub(r', mix_mode\s*=\s*"[^"]*"', "", module)


def _plan_memory(linalg: str, soc: str, scratch: Path) -> dict[str, Any]:
    spec = importlib.util.find_spec("ascendnpuir")
    assert spec and spec.origin
    program, show_memory = (
        ("bishengir-compile-a5", "--enable-print-memory-allocated-size")
        if _is_950(soc)
        else ("bishengir-compile", "--enable-memory-display")
    )
    (scratch / "kernel.mlir").write_text(linalg)
    passes = ("hfusion-compile", "triton-kernel-compile", "auto-multi-buffer")
    command = [str(Path(spec.origin).parent / "bin" / program), "kernel.mlir", f"--target={soc}"]
    command += [*(f"--enable-{name}=true" for name in passes), show_memory]
    command += ["--save-temps=.", "-o", "kernel"]
    done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, errors="replace")
    if done.returncode in (-signal.SIGKILL, -signal.SIGTERM):
        signal.raise_signal(-done.returncode)  # not the kernel's fault: leave no verdict behind
    log = done.stdout + done.stderr
    planned = scratch / "module.hivm.opt.mlir"
    finished = done.returncode == 0 or (done.returncode > 0 and _REACHED_LAST_STAGE in log)
    if not (finished and planned.exists()):
        return {"compiled": False, "message": _digest(log) or f"exit status {done.returncode}"}
    return {
        "compiled": True,
        "ub_bytes": _buffer_bytes(log, scratch),
        "double_buffered": _LOST_DOUBLE_BUFFERING not in log,
        "scalar_loop": _has_scalar_loop(planned.read_text()),
        "message": _digest(log),
    }


def _buffer_bytes(log: str, scratch: Path) -> int:
    ends = [int(bits) // 8 for bits in re.findall(r"UB size = (\d+) bits", log)]
    for plan in scratch.glob("memory_info*.json"):
        for record in json.loads(plan.read_text())["Record"]:
            ends += [
                max(buffer["offset"]) + buffer["extent"] // 8  # bytes, then bits
                for buffer in record["memory_info_array"]
                if "address_space<ub>" in buffer["buffer"] and buffer["offset"]
            ]
    return max(ends, default=0)


def _has_scalar_loop(hivm: str) -> bool:
    """Whether single elements are read or written in an on-chip buffer that holds several."""
    return any(
        "?" in shape or math.prod(map(int, shape.split("x")[:-1])) > 1
        for shape in _SCALAR_ACCESS.findall(hivm)
    )


def _digest(log: str) -> str:
    """The lines of a log that say something, an overflow first."""
    lines = [line.strip()[:300] for line in log.splitlines() if not _ROUTINE_LINE.search(line)]
    lines.sort(key=lambda line: "overflow, requires" not in line)
    return "\n".join(list(dict.fromkeys(filter(None, lines)))[:20])


def _judge(job: dict[str, Any], scratch: Path) -> dict[str, Any]:
    try:
        linalg = _lower_to_linalg(job, scratch)
    except OSError:
        raise  # the machine's fault, not the kernel's
    except subprocess.CalledProcessError as error:
        message = _digest(error.stderr.decode(errors="replace")) or str(error)
        return {"compiled": False, "message": message}
    except Exception as error:
        causes = filter(None, (error.__cause__, error))
        return {"compiled": False, "message": "\n".join(f"{type(e).__name__}: {e}" for e in causes)}
    return _plan_memory(linalg, job["soc"], scratch)


def _main(timeout: str, *sites: str) -> None:
    sys.path[:0] = sites
    importlib.import_module("triton")  # a broken installation must not become a cached verdict
    for job in json.loads(Path("jobs.json").read_text()):
        signal.alarm(int(timeout))
        with tempfile.TemporaryDirectory() as scratch:
            verdict = _judge(job, Path(scratch))
        unfinished = Path(f"{job['verdict_path']}.{os.getpid()}")
        unfinished.write_text(json.dumps(verdict))
        unfinished.replace(job["verdict_path"])


if __name__ == "__main__":
    _main(*sys.argv[1:])
