"""Measures a few optimizer steps inside whichever process takes them, and then ends that process.

A step ends when the first optimizer to step does so again after a backward pass. ZeRO steps its
optimizer once for each part of the weights, so calls with no backward between them are one step.
"""

import atexit
import dataclasses
import functools
import gc
import math
import os
import random
import resource
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ..._common import overrides
from ..._runtime import npu_device, recordings
from ..._torch_private import frames
from ...simulator import record_launches, session
from ...simulator.step_model import Cost
from ...simulator.timeline import Launches
from .padding import PaddingCounter, refusal_in
from .records import Request, Run, Step

# Not 0, so that a launcher or a shell does not go on to whatever follows the training.
_STOPPED = 3
_SECONDS_FOR_THE_FIRST_RANK = 120
_ERROR_LINES = 3


def start() -> None:
    """Called in each Python process of the command, as soon as it has imported torch."""
    request = Request.inherited()
    _seed_everything(int(os.environ.get("RANK") or 0))  # So that both runs start alike.
    if request.is_eager:
        torch.compiler.set_stance("force_eager")
    overrides.options.update(request.options)
    Observer(request).install()


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


@dataclasses.dataclass(frozen=True)
class _Moment:
    """What has been counted since the process began."""

    time: float
    launches: int
    cost: Cost
    collective_bytes: int
    compiling: tuple[int, float]  # Graphs made, and seconds spent.
    graph_calls: int
    programs: int  # Those that have run. The update's are built without Dynamo.


class Observer:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._run = Run()
        self._process = os.getpid()
        self._recorders = ExitStack()
        self._recording = self._recorders.enter_context(recordings.record())
        self._launches = Launches()
        if session.is_simulated():
            self._launches = self._recorders.enter_context(record_launches())

        self._optimizer: torch.optim.Optimizer | None = None
        self._has_seen_backward = False
        self._is_step_open = False  # Whether the optimizer's next call belongs to the last step.
        self._optimizer_calls: list[int] = []  # For each step.
        self._losses: list[Tensor] = []
        self._padding = PaddingCounter()
        self._forgotten_graph_calls = 0  # Only the last step's are kept, for the report.
        self._programs: set[object] = set()
        self._next_step_began = self._now()
        self._step_began = self._next_step_began
        self._update_began = self._next_step_began

    def install(self) -> None:
        backward = torch.autograd.backward

        @functools.wraps(backward)
        def observed_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            self._observe_backward(tensors)
            backward(tensors, *args, **kwargs)

        torch.autograd.backward = torch.compiler.disable(observed_backward)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._observe_update_begin))
        register_optimizer_step_post_hook(torch.compiler.disable(self._observe_update_end))
        if self._request.is_eager:  # Both runs get the same batches, and Dynamo would trace a hook.
            self._padding.install()
        torch.compile = self._watched(torch.compile)
        atexit.register(self._recorders.close)
        atexit.register(self._at_exit)

    def _watched(self, compile: Callable[..., Any]) -> Any:
        @functools.wraps(compile)
        def watched_compile(model: object = None, **kwargs: Any) -> Any:
            backend = kwargs.get("backend")
            if (backend == "ascend" or _is_ours(backend)) and not torch.compiler.is_compiling():
                # `optimize` has applied them already, and has chosen those of each graph by them.
                if overrides.options and not _is_ours(model):
                    kwargs["options"] = overrides.applied_to(_take_options(kwargs))
                options = kwargs.get("options") or {}
                self._run.compiles_itself = True
                self._run.has_budget |= options.get("activation_memory") is not None
            return compile(model, **kwargs)

        return watched_compile

    def _observe_backward(self, roots: object) -> None:
        if len(self._run.steps) == self._request.steps:
            self._finish()
        if self._is_step_open:
            self._losses.clear()
        self._has_seen_backward = True
        self._is_step_open = False
        if isinstance(roots, Tensor) and roots.numel() == 1:
            self._losses.append(roots.detach())

    def _observe_update_begin(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        self._optimizer = self._optimizer or optimizer
        if optimizer is self._optimizer and not self._is_step_open:
            self._update_began = self._now()

    def _observe_update_end(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer is not self._optimizer:
            return
        if not self._is_step_open:
            self._add_step()
        self._optimizer_calls[-1] += 1
        self._is_step_open = self._has_seen_backward
        step = self._run.steps[-1]
        self._count(step)
        self._measure_memory(step)
        self._run.padding_share = self._padding.share()

        if self._has_seen_enough():
            self._finish()
        self._save()  # A worker of `multiprocessing` runs no exit handler.
        self._next_step_began = self._now()

    def _add_step(self) -> None:
        self._step_began = self._next_step_began
        self._run.steps.append(Step())
        self._optimizer_calls.append(0)
        earlier_calls = self._step_began.graph_calls - self._forgotten_graph_calls
        del self._recording.runs[:earlier_calls]
        self._forgotten_graph_calls += earlier_calls

    def _has_seen_enough(self) -> bool:
        if session.mode() == "no-values" and self._run.device == "cpu":
            return True  # It trains on the CPU, so `compare` will start again and measure it.
        if len(self._run.steps) != self._request.steps:
            return False
        if not self._is_step_open:
            return True
        # The optimizer has done all its parts once it has had as many calls as in the step before.
        calls = self._optimizer_calls
        return len(calls) > 1 and calls[-1] == calls[-2]

    def _now(self) -> _Moment:
        if _uses_npu():
            npu_device.module().synchronize()
        self._programs.update(self._recording.runs)
        return _Moment(
            time=time.perf_counter(),
            launches=len(self._launches),
            cost=self._launches.cost,
            collective_bytes=self._launches.collective_bytes,
            compiling=frames.cost_of_compiling(),
            graph_calls=self._forgotten_graph_calls + len(self._recording.runs),
            programs=len(self._programs),
        )

    def _count(self, step: Step) -> None:
        began = self._step_began
        now = self._now()
        step.seconds = now.time - began.time
        step.launches = now.launches - began.launches
        step.cost = now.cost - began.cost
        step.collective_bytes = now.collective_bytes - began.collective_bytes
        step.loss = sum(map(float, self._losses)) if self._losses else None
        has_compiled = now.compiling != began.compiling or now.programs > began.programs
        step.is_steady = len(self._run.steps) > 1 and not has_compiled
        step.is_update_compiled = now.graph_calls > self._update_began.graph_calls
        step.update_share = _update_share(began, self._update_began, now)

    def _measure_memory(self, step: Step) -> None:
        # Tracing leaves cycles that hold tensors, until Python happens to collect them.
        if not step.is_steady and self._optimizer_calls[-1] == 1:
            gc.collect()
        step.peak_bytes = max(step.peak_bytes, self._take_peak())
        if _uses_npu():
            step.resident_bytes = npu_device.module().memory_allocated()

    def _take_peak(self) -> int:
        """The most memory held since the last call, or on the CPU since the process began."""
        run = self._run
        if _uses_npu() and (peak := npu_device.module().max_memory_allocated()):
            npu_device.module().reset_peak_memory_stats()
            properties = npu_device.module().get_device_properties()
            run.device = properties.name
            run.device_bytes = properties.total_memory
        elif run.device == "cpu":
            peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        else:
            peak = 0
        run.peak_bytes = max(run.peak_bytes, peak)
        return peak

    def _save(self) -> None:
        run = self._run
        run.graphs, run.compile_seconds = frames.cost_of_compiling()
        run.skips_padding = self._recording.has_skipped_padding
        run.why_padding_is_computed = refusal_in(self._recording)
        run.reached_backend |= bool(self._recording.runs or self._recording.skipped)
        if dist.is_available() and dist.is_initialized():
            run.ranks = dist.get_world_size()
            run.is_first_rank = int(os.environ.get("LOCAL_RANK") or dist.get_rank()) == 0
        run.save(self._request.folder)

    def _finish(self) -> NoReturn:
        """Exits at once, so that the script spends no time on saving or evaluating."""
        self._run.is_complete = True
        self._run.uncompiled = _places_not_compiled(self._recording)
        self._save()
        sys.stdout.flush()
        sys.stderr.flush()
        if not self._run.is_first_rank:  # If this rank left now, a launcher would kill the first.
            time.sleep(_SECONDS_FOR_THE_FIRST_RANK)
        os._exit(_STOPPED)

    def _at_exit(self) -> None:
        """Record a command that has ended or failed before its last step."""
        run = self._run
        if os.getpid() != self._process or not os.path.isdir(self._request.folder):
            return
        error = getattr(sys, "last_value", None)
        if isinstance(error, Exception):
            lines = "".join(traceback.format_exception_only(error)).strip().splitlines()
            run.error = " ".join(lines[:_ERROR_LINES])
        if run.steps:
            run.uncompiled = _places_not_compiled(self._recording)
        if run.error and _uses_npu():
            self._take_peak()
        if run.error or run.steps:
            self._save()


def _update_share(step_began: _Moment, update_began: _Moment, end: _Moment) -> float:
    """The optimizer's share of a step, by the best measure that this run has."""
    launches = end.launches - step_began.launches
    if not launches:  # Only the simulator counts them.
        return (end.time - update_began.time) / (end.time - step_began.time)
    modelled = (end.cost - step_began.cost).seconds()
    if math.isnan(modelled):  # The chip's rates are not published.
        return (end.launches - update_began.launches) / launches
    before_update = (update_began.cost - step_began.cost).seconds()
    return 1 - before_update / modelled


def _is_ours(function: object) -> bool:
    module = getattr(function, "__module__", None) or ""
    return module.startswith("torch_ascend_backend.")


def _take_options(kwargs: dict[str, Any]) -> dict[str, Any]:
    """`torch.compile` takes a mode or options, so a mode must become the option that it sets."""
    if kwargs.pop("mode", None) == "reduce-overhead":
        return {"replay": True}
    return kwargs.pop("options", None) or {}


def _uses_npu() -> bool:
    return hasattr(torch, "npu") and npu_device.module().is_initialized()


def _places_not_compiled(recording: recordings.Recording) -> list[str]:
    """What `explain` would list, costliest first, without the graph breaks of our own hooks."""
    from ..._explain import screen  # Slow to import, and only the process that trains needs it.
    from ..._explain.run import report_of

    places = []
    for row in screen.rows(report_of(recording), least=0.01):
        text = row.what + row.cause
        if "Observer._observe" not in text and "observed_backward" not in text:
            line = f" at {screen.short_line(row.line)}" if row.line else ""
            places.append(f"{row.what}{line}: {row.cause}; {row.remedy}")
    return places
