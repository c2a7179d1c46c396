"""Finds the C compiler and turns C text into a shared library in the cache."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import cache
from .target import BuildError

TIMEOUT_SECONDS = 120
PRELUDE = Path(__file__).with_name("c_math.h").read_text()

# -xc lets CC be a C++ compiler, as triton-ascend needs it to be.
_REQUIRED = ("-xc", "-O2", "-shared", "-fPIC", "-fwrapv", "-ffp-contract=off")
_REQUIRED += ("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing")  # type: ignore
# From each group, the first set of flags that the compiler accepts.
_OPTIONAL = (
    ("-fopenmp", "-fopenmp-simd"),
    ("-march=native", "-mcpu=native"),
    # GCC: these passes turn selects into branches, which its vectoriser then gives up on.
    ("-fno-tree-sink -fno-tree-pre -fno-thread-jumps --param=vect-epilogues-nomask=0",),
)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    fingerprint: str  # Of the program and of this CPU, got without running anything.

    def library(self, code: str) -> Path:
        """The path of `code`, built now unless the cache has it."""
        key = cache.key_of(self.fingerprint, _REQUIRED, _OPTIONAL, PRELUDE, code)
        if found := cache.find("c", key):
            return found
        return cache.write("c", key, self.build(PRELUDE + code, self.flags()))

    def flags(self) -> list[str]:
        key = cache.key_of(self.fingerprint, _REQUIRED, _OPTIONAL)
        if (known := cache.read("flags", key)) is not None:
            return known.decode().split()
        chosen = [group[0] for group in _OPTIONAL]
        if not self._accepts(*chosen):
            self.build("int probe;", [])  # If it cannot build anything, say why.
            chosen = [next(filter(self._accepts, group), "") for group in _OPTIONAL]
        cache.write("flags", key, " ".join(chosen).encode())
        return " ".join(chosen).split()

    def build(self, text: str, flags: list[str]) -> bytes:
        with tempfile.TemporaryDirectory(prefix="torch-ascend-build-") as folder:
            source, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
            source.write_text(text)
            _run([*self.command, *_REQUIRED, *flags, str(source), "-o", str(library), "-lm"])
            return library.read_bytes()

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
    for candidate in [chosen] if chosen.strip() else ["cc", "gcc", "clang"]:
        program, *arguments = shlex.split(candidate)
        if found := shutil.which(program, path=path):
            status = os.stat(found)
            program_id = (os.path.realpath(found), status.st_size, status.st_mtime_ns, arguments)
            return Compiler((found, *arguments), cache.key_of(program_id, _cpu_features()))
    return None


def _cpu_features() -> tuple[str, ...]:
    lines: list[str] = []
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    wanted = ("flags", "Features", "model name", "CPU part")
    return platform.machine(), *(line for line in lines if line.startswith(wanted))


def _run(command: list[str]) -> None:
    # In a session of its own, so that a timeout also ends the programs that the driver started.
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise _Timeout(f"{command[0]} did not finish in {TIMEOUT_SECONDS} s") from None
    if process.returncode:
        lines = output.strip().splitlines() or [f"exit status {process.returncode}"]
        error = next((line for line in lines if "error" in line), lines[-1])
        raise BuildError(f"{command[0]} failed: {error.strip()[-300:]}")
