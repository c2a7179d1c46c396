"""`simulate --check`: collects a script's launches, and reports what Huawei's compiler makes."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ...kernels.ascend.chips import find_chip
from ...kernels.ascend.emit.triton_emitter import TritonProgram
from .. import session
from .huawei_compiler import Request, compile_kernels

_COLUMNS = (
    "kernel",
    "tile",
    "compiles",
    "buffer bytes",
    "double buffering",
    "scalar loop",
    "operand MB",
    "moved",
    "vector cycles",
    "cores",
    "bound by",
)
_noted: set[str] = set()


@dataclass(frozen=True)
class Launch:
    """A kernel at one set of sizes."""

    request: Request
    grid: int
    arguments: Sequence[float | None]  # None for a pointer.
    operand_bytes: int
    table: Sequence[int] = ()  # The sizes that a launch over many tensors reads from memory.


@dataclass
class KernelReport:
    """One entry of `--json`. A figure is None where the final IR cannot be followed."""

    name: str
    sizes: list[int]
    tile: Mapping[str, int | float | bool]
    operand_bytes: int
    compiles: bool
    buffer_bytes: int
    double_buffered: bool
    scalar_loop: bool
    message: str
    moved_bytes: int | None = None
    vector_cycles: int | None = None
    cores: int | None = None
    bound: str | None = None


def request_for(program: TritonProgram) -> Request:
    return Request(
        program.name, program.source, program.signature, program.constants, session.soc()
    )


def launch_of(
    program: TritonProgram,
    arguments: Sequence[object],
    operand_bytes: int,
    table: Sequence[int] = (),
) -> Launch:
    numbers = [_as_recorded(argument) for argument in arguments]
    return Launch(request_for(program), program.grid, numbers, operand_bytes, table)


def _as_recorded(argument: object) -> float | None:
    """Only integers decide what a kernel does. A learning rate must not make each step a row."""
    if isinstance(argument, float):
        return 1.0
    return argument if isinstance(argument, int) else None


def note_kernel(
    program: TritonProgram,
    arguments: Sequence[object],
    operand_bytes: int,
    table: Sequence[int] = (),
) -> None:
    """Record a launch for `--check`. Without that flag, or for a repeat, it does nothing."""
    folder = session.check_folder()
    if folder is None:
        return
    launch = launch_of(program, arguments, operand_bytes, table)
    line = json.dumps(asdict(launch))
    if line not in _noted:
        _noted.add(line)
        # Written at once, and apart for each process: a script may fork, or die without cleanup.
        with (folder / f"{os.getpid()}.jsonl").open("a") as file:
            file.write(line + "\n")


def collected(folder: Path) -> list[Launch]:
    """The distinct launches that the processes of a command have recorded."""
    lines = []
    for file in sorted(folder.iterdir()):
        lines += file.read_text().splitlines()
    launches = []
    for line in dict.fromkeys(lines):
        fields = json.loads(line)
        fields["request"] = Request(**fields["request"])
        launches.append(Launch(**fields))
    return launches


def examine(launch: Launch) -> KernelReport:
    """Compile its kernel, and measure the launch if the final IR can be followed."""
    from ..final_ir import FinalIrError
    from .measure import measure  # Needs numpy.

    request = launch.request
    chip = find_chip(request.soc)
    is_950 = chip is not None and chip.is_950
    [verdict] = compile_kernels([request])
    row = KernelReport(
        name=request.name,
        sizes=[int(x or 0) for x in launch.arguments if isinstance(x, int)],
        tile=request.constants,
        operand_bytes=launch.operand_bytes,
        compiles=verdict.compiled,
        buffer_bytes=verdict.ub_bytes,
        double_buffered=verdict.double_buffered and not is_950,
        scalar_loop=verdict.scalar_loop,
        message=verdict.message,
    )
    if not (verdict.compiled and launch.grid and chip) or is_950:
        return row
    try:
        found = measure(verdict.final_ir, launch.grid, launch.arguments, chip.cores, launch.table)
    except FinalIrError as error:
        row.message = f"not measured: {error}"
        return row
    return replace(row, **found._asdict())


def report(launches: Sequence[Launch], json_file: Path | None = None) -> int:
    """Print the table. The exit status is 1 if a kernel does not compile, or if there is none."""
    rows = list(map(examine, launches))
    if json_file:
        json_file.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n")
    if not rows:
        doubt = 'Does the script call torch.compile(..., backend="ascend") on NPU tensors?'
        print(f"No kernel was generated, so nothing was checked. {doubt}")
        return 1
    print()
    _print_table([_cells_of(row, launch.request.soc) for row, launch in zip(rows, launches)])
    failures = [row for row in rows if not row.compiles]
    for name, message in dict.fromkeys((row.name, row.message) for row in failures):
        print(f"\n{name}:\n{message}")
    chips = ", ".join(dict.fromkeys(launch.request.soc for launch in launches))
    print(
        f"\n{len(rows) - len(failures)} of {len(rows)} kernels compile for {chips}, "
        "up to the last stage, which needs CANN. None was run on hardware: "
        "cycles and bounds come from a model."
    )
    return 1 if failures else 0


def _print_table(rows: Sequence[Mapping[str, str]]) -> None:
    lines = [list(_COLUMNS)]
    for row in rows:
        lines.append([row.get(name, "-") for name in _COLUMNS])
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        cells = [cell.ljust(width) for cell, width in zip(line, widths)]
        print("  ".join(cells).rstrip())


def _cells_of(row: KernelReport, soc: str) -> dict[str, str]:
    """By column. What is not known is left out."""
    cells = {
        "kernel": row.name,
        "tile": " ".join(f"{name}={value}" for name, value in row.tile.items()),
        "compiles": "yes" if row.compiles else "NO",
    }
    if not row.compiles:
        return cells

    chip = find_chip(soc)
    share = f" ({row.buffer_bytes / chip.buffer_bytes:.0%})" if chip else ""
    cells["buffer bytes"] = f"{row.buffer_bytes:,}{share}"
    cells["double buffering"] = "kept" if row.double_buffered else "LOST"
    if chip and chip.is_950:
        cells["double buffering"] = "off"
    cells["scalar loop"] = "YES" if row.scalar_loop else "no"
    if row.moved_bytes is None:
        return cells

    cells["operand MB"] = f"{row.operand_bytes / 1e6:.1f}"
    if row.operand_bytes:
        cells["moved"] = f"{row.moved_bytes / row.operand_bytes:.2f}x"
    cells["vector cycles"] = f"{row.vector_cycles:,}"
    cells["cores"] = str(row.cores)
    cells["bound by"] = str(row.bound)
    return cells
