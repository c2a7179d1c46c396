"""Turns each launch of a kernel into a Triton function. `docs/triton.md` gives the reasons."""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ir import ITEM_BYTES, Accumulate, Buffer, Kernel, Load, Nest
from ...ir.printer import Code
from ...target import BuildError
from ..chips import Chip
from .forms import Patch, Picked
from .helpers import helpers_for
from .integers import LARGEST_OFFSET, Integers, Sizes, number, points, reach
from .nest import NestEmitter
from .plan import plan
from .tile import Tile
from .tiling import Style

_POINTERS = {"bool": "*i1", "int32": "*i32", "int64": "*i64", "float32": "*fp32"}
_POINTERS |= {"float16": "*fp16", "bfloat16": "*bf16"}
_SCALARS = {"bool": "i32", "int32": "i32", "int64": "i64", "float32": "fp32"}
_LONGEST_NAME = 49  # Ascend keeps only that many of the last characters.


@dataclass(frozen=True)
class Program:
    """One launch: a Triton function, for one choice of tiles."""

    name: str
    signature: dict[str, str]  # Triton's types of the kernel's buffers, sizes and scalars.
    constants: dict[str, int]
    body: str
    grid: int
    operand_bytes: int = 0
    nests: tuple[Nest, ...] = field(default=(), compare=False, repr=False)  # As rewritten.

    @property
    def key(self) -> tuple[object, ...]:
        """Equal for programs that can share one compile."""
        return self.body, *self.signature.items(), *self.constants.items()

    @property
    def function(self) -> str:
        parameters = [*self.signature, *(f"{name}: tl.constexpr" for name in self.constants)]
        return f"@triton.jit\ndef {self.name}({', '.join(parameters)}):\n{self.body}"

    @property
    def source(self) -> str:
        return module_text([self.function])


def module_text(functions: Sequence[str]) -> str:
    imports = "import triton\nimport triton.language as tl"
    return "\n\n\n".join([imports, *helpers_for("\n".join(functions)), *functions]) + "\n"


def emit(kernel: Kernel, sizes: Sizes, chip: Chip, style: Style = Style.FULL) -> list[Program]:
    """A program for each launch that has something to do at these sizes."""
    signature = {buffer.name: _POINTERS[buffer.dtype] for buffer in kernel.buffers}
    signature |= {name: "i32" if abs(sizes[name]) < 2**31 else "i64" for name in kernel.sizes}
    signature |= {scalar.name: _SCALARS[scalar.dtype] for scalar in kernel.scalars}
    launches, names = [], []
    for position, stage in enumerate(kernel.stages):
        own = plan(kernel, [nest for nest in stage if _has_work(nest, sizes)], sizes, chip, style)
        launches += own
        for turn in range(len(own)):
            suffix = "_finish" * position + f"_pass{turn + 1}" * bool(turn)
            names.append(re.sub(r"\W", "_", kernel.name)[: _LONGEST_NAME - len(suffix)] + suffix)
    stages = [[nest for nest, _ in launch] for launch in launches]
    integers = Integers(dataclasses.replace(kernel, stages=[*kernel.stages, *stages]), sizes)
    is_wide = any(reach(nest, sizes) > LARGEST_OFFSET for nest in kernel.nests())
    programs = []
    for name, launch, nests in zip(names, launches, stages):
        code, constants, axes, tiles = Code(depth=1), dict[str, int](), 0, 0
        for nest, tiling in launch:
            tile = Tile(tiling, axes, is_wide or any(map(Tile(tiling, 0).is_long, tiling.blocks)))
            NestEmitter(nest, tile, integers, code).emit()
            constants |= tile.constants()
            axes += len(tile.numbers)
            counts = (-(-number(i.size, sizes) // tiling.blocks[i]) for i in nest.axes)
            tiles = max(tiles, math.prod(counts))
        if tiles > LARGEST_OFFSET:
            raise BuildError("the number of its tiles does not fit in 32 bits")
        grid = max(nest.workers for nest in nests) or min(tiles, chip.cores)
        body, least = "\n".join(code.lines), _operand_bytes(nests, sizes)
        programs.append(Program(name, signature, constants, body, grid, least, tuple(nests)))
    return programs


def _operand_bytes(nests: Sequence[Nest], sizes: Sizes) -> int:
    """What any kernel would have to move: each cell read, and each written, once."""
    boxes: dict[tuple[Buffer, bool], dict[object, tuple[int, int, int]]] = defaultdict(dict)
    for access in (access for nest in nests for access in nest.accesses()):
        if not isinstance(access, Accumulate | Picked | Patch) and points(access.at.axes, sizes):
            terms = sorted((number(n, sizes), points([i], sizes)) for i, n in access.at.terms)
            start = number(access.at.offset, sizes)
            low, high = (start + sum(f(0, n * (m - 1)) for n, m in terms) for f in (min, max))
            box = points(access.at.axes, sizes), low, high
            boxes[access.buffer, isinstance(access, Load)][start, tuple(terms)] = box
    total = 0
    for (buffer, _), own in boxes.items():
        cells, lows, highs = zip(*own.values())
        total += min(sum(cells), max(highs) - min(lows) + 1) * ITEM_BYTES[buffer.dtype]
    return total


def _has_work(nest: Nest, sizes: Sizes) -> bool:
    writes = nest.all_writes() if points(nest.axes, sizes) > 0 else nest.accumulates()
    return any(points(write.at.axes, sizes) > 0 for write in writes)
