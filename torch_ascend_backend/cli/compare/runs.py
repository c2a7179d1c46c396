"""Runs the command for a few steps, and collects what the process that trained saw."""

import dataclasses
import signal
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._common import children
from ..._run import settings
from ...simulator.session import MEMORY_VARIABLE
from .. import sandbox
from .records import Request, Run, saved_runs

_AMPLE_MEMORY = 1 << 42  # Bytes, for a job that does not fit the chip.
_OUT_OF_MEMORY = "NPU out of memory"


@dataclasses.dataclass
class Runner:
    command: Sequence[str]
    environment: Mapping[str, str]
    steps: int
    is_simulated: bool
    is_protected: bool

    def eager(self) -> Run:
        return self._run("eager", self.environment, {})

    def compiled(self, options: dict[str, Any], compiles_itself: bool) -> Run:
        """The command with its own compiling, if it has any, and else as under `run`."""
        if compiles_itself:
            return self._run("compiled", self.environment, options)
        return self._run("compiled", settings.environment(options, self.environment), {})

    def _run(self, side: str, environment: Mapping[str, str], options: dict[str, Any]) -> Run:
        where = "simulated" if self.is_simulated else "for real"
        print(f"Running {self.steps} steps, {side}, {where}...", file=sys.stderr, flush=True)
        run = self._observe(side, environment, options)
        if run.fits or not self.is_simulated:
            return run
        print("It does not fit. Running it with more memory, for its figures...", file=sys.stderr)
        run = self._observe(side, {**environment, MEMORY_VARIABLE: str(_AMPLE_MEMORY)}, options)
        run.fits = False
        run.device_bytes = int(environment[MEMORY_VARIABLE])
        return run

    def _observe(self, side: str, environment: Mapping[str, str], options: dict[str, Any]) -> Run:
        # The output goes to a file, since a data loader's workers would keep a pipe open.
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
            request = Request(folder, self.steps, side == "eager", options)
            variables = {"PYTHONHASHSEED": "0", **environment, **request.as_environment()}
            job = sandbox.Job(
                self.command,
                children.after_torch(f"{__package__}.observer", variables),
                output.fileno(),
                is_done=lambda: any(map(_ends_the_job, saved_runs(folder))),
                writes_zeros=self.is_simulated,
            )
            if self.is_protected:
                status = sandbox.run(job, writable=[Path(folder)])
            else:
                status = sandbox.run_unprotected(job)
            if status == 128 + signal.SIGINT:
                raise KeyboardInterrupt
            output.seek(0)
            printed = output.read().decode(errors="replace")
            return _outcome(saved_runs(folder), status, printed)


def _ends_the_job(run: Run) -> bool:
    return run.is_complete and run.is_first_rank


def _outcome(runs: list[Run], status: int, output: str) -> Run:
    """The first rank's record, with the failure and the memory of whichever rank fared worst."""
    run = max(runs, key=lambda run: (run.is_first_rank, len(run.steps)), default=Run())
    run.output = output
    run.compiles_itself = any(other.compiles_itself for other in runs)
    for other in runs:
        if not other.is_first_rank:
            run.peak_bytes = max(run.peak_bytes, other.peak_bytes)
            for step, theirs in zip(run.steps, other.steps):
                step.peak_bytes = max(step.peak_bytes, theirs.peak_bytes)
    if _ends_the_job(run):
        return run

    # The first to fail is the cause. A launcher only says that its child failed.
    errors = [other.error for other in runs if other.error]
    if run.error or status:
        run.error = errors[0] if errors else f"it exited with status {status}"
        # `multiprocessing` catches a worker's exception itself, and only prints it.
        if _OUT_OF_MEMORY in output or "OutOfMemoryError" in run.error:
            run.fits = False
            run.error = None
    return run
