"""`simulate --check`: collects a script's kernels, and reports Huawei's compiler's verdicts."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.simulator import session
from torch_ascend_backend.simulator.compiler.huawei_compiler import (
    Request,
    Verdict,
    compile_kernels,
)

_noted: set[str] = set()


def note_kernel(
    name: str,
    source: str,
    signature: Mapping[str, str],
    constants: Mapping[str, int | float | bool],
) -> None:
    """Offer a kernel to `--check`. Without that flag, or for a repeat, this does nothing."""
    folder = session.check_folder()
    if folder is None:
        return
    line = json.dumps(
        asdict(Request(name, source, dict(signature), dict(constants), session.soc()))
    )
    if line not in _noted:
        _noted.add(line)
        # Written at once, and apart for each process: a script may fork, or die without cleanup.
        with (folder / f"{os.getpid()}.jsonl").open("a") as file:
            file.write(line + "\n")


def collected(folder: Path) -> list[Request]:
    lines = [line for file in sorted(folder.iterdir()) for line in file.read_text().splitlines()]
    return [Request(**json.loads(line)) for line in dict.fromkeys(lines)]


def report(requests: Sequence[Request]) -> int:
    """Print the table. The exit status is 1 if a kernel does not compile, or if there is none."""
    if not requests:
        print(
            "No kernel was generated, so nothing was checked. Does the script call "
            'torch.compile(..., backend="ascend") on NPU tensors?'
        )
        return 1
    verdicts = compile_kernels(requests)
    header = ("kernel", "tile", "compiles", "buffer bytes", "double buffering", "scalar loop")
    rows = [header, *map(_row, requests, verdicts)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    print()
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    failures = [(r.name, v.message) for r, v in zip(requests, verdicts) if not v.compiled]
    for name, message in failures:
        print(f"\n{name}:\n{message}")
    chips = ", ".join(dict.fromkeys(request.soc for request in requests))
    print(
        f"\n{len(requests) - len(failures)} of {len(requests)} kernels compile for {chips}, "
        "up to the last stage, which needs CANN. None was run on hardware."
    )
    return 1 if failures else 0


def _row(request: Request, verdict: Verdict) -> tuple[str, ...]:
    tile = " ".join(f"{name}={value}" for name, value in request.constants.items())
    if not verdict.compiled:
        return request.name, tile, "NO", "-", "-", "-"
    chip = find_chip(request.soc)
    share = f" ({verdict.ub_bytes / chip.buffer_bytes:.0%})" if chip else ""
    buffering = "kept" if verdict.double_buffered else "LOST"
    scalar = "YES" if verdict.scalar_loop else "no"
    return request.name, tile, "yes", f"{verdict.ub_bytes:,}{share}", buffering, scalar
