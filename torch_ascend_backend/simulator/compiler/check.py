"""`simulate --check`: collects a script's launches, and reports what Huawei's compiler makes."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from ...kernels.ascend.chips import find_chip
from ...kernels.ascend.emit.triton_emitter import Program
from .. import session
from .huawei_compiler import Request, compile_kernels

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
class Row:
    """One entry of `--json`. A figure is None where the last IR cannot be followed."""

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


def request_for(own: Program) -> Request:
    return Request(own.name, own.source, own.signature, own.constants, session.soc())


def launch_of(
    program: Program, arguments: Sequence[object], operand_bytes: int, table: Sequence[int] = ()
) -> Launch:
    # Only integers steer a kernel. A learning rate must not make each step a new row.
    plain = (1.0 if isinstance(x, float) else x for x in arguments)
    numbers = [x if isinstance(x, int | float) else None for x in plain]
    return Launch(request_for(program), program.grid, numbers, operand_bytes, table)


def note_kernel(*given: Any) -> None:
    """Offer `launch_of` these to `--check`. Without that flag, or for a repeat, it does nothing."""
    if (folder := session.check_folder()) is None:
        return
    if (line := json.dumps(asdict(launch_of(*given)))) not in _noted:
        _noted.add(line)
        # Written at once, and apart for each process: a script may fork, or die without cleanup.
        with (folder / f"{os.getpid()}.jsonl").open("a") as file:
            file.write(line + "\n")


def collected(folder: Path) -> list[Launch]:
    lines = [line for file in sorted(folder.iterdir()) for line in file.read_text().splitlines()]
    found = map(json.loads, dict.fromkeys(lines))
    return [Launch(**{**own, "request": Request(**own["request"])}) for own in found]


def examine(launch: Launch) -> Row:
    from ..final_ir import FinalIrError
    from .measure import measure  # Needs numpy.

    request, chip = launch.request, find_chip(launch.request.soc)
    [verdict] = compile_kernels([request])
    sizes = [int(x or 0) for x in launch.arguments if isinstance(x, int)]
    row = Row(request.name, sizes, request.constants, launch.operand_bytes, *astuple(verdict)[:5])
    if verdict.compiled and launch.grid and chip and not chip.is_950:
        try:
            given = launch.grid, launch.arguments, chip.cores, launch.table
            found = measure(verdict.final_ir, *given)
            row.moved_bytes, row.vector_cycles, row.cores, row.bound = found
        except FinalIrError as error:
            row.message = f"not measured: {error}"
    return row


def report(launches: Sequence[Launch], json_file: Path | None = None) -> int:
    """Print the table. The exit status is 1 if a kernel does not compile, or if there is none."""
    rows = list(map(examine, launches))
    if json_file:
        json_file.write_text(json.dumps([asdict(row) for row in rows], indent=1) + "\n")
    if not rows:
        doubt = 'Does the script call torch.compile(..., backend="ascend") on NPU tensors?'
        print(f"No kernel was generated, so nothing was checked. {doubt}")
        return 1
    header = ("kernel", "tile", "compiles", "buffer bytes", "double buffering", "scalar loop")
    figures = ("operand MB", "moved", "vector cycles", "cores", "bound by")
    lines = [header + figures, *(_line(row, own.request.soc) for row, own in zip(rows, launches))]
    widths = [max(map(len, column)) for column in zip(*lines)]
    print()
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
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


def _line(row: Row, soc: str) -> tuple[str, ...]:
    tile = " ".join(f"{name}={value}" for name, value in row.tile.items())
    if not row.compiles:
        return row.name, tile, "NO", *"-" * 8
    chip = find_chip(soc)
    share = f" ({row.buffer_bytes / chip.buffer_bytes:.0%})" if chip else ""
    verdict = ("yes", f"{row.buffer_bytes:,}{share}", "kept" if row.double_buffered else "LOST")
    start = (row.name, tile, *verdict, "YES" if row.scalar_loop else "no")
    if row.moved_bytes is None:
        return *start, *"-" * 5
    moved = f"{row.moved_bytes / row.operand_bytes:.2f}x" if row.operand_bytes else "-"
    work = (f"{row.vector_cycles:,}", str(row.cores), str(row.bound))
    return *start, f"{row.operand_bytes / 1e6:.1f}", moved, *work
