"""What one run of a script showed."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Step:
    seconds: float
    launches: int
    bytes: int
    loss: float | None
    is_steady: bool  # Not the first, and nothing was compiled during it.
    update_share: float  # The optimizer's share of the launches, or on a device of the time.
    is_update_compiled: bool


@dataclass
class Run:
    steps: list[Step] = field(default_factory=list)
    device: str = "cpu"
    device_bytes: int = 0
    fits: bool = True
    peak_bytes: int = 0
    resident_bytes: int = 0  # What was held at the end of a step.
    graphs: int = 0
    compile_seconds: float = 0.0
    reached_backend: bool = False
    uncompiled: list[str] = field(default_factory=list)
    note: str | None = None  # Why it ended before its last step.
    error: str | None = None
    output: str = ""
