"""All that touches triton-ascend and torch_npu: compiling a program, and launching it."""

from __future__ import annotations

import contextlib
import functools
import importlib
import linecache
import os
import shlex
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from ..._common.cache import cache_root, key_of, turn_to_build, write_whole
from ..._common.environment import variable_set
from ..._common.notices import log, warn_once
from ..target import BuildError
from . import stacks
from .chips import find_chip
from .emit.triton_emitter import TritonProgram

Arguments = tuple[object, ...]
# Takes the number of programs and the kernel's arguments.
Run = Callable[[int, Arguments], None]

# The releases whose launcher's private calling convention `Driver._direct` was written from.
_KNOWN_RELEASES = ("3.2.0",)
# triton-ascend 3.2.0 never picks the 950's pipeline, and later 3.2 releases guess the chip from the
# PCI bus. These options can go once no 3.2 release is supported.
_950_OPTIONS = {
    "compile_on_910_95": True,
    "enable_select_analysis": True,
    "enable_auto_bind_sub_block": False,
    "multibuffer": False,  # As triton-ascend has it when it knows the chip.
}
_LONGEST_ERROR = 2000
_PATIENCE_SECONDS = 20.0
_WAIT = (
    "ascend backend: triton-ascend is precompiling its launcher's C++ header. That takes "
    "about two minutes and 400 MB, once: it is kept in ~/.triton, or $TRITON_CACHE_DIR."
)
_building = threading.RLock()  # A build may change the environment.


def define(source: str, function: str) -> Any:
    """A `@triton.jit` function of that module."""
    name = f"ascend_kernel_{key_of(source)}"
    # Triton reads a function's text back through `inspect`, which finds it here.
    linecache.cache[f"{name}.py"] = len(source), None, source.splitlines(True), f"{name}.py"
    scope: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), scope)
    return scope[function]


def cann_version() -> str | None:
    """As torch_npu reports it, if that is loaded and can tell."""
    with contextlib.suppress(Exception):
        return sys.modules["torch_npu"].npu.utils.get_cann_version() or None
    return None


def shared_driver() -> Driver:
    """The process's one driver. Raises BuildError, with the reason, if there can be none."""
    driver = _started()
    if isinstance(driver, str):
        raise BuildError(driver)
    return driver


@functools.cache
def _started() -> Driver | str:
    """The driver, or why there can be none."""
    cann = cann_version()
    release = stacks.installed("triton-ascend")
    mismatch = stacks.mismatch(cann, stacks.installed("torch-npu"), release)
    try:
        triton = importlib.import_module("triton")
        torch_npu = importlib.import_module("torch_npu")
        chip = find_chip(torch_npu.npu.get_device_name())
        if chip and (lack := stacks.lacking_compiler(stacks.find_stack(cann), chip)):
            return lack
        with _toolchain():
            triton.runtime.driver.active.get_current_target()  # Builds against CANN's headers.
    except Exception as error:
        advice = f"\nNote: {mismatch}." if mismatch else ""
        return f"triton-ascend cannot start: {_summary(error)}{advice}"
    if mismatch:
        checked = "and each is compared with torch_npu's operators on its first call"
        warn_once(f'{mismatch}. Kernels are still generated, {checked}: do not set verify="off".')
    return Driver(triton, torch_npu, release)


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]


@contextlib.contextmanager
def _toolchain() -> Iterator[None]:
    """Has triton-ascend build its launchers as C++20, if torch's headers need that.

    It passes `-std=c++17`, so `$CC` is set to a script that adds a later flag. This can go when
    triton-ascend asks for C++20 itself.
    """
    torch = stacks.installed("torch")
    with _building:
        if not stacks.needs_cxx20(torch):
            yield
            return
        compiler = stacks.launcher_compiler(torch)
        script = f'#!/bin/sh\nexec {shlex.join(shlex.split(compiler))} "$@" -std=c++20\n'
        path = cache_root() / f"c++20-{key_of(script)}"
        if not path.exists():
            write_whole(path, script.encode(), path.parent, mode=0o700)
        with variable_set("CC", str(path)):
            yield


class Driver:
    """Compiles each program once for each device, and gives a function that launches it."""

    def __init__(self, triton: ModuleType, torch_npu: ModuleType, release: str | None) -> None:
        self._triton = triton
        self._npu = torch_npu.npu
        self.current_device: Callable[[], int] = torch_npu.npu.current_device
        self.on_device: Callable[[int], AbstractContextManager[object]] = torch_npu.npu.device
        self._stream = _stream_getter(torch_npu._C)
        self._launches_directly = release in _KNOWN_RELEASES
        is_release_3_2 = stacks.release(release or "")[:2] == (3, 2)
        self._950_options = _950_OPTIONS if is_release_3_2 else {}
        self._compiled: dict[tuple[object, ...], Run | str] = {}
        self._has_loaded = False

    def compile(self, program: TritonProgram, device: int, arguments: Arguments) -> Run:
        """Compile and load on `device`, which must be current. Nothing is launched."""
        key = device, *program.key
        if key not in self._compiled:
            try:
                with turn_to_build(key_of(program.key)):  # Later ranks find it in Triton's cache.
                    self._compiled[key] = self._build(program, device, arguments)
            except Exception as error:
                self._compiled[key] = f"triton-ascend could not build it: {_summary(error)}"
        compiled = self._compiled[key]
        if isinstance(compiled, str):
            raise BuildError(compiled)
        return compiled

    def _build(self, program: TritonProgram, device: int, arguments: Arguments) -> Run:
        if not self._launches_directly:
            return self._ordinary(program, device, arguments)
        try:
            return self._direct(program, device)
        except BuildError:
            raise
        except Exception as error:
            run = self._ordinary(program, device, arguments)  # Raises if the kernel is at fault.
            self._stop_launching_directly(error)
            return run

    def _options(self, device: int) -> dict[str, bool]:
        chip = find_chip(self._npu.get_device_name(device))
        return dict(self._950_options) if chip and chip.is_950 else {}

    def _load(self, compiled: Any) -> None:
        """Build the kernel's launcher, and hand its binary to the runtime."""
        notice = threading.Timer(_PATIENCE_SECONDS, log.warning, [_WAIT])
        if not self._has_loaded:
            self._has_loaded = True
            notice.start()
        try:
            with _toolchain():
                getattr(compiled, "_init_handles", lambda: None)()
        finally:
            notice.cancel()
        # triton-ascend only prints a line, and would then launch function 0.
        if getattr(compiled, "function", None) == 0:
            raise BuildError("CANN's runtime refused the binary")

    def _direct(self, program: TritonProgram, device: int) -> Run:
        """Calls the kernel's launcher itself, which spares the host Triton's look at each argument.

        It is compiled from types alone, so one binary serves every address and size.
        """
        function = define(program.source, program.name)
        source = self._triton.compiler.ASTSource(function, program.signature, program.constants)
        compiled = self._triton.compile(source, options=self._options(device))
        self._load(compiled)
        launch = compiled.run
        stream = self._stream
        # The three Nones are a profiler's metadata and its two hooks.
        fixed = (compiled.function, compiled.packed_metadata, None, None, None)
        ordinary: Run | None = None

        def run(grid: int, arguments: Arguments) -> None:
            nonlocal ordinary
            if ordinary is None:
                try:
                    return launch(grid, 1, 1, stream(device), *fixed, *arguments)
                except Exception as error:
                    ordinary = self._ordinary(program, device, arguments)
                    self._stop_launching_directly(error)
            ordinary(grid, arguments)

        return run

    def _ordinary(self, program: TritonProgram, device: int, arguments: Arguments) -> Run:
        """Launches by Triton's public interface, which works in any release."""
        # Or Triton would compile again, between stages, for a size of 1 or an odd address.
        function = define(program.source, program.name).fn
        general = self._triton.jit(function, do_not_specialize=list(program.signature))
        constants = program.constants | self._options(device)
        self._load(general.warmup(*arguments, grid=(program.grid,), **constants))
        return lambda grid, arguments: general[(grid,)](*arguments, **constants)

    def _stop_launching_directly(self, error: Exception) -> None:
        self._launches_directly = False
        warn_once(
            f"launching a kernel directly failed ({type(error).__name__}: {error}), so Triton's "
            "ordinary launch is used. Results are the same; each launch takes the host longer.",
            topic="direct launch",
        )


def _stream_getter(extension: ModuleType) -> Callable[[int], int]:
    """A function that gives a device's current stream, if possible without waiting.

    The usual getter first waits for torch_npu's task queue to drain. That wait is needed only when
    triton-ascend is told to bypass the queue, to keep the launches in order.
    """
    draining: Callable[[int], int] = extension._npu_getCurrentRawStream
    if os.environ.get("TRITON_ENABLE_TASKQUEUE", "true").lower() not in ("true", "1"):
        return draining
    # Older releases have no getter that does not wait. But their streams are never destroyed.
    handles: dict[tuple[int, ...], int] = {}

    def remembered(device: int) -> int:
        stream = extension._npu_getCurrentStream(device)
        if stream not in handles:
            handles[stream] = draining(device)
        return handles[stream]

    return getattr(extension, "_npu_getCurrentRawStreamNoWait", remembered)
