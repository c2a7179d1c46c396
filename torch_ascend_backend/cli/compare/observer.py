"""Runs a training script in this process, measures a few optimizer steps, and stops it."""

import dataclasses
import json
import os
import random
import resource
import runpy
import sys
import time
import traceback
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import optimizer as hooks

from ..._explain import screen
from ..._explain.run import report_of
from ..._runtime import npu_device, recordings
from ..._torch_private import frames
from ...simulator import record_launches, session, timeline
from ...simulator.no_values.saving import guard
from .summary import Run, Step


class Observer:
    def __init__(self, steps: int, result: Path) -> None:
        self._wanted, self._result, self._run = steps, result, Run()
        self._open = ExitStack()
        self._recording = self._open.enter_context(recordings.record())
        counting = record_launches() if session.is_simulated() else nullcontext(timeline.Launches())
        self._launches = self._open.enter_context(counting)
        self._optimizer: torch.optim.Optimizer | None = None  # The first to step ends each step.
        self._losses: list[Tensor] = []
        self._last_runs: list[object] = []
        self._began, self._update_began = time.perf_counter(), (0.0, 0, 0)
        self._process = os.getpid()

    def install(self) -> None:
        backward, had_any = torch.autograd.backward, guard.has_weights

        def noting_the_loss(tensors: object, *args: object, **kwargs: object) -> None:
            if isinstance(tensors, Tensor) and tensors.numel() == 1:
                self._losses.append(tensors.detach())
            backward(tensors, *args, **kwargs)  # type: ignore[arg-type]

        torch.autograd.backward = torch.compiler.disable(noting_the_loss)
        hooks.register_optimizer_step_pre_hook(torch.compiler.disable(self._observe_update))
        hooks.register_optimizer_step_post_hook(torch.compiler.disable(self._observe_step))
        is_simulated, run = session.is_simulated(), self._run
        guard.has_weights = lambda: bool(self._losses or run.steps or (is_simulated and had_any()))
        guard.stop = lambda why: self.finish(why, sys.exc_info()[1])
        guard.install()

    def _uses_npu(self) -> bool:
        return hasattr(torch, "npu") and npu_device.module().is_initialized()

    def _now(self) -> float:
        if self._uses_npu():
            npu_device.module().synchronize()
        return time.perf_counter()

    def _observe_update(self, *_: object) -> None:
        self._update_began = self._now(), len(self._launches), len(self._recording.runs)

    def _observe_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._optimizer = self._optimizer or optimizer
        if optimizer is not self._optimizer:
            return
        run, launches, now = self._run, self._launches, self._now()
        began, launched, graphs_run = self._update_began
        spent = (len(launches) - launched) / len(launches) if launches else None
        cost = frames.cost_of_compiling()
        step = Step(
            seconds=now - self._began,
            launches=len(launches),
            bytes=launches.bytes_read + launches.bytes_written,
            loss=sum(map(float, self._losses)) if self._losses else None,
            is_steady=bool(run.steps) and cost == (run.graphs, run.compile_seconds),
            update_share=(now - began) / (now - self._began) if spent is None else spent,
            is_update_compiled=len(self._recording.runs) > graphs_run,
        )
        run.steps.append(step)
        self._measure()
        if run.device != "cpu":
            run.resident_bytes = npu_device.module().memory_allocated()
        self._last_runs, self._recording.runs = self._recording.runs, []
        if len(run.steps) == self._wanted or (session.is_simulated() and run.device == "cpu"):
            self.finish(None)
        self._losses.clear()
        launches.clear()
        launches.bytes_read = launches.bytes_written = 0
        self._began = time.perf_counter()

    def _measure(self) -> None:
        run = self._run
        run.graphs, run.compile_seconds = frames.cost_of_compiling()
        run.reached_backend |= bool(self._recording.runs or self._recording.skipped)
        if self._uses_npu() and (peak := npu_device.module().max_memory_allocated()):
            properties = npu_device.module().get_device_properties()
            run.device, run.device_bytes = properties.name, properties.total_memory
            run.peak_bytes = max(run.peak_bytes, peak)
        elif run.device == "cpu":
            run.peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def finish(self, note: str | None, error: BaseException | None = None) -> NoReturn:
        """Exits at once, so that no `finally` or exit handler of the script's can save."""
        if os.getpid() != self._process:  # A data loader's worker.
            sys.exit(note)
        run = self._run
        self._measure()
        run.note = note
        if isinstance(error, Exception) and npu_device.is_out_of_memory(error):
            run.fits = False
        elif isinstance(error, FileNotFoundError) and guard.skipped:
            run.note = f"the script needed {guard.skipped[-1]}, which it was not let save"
        elif isinstance(error, Exception):
            traceback.print_exception(error)
            run.error = traceback.format_exception_only(error)[-1].strip()
        self._recording.runs = self._last_runs
        for row in screen.rows(report_of(self._recording), least=0.01):
            is_ours = "Observer._observe" in row.what + row.cause or "noting_the_loss" in row.what
            place = f" at {screen.short_line(row.line)}" if row.line else ""
            run.uncompiled += [] if is_ours else [f"{row.what}{place}: {row.cause}; {row.remedy}"]
        self._result.write_text(json.dumps(dataclasses.asdict(run)))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def main(way: str, steps: str, result: str, script: str, *arguments: str) -> NoReturn:
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    for seed in (random.seed, torch.manual_seed):  # So that both runs start alike.
        seed(0)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(0)
    if way == "eager":
        torch.compiler.set_stance("force_eager")
    observer = Observer(int(steps), Path(result))
    observer.install()
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        if end.code:
            observer.finish(None, RuntimeError(f"it exited with {end.code!r}"))
    except Exception as error:
        observer.finish(None, error)
    observer.finish("the script ended")


if __name__ == "__main__":
    main(*sys.argv[1:])
