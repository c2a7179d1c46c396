"""The host target: C kernels for CPU tensors, on torch's own OpenMP threads."""

import ctypes
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import ClassVar

import torch

from .. import ir
from ..ir.ops import FAULTS
from ..target import BuildError, Launcher, Loaded, emitter_fault
from .c_compiler import Compiler, find_compiler, interruption
from .c_emitter import ENTRY, emit_c


@dataclass(frozen=True)
class HostTarget:
    """Its figures are fixed, not measured, so that results do not depend on the thread count."""

    name: ClassVar[str] = "c"
    launch_bytes: ClassVar[int] = 1 << 17
    stages_are_launches: ClassVar[bool] = False
    cores: int = 4

    def workers(self, rows: int) -> int:
        return max(2, min(rows // 32, 256))

    def unavailable(self) -> str | None:
        if find_compiler():
            return None
        missing = f"CC={os.environ['CC']} was" if os.environ.get("CC") else "a C compiler was"
        remedy = "Install one (apt install gcc, or dnf install gcc), or set CC to its path"
        return f"{missing} not found. {remedy}"

    def declines(self, kernel: ir.Kernel, sizes: Mapping[str, int] | None = None) -> str | None:
        return None

    def source(self, kernel: ir.Kernel) -> str:
        comments = "".join(f"// {ir.comment_text(line)}\n" for line in kernel.comments)
        return f'{comments}#include "c_math.h"\n\n{emit_c(kernel)}'

    def load(self, kernels: Sequence[ir.Kernel]) -> list[Loaded]:
        if (compiler := find_compiler()) is None:
            return [BuildError(self.unavailable())] * len(kernels)
        codes = [_emitted(kernel) for kernel in kernels]
        distinct = {code: kernel for code, kernel in zip(codes, kernels) if isinstance(code, str)}
        failures: list[BuildError] = []  # A compiler that fails once tends to fail slowly again.

        def build(code: str) -> Loaded:
            try:
                if len(failures) > 2:
                    return failures[0]
                return _launcher(compiler, code, distinct[code])
            except (BuildError, OSError) as error:
                failures.append(BuildError(str(error)))
                return failures[-1]

        stop, threads = threading.Event(), min(os.cpu_count() or 1, 16)
        pool = ThreadPoolExecutor(threads, initializer=interruption.set, initargs=(stop,))
        try:
            built = dict(zip(distinct, pool.map(build, distinct)))
        finally:
            stop.set()  # After Ctrl-C, some compilers are still running.
            pool.shutdown(cancel_futures=True)
        return [built[code] if isinstance(code, str) else code for code in codes]


def _emitted(kernel: ir.Kernel) -> str | BuildError:
    try:
        return emit_c(kernel)
    except Exception as error:
        return emitter_fault(error)


def _launcher(compiler: Compiler, code: str, kernel: ir.Kernel) -> Launcher:
    function = ctypes.CDLL(str(compiler.library(code)))[ENTRY]
    count = len(kernel.buffers)
    scalars = [ctypes.c_double if s.dtype == "float32" else ctypes.c_int64 for s in kernel.scalars]
    sizes = [ctypes.c_int64] * len(kernel.sizes)
    function.argtypes = [*[ctypes.c_void_p] * count, *sizes, *scalars, ctypes.c_int]
    address, threads = torch.Tensor.data_ptr, torch.get_num_threads

    def launch(*arguments: torch.Tensor | float) -> None:
        if status := function(*map(address, arguments[:count]), *arguments[count:], threads()):  # type: ignore[arg-type]
            fault = next(fault for fault in FAULTS.values() if status & fault.bit)
            raise fault.error(fault.message)

    return launch
