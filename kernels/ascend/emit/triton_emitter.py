"""Turns each launch of a kernel into a Triton function. `docs/triton.md` gives the reasons."""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ir import Kernel, LoopNest
from ...ir.printer import Code
from ...ir.sizes import ceil_div
from ...target import BuildError
from ..chips import Chip
from .helpers import helpers_for
from .integers import IntegerRanges
from .launch_sizes import LARGEST_OFFSET, Sizes, concrete, largest_offset, points
from .nest import NestEmitter
from .plan import Launch, plan
from .tile import Tiling
from .tile_text import TileText
from .tiling import Style
from .traffic import operand_bytes

# The types of arguments, as Triton's signatures spell them.
_POINTERS = {
    "bool": "*i1",
    "int32": "*i32",
    "int64": "*i64",
    "float16": "*fp16",
    "bfloat16": "*bf16",
    "float32": "*fp32",
}
_SCALARS = {"bool": "i32", "int32": "i32", "int64": "i64", "float32": "fp32"}
_LONGEST_NAME = 49  # Ascend keeps only that many of the last characters.


@dataclass(frozen=True)
class TritonProgram:
    """One launch: a Triton function, for one choice of tiles."""

    name: str
    signature: dict[str, str]  # Triton's types of the kernel's buffers, sizes and scalars.
    constants: dict[str, int]  # The `tl.constexpr` arguments, which are the blocks' lengths.
    body: str
    grid: int  # How many copies of it run.
    operand_bytes: int = 0  # The least that any kernel could move for the same work.
    nests: tuple[LoopNest, ...] = field(default=(), compare=False, repr=False)  # As rewritten.

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for programs that can share one compile."""
        return self.body, *self.signature.items(), *self.constants.items()

    @property
    def function(self) -> str:
        parameters = list(self.signature)
        parameters += [f"{name}: tl.constexpr" for name in self.constants]
        return f"@triton.jit\ndef {self.name}({', '.join(parameters)}):\n{self.body}"

    @property
    def source(self) -> str:
        return module_text([self.function])


def module_text(functions: Sequence[str]) -> str:
    """A whole module: the imports, the helpers that `functions` call, and then those."""
    imports = "import triton\nimport triton.language as tl"
    helpers = helpers_for("\n".join(functions))
    return "\n\n\n".join([imports, *helpers, *functions]) + "\n"


def emit(
    kernel: Kernel, sizes: Sizes, chip: Chip, style: Style = Style.FULL
) -> list[TritonProgram]:
    """A program for each launch that has something to do at these sizes."""
    launches: list[tuple[str, Launch]] = []
    for stage_number, stage in enumerate(kernel.stages):
        nests = [nest for nest in stage if _has_work(nest, sizes)]
        for pass_number, launch in enumerate(plan(kernel, nests, sizes, chip, style)):
            launches.append((_function_name(kernel, stage_number, pass_number), launch))

    # A rewritten nest may load partial results, whose bounds come from the kernel's own stages.
    rewritten = [[nest for nest, _ in launch] for _, launch in launches]
    integers = IntegerRanges(
        dataclasses.replace(kernel, stages=[*kernel.stages, *rewritten]), sizes
    )
    is_wide = any(largest_offset(nest, sizes) > LARGEST_OFFSET for nest in kernel.nests())
    signature = _signature(kernel, sizes)

    programs = []
    for (name, launch), nests in zip(launches, rewritten):
        body, constants = _body(launch, integers, chip, is_wide)
        program = TritonProgram(
            name=name,
            signature=signature,
            constants=constants,
            body=body,
            grid=_grid(launch, sizes, chip),
            operand_bytes=operand_bytes(nests, sizes),
            nests=tuple(nests),
        )
        programs.append(program)
    return programs


def _function_name(kernel: Kernel, stage_number: int, pass_number: int) -> str:
    suffix = "_finish" if stage_number else ""
    if pass_number:
        suffix += f"_pass{pass_number + 1}"
    name = re.sub(r"\W", "_", kernel.name)
    return name[: _LONGEST_NAME - len(suffix)] + suffix


def _signature(kernel: Kernel, sizes: Sizes) -> dict[str, str]:
    signature = {buffer.name: _POINTERS[buffer.dtype] for buffer in kernel.buffers}
    for name in kernel.sizes:
        signature[name] = "i32" if abs(sizes[name]) < 2**31 else "i64"
    for scalar in kernel.scalars:
        signature[scalar.name] = _SCALARS[scalar.dtype]
    return signature


def _body(
    launch: Launch, integers: IntegerRanges, chip: Chip, is_wide: bool
) -> tuple[str, dict[str, int]]:
    """The text of a launch's nests, one after another, and the values of their blocks."""
    code = Code(depth=1)
    constants: dict[str, int] = {}
    axes_so_far = 0
    for nest, tiling in launch:
        tile = TileText(tiling, axes_so_far, is_wide)
        NestEmitter(nest, tile, integers, chip, code).emit()
        constants |= tile.constants()
        axes_so_far += len(tiling.blocks)
    return "\n".join(code.lines), constants


def _grid(launch: Launch, sizes: Sizes, chip: Chip) -> int:
    tiles = max(_tile_count(nest, tiling, sizes) for nest, tiling in launch)
    if tiles > LARGEST_OFFSET:
        raise BuildError("the number of its tiles does not fit in 32 bits")
    # Every worker must leave its partial results, even with no tile to do.
    workers = max(nest.workers for nest, _ in launch)
    return workers or min(tiles, chip.cores)


def _tile_count(nest: LoopNest, tiling: Tiling, sizes: Sizes) -> int:
    """At the real sizes, where `tiling.count` goes by the rounded ones."""
    return math.prod(
        ceil_div(concrete(axis.size, sizes), tiling.blocks[axis]) for axis in nest.axes
    )


def _has_work(nest: LoopNest, sizes: Sizes) -> bool:
    """A nest with no rows still has work if it must leave identities as its partial results."""
    writes = nest.all_writes() if points(nest.axes, sizes) > 0 else nest.accumulates()
    return any(points(write.at.axes, sizes) > 0 for write in writes)
