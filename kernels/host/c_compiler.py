"""Finds the C compiler and turns C text into a shared library in the cache."""

import contextlib
import contextvars
import functools
import os
import platform
import shlex
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired

from ..._common import cache
from ..target import BuildError

TIMEOUT_SECONDS = 120
PRELUDE = Path(__file__).with_name("c_math.h").read_text(encoding="utf-8")
_TIMEOUTS_TO_GIVE_UP = 2
_POLL_SECONDS = 0.1
# Only the main thread hears Ctrl-C. It sets this event, and the threads that build then stop.
interruption: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("interruption")

_ARITHMETIC = ("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing")
# -xc lets CC be a C++ compiler, as triton-ascend needs it to be.
_REQUIRED = ("-xc", "-O2", "-shared", "-fPIC", "-fwrapv", "-ffp-contract=off", *_ARITHMETIC)
# From each group, the first set of flags that the compiler accepts.
_OPTIONAL = (
    ("-fopenmp", "-fopenmp-simd"),
    ("-march=native", "-mcpu=native"),
    ("-mprefer-vector-width=512",),  # On a Xeon, compilers otherwise use half of each register.
    # GCC: these passes turn selects into branches, which its vectoriser then gives up on.
    ("-fno-tree-sink -fno-tree-pre -fno-thread-jumps",),
)
# Global, since threads that look for the compiler at the same time may each make a `Compiler`.
_probing = threading.Lock()


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    fingerprint: str  # Of the program and of this CPU, got without running anything.
    _timeouts: list[str] = field(default_factory=list, compare=False)  # Since its last success.

    def library(self, code: str) -> Path:
        """The path of `code`, built now unless the cache has it."""
        key = cache.key_of(self.fingerprint, _REQUIRED, _OPTIONAL, PRELUDE, code)
        if found := cache.find("c", key):
            return found
        with cache.turn_to_build(key):
            if found := cache.find("c", key):  # Another process has just built it.
                return found
            return cache.write("c", key, self.build(PRELUDE + code, self.flags()))

    def flags(self) -> list[str]:
        key = cache.key_of(self.fingerprint, _REQUIRED, _OPTIONAL)
        with _probing:
            if (known := cache.read("flags", key)) is None:
                known = " ".join(self._accepted_flags()).encode()
                cache.write("flags", key, known)
        return known.decode().split()

    def build(self, text: str, flags: list[str]) -> bytes:
        if len(self._timeouts) >= _TIMEOUTS_TO_GIVE_UP:
            raise _Timeout(self._timeouts[0])  # Or every later graph would wait as long again.
        with tempfile.TemporaryDirectory(prefix="torch-ascend-build-") as folder:
            source = Path(folder, "kernel.c")
            library = Path(folder, "kernel.so")
            source.write_text(text, encoding="utf-8")
            try:
                _run([*self.command, *_REQUIRED, *flags, str(source), "-o", str(library), "-lm"])
            except _Timeout as error:
                self._timeouts.append(str(error))
                raise
            self._timeouts.clear()
            if not library.exists() or not library.stat().st_size:
                raise BuildError(f"{self.command[0]} wrote no library")
            return library.read_bytes()

    def _accepted_flags(self) -> list[str]:
        preferred = [group[0] for group in _OPTIONAL]
        if self._accepts(*preferred):
            return preferred
        self.build("int probe;", [])  # If it cannot build anything, say why.
        accepted = []
        for group in _OPTIONAL:
            for flags in group:
                if self._accepts(flags):
                    accepted.append(flags)
                    break
        return accepted

    def _accepts(self, *flags: str) -> bool:
        try:
            self.build("int probe;", ["-Werror", *" ".join(flags).split()])
        except _Timeout:
            raise
        except BuildError:
            return False
        return True


class _Timeout(BuildError):
    pass


def find_compiler() -> Compiler | None:
    return _find(os.environ.get("CC", ""), os.environ.get("PATH"))


@functools.cache
def _find(chosen: str, path: str | None) -> Compiler | None:
    candidates = [chosen] if chosen.strip() else ["cc", "gcc", "clang"]
    for candidate in candidates:
        program, *arguments = _words_of(candidate)
        if found := shutil.which(program, path=path):
            # In "ccache gcc" the compiler is an argument.
            others = (shutil.which(argument, path=path) for argument in arguments)
            files = [_identity_of(file) for file in (found, *others) if file]
            fingerprint = cache.key_of(files, arguments, _cpu_features())
            return Compiler((os.path.abspath(found), *arguments), fingerprint)
    return None


def _words_of(command: str) -> list[str]:
    if os.path.isfile(command):  # A path may hold spaces.
        return [command]
    try:
        return shlex.split(command)
    except ValueError:
        return [command]


def _identity_of(file: str) -> tuple[str, int, float]:
    return os.path.realpath(file), os.path.getsize(file), os.path.getmtime(file)


def _cpu_features() -> tuple[str, ...]:
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    wanted = ("flags", "Features", "model name", "CPU implementer", "CPU part")
    return platform.machine(), *(line for line in lines if line.startswith(wanted))


def _run(command: list[str]) -> None:
    # In a session of its own, so that a timeout also ends the programs that the driver started.
    with Popen(
        command,
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output = _output_of(process, command[0])
        finally:
            if process.returncode is None:  # Also after Ctrl-C, which that session does not get.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        lines = output.strip().splitlines() or [f"exit status {process.returncode}"]
        error = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} failed: {error.strip()[-300:]}")


def _output_of(process: Popen[str], name: str) -> str:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    stop = interruption.get(threading.Event())
    while not stop.is_set():
        with contextlib.suppress(TimeoutExpired):
            return process.communicate(timeout=_POLL_SECONDS)[0]
        if time.monotonic() > deadline:
            raise _Timeout(f"{name} did not finish in {TIMEOUT_SECONDS} s")
    raise CancelledError
