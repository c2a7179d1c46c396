"""Picks the steps on which two runs are compared, and works out the figures of each."""

import math
import os
import platform
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...kernels.ascend import stacks
from .records import Run, Step

USABLE = 0.95  # CANN and the driver keep about the rest of a chip's memory from a job.
SLOWER_KERNELS = 0.5  # The share of the modelled bandwidth that gives a range its upper end.
_ROOM_IF_IT_DOES_NOT_FIT = 0.9  # At most. Its peak may be below the chip's size, by fragmentation.
_PACKAGES = (
    "torch-ascend-backend",
    "torch",
    "torch-npu",
    "triton-ascend",
    "transformers",
    "peft",
    "accelerate",
    "deepspeed",
)


@dataclass
class Side:
    """One column of the table: a run, and those of its steps that are compared."""

    run: Run
    steps: list[Step]

    @property
    def step(self) -> Step | None:
        """The last of them, whose counts the table shows."""
        return self.steps[-1] if self.steps else None

    @property
    def seconds(self) -> float | None:
        return statistics.median(step.seconds for step in self.steps) if self.steps else None

    @property
    def peak_bytes(self) -> int:
        return max((step.peak_bytes for step in self.steps), default=self.run.peak_bytes)

    @property
    def batch_room(self) -> float | None:
        """How many times larger a batch could be, if all but what stays between steps grows."""
        if self.step is None or not self.run.device_bytes:
            return None
        resident = self.step.resident_bytes
        if self.peak_bytes <= resident:
            return None
        available = max(USABLE * self.run.device_bytes - resident, 0)
        room = available / (self.peak_bytes - resident)
        if not self.run.fits:
            room = min(room, _ROOM_IF_IT_DOES_NOT_FIT)
        return round(room, 2)

    def modelled_seconds(self, generated_bandwidth: float = 1.0) -> float | None:
        """None with no step, or on a chip whose rates are not published."""
        seconds = self.step.cost.seconds(generated_bandwidth) if self.step else math.nan
        return None if math.isnan(seconds) else seconds


@dataclass
class Comparison:
    eager_run: Run
    compiled_run: Run
    is_simulated: bool
    devices: int | None = None  # As many as the user asked for.

    @cached_property
    def eager(self) -> Side:
        return Side(self.eager_run, _typical_steps(self.eager_run, self.compiled_run))

    @cached_property
    def compiled(self) -> Side:
        return Side(self.compiled_run, _typical_steps(self.compiled_run, self.eager_run))

    def data(self) -> dict[str, Any]:
        """What `--json` writes. It must hold no tensor, path or line of the user's."""
        return {
            "simulated": self.is_simulated,
            "device": self.eager_run.device,
            "device_bytes": self.eager_run.device_bytes,
            "ranks": self.eager_run.ranks,
            "padding_share": self.eager_run.padding_share,
            "versions": self._versions(),
            "eager": self._data_of(self.eager),
            "compiled": self._data_of(self.compiled),
        }

    def _data_of(self, side: Side) -> dict[str, Any]:
        run = side.run
        step = side.step
        found: dict[str, Any] = {
            "fits": run.fits,
            "steps": len(run.steps),
            "peak_bytes": side.peak_bytes,
            "graphs": run.graphs,
            "compile_seconds": round(run.compile_seconds, 1),
        }
        if side.batch_room is not None:
            found["batch_room"] = side.batch_room
        if not self.is_simulated:
            return found | {
                "seconds": side.seconds,
                "step_seconds": [step.seconds for step in run.steps],
                "losses": [step.loss for step in run.steps],
            }
        return found | {
            "launches": step and step.launches,
            "bytes": step and step.cost.bytes_moved,
            "flops": step and step.cost.flops,
            "collective_bytes": step and step.collective_bytes,
            "modelled_seconds": side.modelled_seconds(),
            "modelled_seconds_upper": side.modelled_seconds(SLOWER_KERNELS),
        }

    def _versions(self) -> dict[str, str]:
        versions = {"python": platform.python_version(), "machine": platform.machine()}
        for package in _PACKAGES:
            if version := stacks.installed(package):
                versions[package] = version
        if not self.is_simulated and (toolkit := os.environ.get("ASCEND_HOME_PATH")):
            versions["cann"] = os.path.basename(os.path.realpath(toolkit))
        return versions


def _typical_steps(run: Run, other: Run) -> list[Step]:
    """The steps of `run` in which neither run compiled anything, or else the last that both took.

    Batches differ in size, so both runs must be judged on the same steps.
    """
    pairs = list(zip(run.steps, other.steps or run.steps))
    steady = [step for step, twin in pairs if step.is_steady and twin.is_steady]
    return steady or [step for step, _ in pairs[-1:]]
