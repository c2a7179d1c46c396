"""The NPU target: picks a kernel's Triton programs for the sizes of each call, and runs them."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from ..ir import Kernel, Spare, comment_text
from ..target import BuildError, Launcher, Loaded, emitter_bug
from . import stacks
from .chips import LAUNCH_BYTES, Chip
from .driver import Driver, Run, cann_version, shared_driver
from .emit.tiling import Style
from .emit.triton_emitter import TritonProgram, emit, module_text
from .limits import why_declined

Launches = list[tuple[Run, TritonProgram]]
T = TypeVar("T")
_TIGHTER = 0.8  # The share of the buffer that is planned for after an overflow.
_TYPICAL_SIZE = 1024  # Stands for each dynamic size, where there is no launch to give it.
_REMEMBERED_SHAPES = 1024  # For each kernel.


def programs_for(
    kernel: Kernel, sizes: Sequence[int], chip: Chip, style: Style = Style.FULL
) -> list[TritonProgram]:
    """The launches of one call, in order: none, if it has nothing to do."""
    return _programs_for(kernel, tuple(sizes), chip, style)


@lru_cache(2)  # Verification asks which programs a launch will run, and then the launch does.
def _programs_for(
    kernel: Kernel, sizes: Sequence[int], chip: Chip, style: Style
) -> list[TritonProgram]:
    named = dict(zip(kernel.sizes, sizes))
    if reason := why_declined(kernel, chip, named):
        raise BuildError(reason)
    try:
        return emit(kernel, named, chip, style)
    except BuildError:
        raise
    except Exception as error:
        raise emitter_bug(error) from error


def tuning_candidate(kernel: Kernel, chip: Chip) -> Kernel | None:
    """The kernel tiled another way, if only a device can tell which way is quicker."""
    candidate = replace(kernel, is_tuning_candidate=True)
    sizes = dict.fromkeys(kernel.sizes, _TYPICAL_SIZE)

    def tiling_of(version: Kernel) -> list[object]:
        return [program.key for program in emit(version, sizes, chip)]

    may_share_rows = any(isinstance(buffer, Spare) for buffer in kernel.buffers)
    if tiling_of(kernel) != tiling_of(candidate) or may_share_rows:
        return candidate
    return None


def with_plain_scalars(kernel: Kernel, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Triton takes a scalar's type from its value, so 2 must not stand for 2.0, nor True for 1."""
    first = len(arguments) - len(kernel.scalars)
    scalars = [
        float(value) if scalar.dtype == "float32" else int(value)
        for scalar, value in zip(kernel.scalars, arguments[first:])
    ]
    return *arguments[:first], *scalars


def first_that_builds(
    planned: Callable[[Chip, Style], list[TritonProgram]],
    chip: Chip,
    build: Callable[[TritonProgram], T],
) -> list[tuple[T, TritonProgram]]:
    """Tries ever smaller tiles, since what a tile takes of the buffer is only estimated.

    Every stage is compiled before any runs, so a failure leaves the tensors untouched.
    """
    tighter = replace(chip, buffer_bytes=int(_TIGHTER * chip.buffer_bytes))
    errors = []
    for assumed, style in ((chip, Style.FULL), (tighter, Style.FULL), (chip, Style.CAUTIOUS)):
        programs = planned(assumed, style)
        try:
            return [(build(program), program) for program in programs]
        except BuildError as error:
            errors.append(error)
    raise errors[0]


class KernelLauncher:
    """Called with a kernel's buffers, sizes and scalars. It tiles and compiles at new sizes."""

    def __init__(self, kernel: Kernel, chip: Chip, driver: Driver | None = None) -> None:
        self._kernel = kernel
        self._chip = chip
        self._driver = driver or shared_driver()
        self._sizes = slice(len(kernel.buffers), len(kernel.buffers) + len(kernel.sizes))
        self._ready: dict[tuple[int, tuple[int, ...]], Launches] = {}

    def __call__(self, *arguments: Any) -> None:
        device = arguments[0].get_device()
        if device != self._driver.current_device():
            with self._driver.on_device(device):
                return self(*arguments)
        if self._kernel.scalars:
            arguments = with_plain_scalars(self._kernel, arguments)
        sizes = arguments[self._sizes]
        launches = self._ready.get((device, sizes))
        if launches is None:
            if len(self._ready) >= _REMEMBERED_SHAPES:
                self._ready.clear()
            planned = partial(programs_for, self._kernel, sizes)
            build = partial(self._driver.compile, device=device, arguments=arguments)
            launches = first_that_builds(planned, self._chip, build)
            self._ready[device, sizes] = launches
        for run, program in launches:
            run(program.grid, arguments)


Maker = Callable[[Kernel, Chip], Launcher]


def _load_with_triton(kernels: Sequence[Kernel], chip: Chip, make: Maker) -> list[Loaded]:
    """Each is compiled at its first launch, when its device and its sizes are known."""
    try:
        return [make(kernel, chip) for kernel in kernels]
    except BuildError as error:
        return [error] * len(kernels)


# The last is used. Add one to have something other than triton-ascend build and launch kernels.
loaders: list[Callable[[Sequence[Kernel], Chip, Maker], list[Loaded]]] = [_load_with_triton]


@dataclass(frozen=True)
class NpuTarget:
    """The `Target` for one kind of chip."""

    chip: Chip

    name: ClassVar[str] = "triton"
    stages_are_launches: ClassVar[bool] = True
    launch_bytes: ClassVar[int] = LAUNCH_BYTES

    @property
    def cores(self) -> int:
        return self.chip.cores

    def workers(self, rows: int) -> int:
        return self.chip.cores

    def unavailable(self) -> str | None:
        if loaders[-1] is not _load_with_triton:
            return None
        # Looked for, not imported: importing Triton takes seconds.
        spec = importlib.util.find_spec("triton")
        if spec is None or spec.origin is None:
            return f"triton-ascend is not installed: {_how_to_install()}"
        if not (Path(spec.origin).parent / "backends" / "ascend").is_dir():
            remedy = f"pip uninstall triton triton-ascend, then {_how_to_install()}"
            return f"the installed Triton has no Ascend backend: {remedy}"
        if importlib.util.find_spec("pybind11") is None:
            return "triton-ascend needs pybind11, and does not declare it: pip install pybind11"
        return None

    def declines(self, kernel: Kernel, sizes: Mapping[str, int] | None = None) -> str | None:
        return why_declined(kernel, self.chip, sizes)

    def source(self, kernel: Kernel) -> str:
        notes = [comment_text(line) for line in kernel.comments]
        if kernel.sizes:
            notes.append(f"Tiles are chosen at launch. These are for sizes of {_TYPICAL_SIZE}.")
        return listing(emit(kernel, dict.fromkeys(kernel.sizes, _TYPICAL_SIZE), self.chip), notes)

    def load(self, kernels: Sequence[Kernel]) -> list[Loaded]:
        return loaders[-1](kernels, self.chip, KernelLauncher)


def _how_to_install() -> str:
    stack = stacks.stack_in_use(cann_version(), stacks.installed("torch-npu"))
    return stacks.triton_install_command(stack)


def listing(programs: list[TritonProgram], notes: list[str]) -> str:
    """One module with all the programs, under comments: `notes`, and how each is launched."""
    comments = list(notes)
    for program in programs:
        blocks = "".join(f", {name}={size}" for name, size in program.constants.items())
        comments.append(f"Launched as {program.name}[({program.grid},)](...{blocks})")
    header = "".join(f"# {comment}\n" for comment in comments)
    return header + module_text([program.function for program in programs])
