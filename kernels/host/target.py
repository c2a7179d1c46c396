"""The host target: C kernels for CPU tensors, on torch's own OpenMP threads."""

import ctypes
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from .. import ir
from ..ir.ops import ERRORS
from ..target import BuildError, Launcher, Loaded, emitter_bug
from .c_compiler import Compiler, find_compiler, interruption
from .c_emitter import ENTRY, emit_c

_ROWS_PER_WORKER = 32
_MOST_WORKERS = 256
_MOST_COMPILERS = 16  # That run at once.
_MOST_FAILURES = 3  # A compiler that has failed tends to fail slowly again.


@dataclass(frozen=True)
class HostTarget:
    """Its figures are fixed, not measured, so that results do not depend on the thread count."""

    name: ClassVar[str] = "c"
    launch_bytes: ClassVar[int] = 1 << 17
    stages_are_launches: ClassVar[bool] = False
    cores: int = 4

    def workers(self, rows: int) -> int:
        return max(2, min(rows // _ROWS_PER_WORKER, _MOST_WORKERS))

    def unavailable(self) -> str | None:
        if find_compiler():
            return None
        chosen = os.environ.get("CC")
        missing = f"CC={chosen}" if chosen else "a C compiler"
        remedy = "Install one (apt install gcc, or dnf install gcc), or set CC to its path"
        return f"{missing} was not found. {remedy}"

    def declines(self, kernel: ir.Kernel, sizes: Mapping[str, int] | None = None) -> str | None:
        return None

    def source(self, kernel: ir.Kernel) -> str:
        comments = "".join(f"// {ir.comment_text(line)}\n" for line in kernel.comments)
        return f'{comments}#include "c_math.h"\n\n{emit_c(kernel)}'

    def load(self, kernels: Sequence[ir.Kernel]) -> list[Loaded]:
        compiler = find_compiler()
        if compiler is None:
            return [BuildError(self.unavailable())] * len(kernels)
        codes = [_emitted(kernel) for kernel in kernels]
        # Kernels with the same code, as those of like layers have, are built once.
        distinct = {code: kernel for code, kernel in zip(codes, kernels) if isinstance(code, str)}
        built = _build_in_parallel(compiler, distinct)
        return [built[code] if isinstance(code, str) else code for code in codes]


def _emitted(kernel: ir.Kernel) -> str | BuildError:
    try:
        return emit_c(kernel)
    except Exception as error:
        return emitter_bug(error)


def _build_in_parallel(compiler: Compiler, kernels: dict[str, ir.Kernel]) -> dict[str, Loaded]:
    """A launcher or an error for each of `kernels`, which are given by their code."""
    failures: list[BuildError] = []

    def build(code: str) -> Loaded:
        if len(failures) >= _MOST_FAILURES:
            return failures[0]
        try:
            return _launcher(compiler, code, kernels[code])
        except (BuildError, OSError) as error:
            failure = BuildError(str(error))
            failures.append(failure)
            return failure

    stop = threading.Event()
    threads = min(os.cpu_count() or 1, _MOST_COMPILERS)
    pool = ThreadPoolExecutor(threads, initializer=interruption.set, initargs=(stop,))
    try:
        return dict(zip(kernels, pool.map(build, kernels)))
    finally:
        stop.set()  # After Ctrl-C, some compilers are still running.
        pool.shutdown(cancel_futures=True)


def _launcher(compiler: Compiler, code: str, kernel: ir.Kernel) -> Launcher:
    function = ctypes.CDLL(str(compiler.library(code)))[ENTRY]
    count = len(kernel.buffers)
    argument_types: list[Any] = [ctypes.c_void_p] * count
    argument_types += [ctypes.c_int64] * len(kernel.sizes)
    for scalar in kernel.scalars:
        argument_types.append(ctypes.c_double if scalar.dtype == "float32" else ctypes.c_int64)
    argument_types.append(ctypes.c_int)  # The number of threads.
    function.argtypes = argument_types

    # Looked up once, since a small kernel's time is mostly this call's.
    address_of = torch.Tensor.data_ptr
    thread_count = torch.get_num_threads

    def launch(*arguments: Any) -> None:
        status = function(*map(address_of, arguments[:count]), *arguments[count:], thread_count())
        if status:
            error = next(error for error in ERRORS.values() if status & error.bit)
            raise error.exception(error.message)

    return launch
