"""Asks Huawei's compiler, with no device and no CANN, what it makes of Triton kernels."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from torch_ascend_backend.simulator import installation
from torch_ascend_backend.simulator.errors import SimulatorError

_WORKER = Path(__file__).with_name("huawei_compiler_worker.py")


@dataclass(frozen=True)
class Request:
    """The `@triton.jit` function `name` of the module `source`, for the chip `soc`."""

    name: str
    source: str
    signature: Mapping[str, str]  # run-time arguments, in order: {"x": "*fp32", "n": "i32"}
    constants: Mapping[str, int | float | bool]
    soc: str


@dataclass(frozen=True)
class Verdict:
    compiled: bool
    ub_bytes: int = 0
    double_buffered: bool = False
    scalar_loop: bool = False
    message: str = ""


def compile_kernels(requests: Iterable[Request], timeout: int = 120) -> list[Verdict]:
    """A verdict for each request, in order. `timeout` is in seconds, for each kernel."""
    installation.require_set_up()
    cache = installation.folder() / "verdicts"
    cache.mkdir(exist_ok=True)
    tools = installation.compiler_site().name.encode() + _WORKER.read_bytes()
    filed = [(cache / f"{_digest(request, tools)}.json", request) for request in requests]
    verdicts = {path: verdict for path, _ in filed if (verdict := _read(path))}
    while waiting := {path: request for path, request in filed if path not in verdicts}:
        failure = _run_worker(waiting, timeout)
        for path in waiting:
            verdict = _read(path)
            # The worker died on the first kernel without one. That may be load, so it is not kept.
            verdicts[path] = verdict or Verdict(compiled=False, message=failure)
            if verdict is None:
                break
    return [verdicts[path] for path, _ in filed]


def _digest(request: Request, tools: bytes) -> str:
    return hashlib.sha256(tools + json.dumps(asdict(request)).encode()).hexdigest()


def _read(path: Path) -> Verdict | None:
    try:
        return Verdict(**json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        return None


def _run_worker(waiting: Mapping[Path, Request], timeout: int) -> str:
    """Compile until done or dead, and say how the worker ended."""
    jobs = [{"verdict_path": str(path), **asdict(request)} for path, request in waiting.items()]
    # Triton's switches, its interpreter above all, would change what is compiled.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TRITON_", "MLIR_"))}
    sites = [str(installation.compiler_site()), str(installation.support_site())]
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        Path(scratch, "jobs.json").write_text(json.dumps(jobs))
        # Isolated, with no site-packages: the user's own triton and torch stay out of reach.
        worker = subprocess.Popen(
            [sys.executable, "-I", "-S", str(_WORKER), str(timeout), *sites],
            cwd=scratch,
            env=environment | {"TRITON_CACHE_DIR": scratch, "TMPDIR": scratch},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = worker.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
        log.seek(0)
        output = log.read()[-2000:]
    if status == -signal.SIGALRM:
        return f"no answer in {timeout} s"
    if status > 0:
        raise SimulatorError(f"Huawei's compiler could not be run:\n{output}")
    return f"Triton's front end died with signal {-status}\n{output}".strip()
