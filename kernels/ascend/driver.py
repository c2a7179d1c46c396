"""All that touches triton-ascend and torch_npu: compiling a program, and launching it."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import linecache
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from ..cache import key_of
from ..notices import warn_once
from ..target import BuildError
from .emit.triton_emitter import Program

# Takes the number of programs and the kernel's arguments.
Run = Callable[[int, tuple[Any, ...]], None]

# The releases whose launcher's private calling convention `Driver._direct` was written from.
_KNOWN_RELEASES = ("3.2.0",)
_LONGEST_ERROR = 2000


def define(program: Program) -> Any:
    """The program's `@triton.jit` function."""
    source = program.source
    name = f"ascend_kernel_{key_of(source)}"
    # Triton reads a function's text back through `inspect`, which finds it here.
    linecache.cache[f"{name}.py"] = len(source), None, source.splitlines(True), f"{name}.py"
    scope: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), scope)
    return scope[program.name]


@functools.cache
def shared_driver() -> Driver:
    try:
        triton, torch_npu = map(importlib.import_module, ("triton", "torch_npu"))
    except Exception as error:
        raise BuildError(f"triton-ascend or torch_npu cannot be imported: {error}") from error
    try:
        release = importlib.metadata.version("triton-ascend")
    except importlib.metadata.PackageNotFoundError:
        release = "unknown"
    return Driver(triton, torch_npu, release)


class Driver:
    def __init__(self, triton: Any, torch_npu: Any, release: str) -> None:
        self._triton = triton
        self.current_device: Callable[[], int] = torch_npu.npu.current_device
        self.on_device: Callable[[int], AbstractContextManager[Any]] = torch_npu.npu.device
        self._stream = _stream_getter(torch_npu._C)
        self._launches_directly = release in _KNOWN_RELEASES
        self._compiled: dict[tuple[object, ...], Run | BuildError] = {}

    def compile(self, program: Program, device: int, arguments: tuple[Any, ...]) -> Run:
        """Compile and load on `device`, which must be current. Nothing is launched."""
        key = device, *program.key
        if key not in self._compiled:
            try:
                self._compiled[key] = self._build(program, device, arguments)
            except Exception as error:
                message = f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]
                self._compiled[key] = BuildError(f"triton-ascend could not compile it: {message}")
        compiled = self._compiled[key]
        if isinstance(compiled, BuildError):
            raise BuildError(*compiled.args)
        return compiled

    def _build(self, program: Program, device: int, arguments: tuple[Any, ...]) -> Run:
        function = define(program)
        if not self._launches_directly:
            return self._ordinary(function, program, arguments)
        try:
            return self._direct(function, program, device)
        except Exception as error:
            run = self._ordinary(function, program, arguments)  # Raises if the kernel is at fault.
            self._stop_launching_directly(error)
            return run

    def _direct(self, function: Any, program: Program, device: int) -> Run:
        # Compiled from types alone, so one binary serves every address and size.
        source = self._triton.compiler.ASTSource(function, program.signature, program.constants)
        compiled = self._triton.compile(source)
        compiled._init_handles()
        launch, handle, metadata = compiled.run, compiled.function, compiled.packed_metadata
        stream = self._stream
        ordinary: Run | None = None

        def run(grid: int, arguments: tuple[Any, ...]) -> None:
            nonlocal ordinary
            if ordinary is None:
                try:
                    # The three Nones are a profiler's metadata and its two hooks.
                    launch(
                        grid, 1, 1, stream(device), handle, metadata, None, None, None, *arguments
                    )
                    return
                except Exception as error:
                    ordinary = self._ordinary(function, program, arguments)
                    self._stop_launching_directly(error)
            ordinary(grid, arguments)

        return run

    def _ordinary(self, function: Any, program: Program, arguments: tuple[Any, ...]) -> Run:
        # Or Triton would compile again, between stages, for a size of 1 or an odd address.
        general = self._triton.jit(function.fn, do_not_specialize=list(program.signature))
        constants = program.constants
        compiled = general.warmup(*arguments, grid=(program.grid,), **constants)
        getattr(compiled, "_init_handles", lambda: None)()

        def run(grid: int, arguments: tuple[Any, ...]) -> None:
            general[(grid,)](*arguments, **constants)

        return run

    def _stop_launching_directly(self, error: Exception) -> None:
        self._launches_directly = False
        warn_once(
            f"launching a kernel directly failed ({type(error).__name__}: {error}), so Triton's "
            "ordinary launch is used. Results are the same; each launch takes the host longer.",
            topic="direct launch",
        )


def _stream_getter(extension: Any) -> Callable[[int], int]:
    """The usual getter first waits for torch_npu's task queue to drain.

    That wait is what keeps launches in order when triton-ascend is told to bypass the queue.
    """
    is_queued = os.environ.get("TRITON_ENABLE_TASKQUEUE", "true").lower() in ("true", "1")
    without_wait = getattr(extension, "_npu_getCurrentRawStreamNoWait", None)
    return without_wait if is_queued and without_wait else extension._npu_getCurrentRawStream
