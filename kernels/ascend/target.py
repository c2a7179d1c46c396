"""The NPU target: generated Triton, compiled by triton-ascend."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..ir import Kernel, comment_text
from ..target import BuildError, Launcher
from . import stacks
from .chips import Chip
from .driver import cann_version
from .emit.triton_emitter import emit, module_text
from .launch import KernelLauncher
from .limits import objection

_SHOWN_SIZE = 1024

# Turns kernels into what launches them on that chip.
Loader = Callable[[Sequence[Kernel], Chip], list[Launcher | BuildError]]


def _load_with_triton(kernels: Sequence[Kernel], chip: Chip) -> list[Launcher | BuildError]:
    """Each is compiled at its first launch, when its device and its sizes are known."""
    try:
        return [KernelLauncher(kernel, chip) for kernel in kernels]
    except BuildError as error:
        return [error] * len(kernels)


_loader: Loader = _load_with_triton


def register_loader(loader: Loader) -> None:
    """Have something other than triton-ascend build and launch this process's NPU kernels."""
    global _loader
    _loader = loader


def _how_to_install() -> str:
    stack = stacks.stack_in_use(cann_version(), stacks.installed("torch-npu"))
    return stacks.triton_install_command(stack)


@dataclass(frozen=True)
class NpuTarget:
    chip: Chip

    name = "triton"
    stages_are_launches = True
    launch_bytes = 4 << 20  # A few microseconds at about 1 TiB/s.

    @property
    def cores(self) -> int:
        return self.chip.cores

    def workers(self, rows: int) -> int:
        return self.chip.cores

    def unavailable(self) -> str | None:
        # Looked for, not imported: importing Triton takes seconds.
        spec = importlib.util.find_spec("triton")
        if spec is None or spec.origin is None:
            return f"triton-ascend is not installed: {_how_to_install()}"
        if not (Path(spec.origin).parent / "backends" / "ascend").is_dir():
            return (
                "the installed Triton has no Ascend backend: pip uninstall triton triton-ascend, "
                f"then {_how_to_install()}"
            )
        if importlib.util.find_spec("pybind11") is None:
            return "triton-ascend needs pybind11, and does not declare it: pip install pybind11"
        return None

    def declines(self, kernel: Kernel, sizes: Mapping[str, int] | None = None) -> str | None:
        return objection(kernel, self.chip, sizes)

    def source(self, kernel: Kernel) -> str:
        notes = [comment_text(line) for line in kernel.comments]
        if kernel.sizes:
            notes.append(f"Tiles are chosen at launch. These are for sizes of {_SHOWN_SIZE}.")
        programs = emit(kernel, dict.fromkeys(kernel.sizes, _SHOWN_SIZE), self.chip)
        for program in programs:
            blocks = "".join(f", {name}={size}" for name, size in program.constants.items())
            notes.append(f"Launched as {program.name}[({program.grid},)](...{blocks})")
        comments = "".join(f"# {note}\n" for note in notes)
        return comments + module_text([program.function for program in programs])

    def load(self, kernels: Sequence[Kernel]) -> list[Launcher | BuildError]:
        return _loader(kernels, self.chip)
