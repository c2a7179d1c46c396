"""What `compare` asks of the processes that it observes, and what they answer, through a folder."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ...simulator.step_model import Cost

_REQUEST = "_TORCH_ASCEND_COMPARE"


@dataclass
class Request:
    """What each process is to do. It travels in an environment variable."""

    folder: str  # Where it leaves its `Run`.
    steps: int
    is_eager: bool
    options: dict[str, Any]  # For the command's own calls of `torch.compile` and `optimize`.

    def as_environment(self) -> dict[str, str]:
        return {_REQUEST: json.dumps(asdict(self))}

    @staticmethod
    def inherited() -> "Request":
        return Request(**json.loads(os.environ[_REQUEST]))


@dataclass
class Step:
    """From the end of one optimizer step to the end of the next."""

    seconds: float = 0.0  # By this machine's clock.
    launches: int = 0
    cost: Cost = field(default_factory=Cost)
    collective_bytes: int = 0
    peak_bytes: int = 0
    resident_bytes: int = 0  # What was held at its end.
    loss: float | None = None
    is_steady: bool = False  # Not the first, and nothing was compiled or built during it.
    update_share: float = 0.0  # The optimizer's share of the time, or of the modelled time.
    is_update_compiled: bool = False


@dataclass
class Run:
    """What one process saw."""

    steps: list[Step] = field(default_factory=list)
    device: str = "cpu"
    device_bytes: int = 0
    ranks: int = 1
    is_first_rank: bool = True  # Of this machine.
    fits: bool = True
    peak_bytes: int = 0  # Of the whole run, compiling included.
    graphs: int = 0
    compile_seconds: float = 0.0
    compiles_itself: bool = False  # It calls `optimize`, or compiles with this backend.
    has_budget: bool = False  # It sets `activation_memory`.
    reached_backend: bool = False
    uncompiled: list[str] = field(default_factory=list)  # Each place, with its cause and remedy.
    padding_share: float | None = None  # Of the tokens that an `attention_mask` covered.
    skips_padding: bool = False
    why_padding_is_computed: str | None = None
    is_complete: bool = False  # It took all the steps that were asked for.
    error: str | None = None
    output: str = ""

    def save(self, folder: str) -> None:
        unfinished = Path(folder, f"{os.getpid()}.part")
        unfinished.write_text(json.dumps(asdict(self)))
        unfinished.replace(unfinished.with_suffix(".json"))


def saved_runs(folder: str) -> list[Run]:
    """Each process's record, in the order in which they were last saved."""
    runs = []
    for path in sorted(Path(folder).glob("*.json"), key=os.path.getmtime):
        fields = json.loads(path.read_text())
        steps = [_step_from(step) for step in fields.pop("steps")]
        runs.append(Run(steps, **fields))
    return runs


def _step_from(fields: dict[str, Any]) -> Step:
    cost = Cost(**fields.pop("cost"))
    return Step(cost=cost, **fields)
