"""The NPU target: generated Triton, compiled by triton-ascend."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .chips import Chip
from .ir import Apply, Kernel
from .ops import OPS
from .target import BuildError, Launcher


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
            return "triton-ascend is not installed: run `pip install triton-ascend`"
        if not (Path(spec.origin).parent / "backends" / "ascend").is_dir():
            return (
                "the installed Triton has no Ascend backend: run "
                "`pip uninstall triton triton-ascend`, then `pip install triton-ascend`"
            )
        return None

    def declines(self, kernel: Kernel) -> str | None:
        for nest in kernel.nests():
            for value in nest.all_values():
                if isinstance(value, Apply) and OPS[value.op].triton is None:
                    return f"Ascend has no fast and exact form of {value.op}"
        return None

    def source(self, kernel: Kernel) -> str:
        return f"# {kernel.name}: the Triton emitter is not written yet\n"

    def load(self, kernels: Sequence[Kernel]) -> list[Launcher | BuildError]:
        return [BuildError("the Triton emitter is not written yet") for _ in kernels]
