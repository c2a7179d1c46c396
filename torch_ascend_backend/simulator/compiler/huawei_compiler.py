"""Asks Huawei's compiler, with no device and no CANN, what it makes of Triton kernels."""

import atexit
import contextlib
import json
import math
import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

from ..._common import cache
from ...kernels.ascend.chips import find_chip
from ...kernels.ascend.stacks import lacking_compiler
from .. import installation
from ..errors import SimulatorError

# The compiler has no report of its own, so its log and its final IR are read.
_LOST_DOUBLE_BUFFERING = "enable-auto-multi-buffer to false"
_ROUTINE_LINE = re.compile("hivmc|Failed to run BiSheng|Allocated|UB size =")
# "ub" is the Unified Buffer, a core's on-chip memory. The first gives "4x128x" for a line such as
#     memref.load %3[%i, %j] : memref<4x128xf32, #hivm.address_space<ub>>
# and the second gives "512", "4x128x" and "32" for
#     hivm.hir.pointer_cast(%c512_i64) : memref<4x128xf32, #hivm.address_space<ub>>
_SCALAR_ACCESS = re.compile(r"memref\.(?:load|store) .*: memref<((?:[\d?]+x)*).*address_space<ub>")
_PLANNED_BLOCK = re.compile(
    r"pointer_cast\(%c(\d+)_i64\w*\) : memref<((?:\d+x)*)[a-z]+(\d+).*address_space<ub>"
)
_MESSAGE_LINES = 20
_MESSAGE_WIDTH = 300


@dataclass(frozen=True)
class Request:
    """The `@triton.jit` function `name` of the module `source`, for the chip `soc`."""

    name: str
    source: str
    signature: Mapping[str, str]  # run-time arguments, in order: {"x": "*fp32", "n": "i32"}
    constants: Mapping[str, int | float | bool]
    soc: str
    cann: str = field(default_factory=lambda: installation.stack().cann)  # whose compiler


@dataclass(frozen=True)
class Verdict:
    """What the compiler made of one kernel."""

    compiled: bool
    ub_bytes: int = 0  # How much of a core's Unified Buffer it uses.
    double_buffered: bool = False  # It was not given up. On the 950 it is never asked for.
    scalar_loop: bool = False
    message: str = ""
    final_ir: str = field(default="", repr=False)  # what the compiler hands to its last stage


class _Died(Exception):
    """The worker ended on a kernel. That may be the machine's load, so it is not cached."""


def compile_kernels(requests: Iterable[Request], timeout: int = 120) -> list[Verdict]:
    """A verdict for each request, in order. `timeout` is in seconds, for each kernel."""
    return [_compile(request, timeout) for request in requests]


def _compile(request: Request, timeout: int) -> Verdict:
    installation.require_compiler(request.cann)
    chip = find_chip(request.soc)
    if chip and (lack := lacking_compiler(installation.stack(request.cann), chip)):
        return Verdict(compiled=False, message=lack)
    is_950 = chip is not None and chip.is_950
    triton = installation.triton_site(request.cann)
    job = {**asdict(request), "is_950": is_950}
    key = cache.key_of(triton.name, installation.WORKER.read_bytes(), json.dumps(job))
    if stored := cache.read("verdicts", key):
        return _verdict(*json.loads(stored))

    program = "bishengir-compile-a5" if is_950 else "bishengir-compile"
    compiler = installation.compiler_site(request.cann) / "ascendnpuir" / "bin" / program
    job |= {"compiler": str(compiler), "timeout": timeout}
    try:
        answer = _run_worker(triton, json.dumps(job), timeout)
    except _Died as death:
        return Verdict(compiled=False, message=str(death))
    cache.write("verdicts", key, answer.encode())
    return _verdict(*json.loads(answer))


def _verdict(final_ir: str, log: str) -> Verdict:
    if not final_ir:
        return Verdict(compiled=False, message=_summary(log) or log.strip()[-_MESSAGE_WIDTH:])
    return Verdict(
        compiled=True,
        ub_bytes=_buffer_bytes(final_ir, log),
        double_buffered=_LOST_DOUBLE_BUFFERING not in log,
        scalar_loop=_has_scalar_loop(final_ir),
        message=_summary(log),
        final_ir=final_ir,
    )


def _buffer_bytes(final_ir: str, log: str) -> int:
    """The 950's compiler prints it. For the others it is the end of the last planned block."""
    if printed := re.findall(r"UB size = (\d+) bits", log):
        return max(map(int, printed)) // 8
    ends = (
        int(address) + math.ceil(_elements(shape) * int(bits) / 8)
        for address, shape, bits in _PLANNED_BLOCK.findall(final_ir)
    )
    return max(ends, default=0)


def _has_scalar_loop(final_ir: str) -> bool:
    """Whether single elements are read or written in an on-chip block that holds several."""
    return any("?" in shape or _elements(shape) > 1 for shape in _SCALAR_ACCESS.findall(final_ir))


def _elements(shape: str) -> int:
    """512 for "4x128x"."""
    return math.prod(map(int, shape.split("x")[:-1]))


def _summary(log: str) -> str:
    """The distinct lines of a log that are not routine. An overflow of the buffer comes first."""
    unusual = [line.strip() for line in log.splitlines() if not _ROUTINE_LINE.search(line)]
    distinct = dict.fromkeys(line[:_MESSAGE_WIDTH] for line in unusual if line)
    ordered = sorted(distinct, key=lambda line: "overflow, requires" not in line)
    return "\n".join(ordered[:_MESSAGE_LINES])


class _Worker:
    """Kept between kernels, because importing Triton takes longer than compiling one."""

    def __init__(self, triton: Path) -> None:
        self._owner = os.getpid()
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._log = Path(self._scratch.name, "log")
        folders = dict.fromkeys(("TRITON_CACHE_DIR", "TMPDIR"), self._scratch.name)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                installation.worker_command(triton),
                cwd=self._scratch.name,
                env=installation.worker_environment() | folders,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        atexit.register(self.stop)

    def ask(self, job: str, timeout: int) -> str:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(job, file=self._process.stdin, flush=True)
        if (answer := self._process.stdout.readline()).endswith("\n"):
            return answer
        status = self._process.wait()
        output = self._log.read_text(errors="replace")[-2000:]
        if status == -signal.SIGALRM:
            raise _Died(f"no answer in {timeout} s")
        if status >= 0:
            raise SimulatorError(f"Huawei's compiler could not be run:\n{output}")
        raise _Died(f"Triton's front end died with signal {-status}\n{output}".strip())

    def stop(self) -> None:
        atexit.unregister(self.stop)
        if os.getpid() == self._owner:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            with contextlib.suppress(BrokenPipeError), self._process:  # closes its pipes
                self._scratch.cleanup()


_workers: dict[tuple[int, Path], _Worker] = {}
_lock = threading.Lock()


def _run_worker(triton: Path, job: str, timeout: int) -> str:
    key = os.getpid(), triton  # A forked process needs its own.
    with _lock:
        if key not in _workers:
            _workers[key] = _Worker(triton)
        try:
            return _workers[key].ask(job, timeout)
        except BaseException:
            _workers.pop(key).stop()
            raise
