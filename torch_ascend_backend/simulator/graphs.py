"""Where device work goes: it runs at once, or is kept for the `NPUGraph` being captured."""

import functools
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import timeline
from .memory import footprint, plain_cpu
from .step_model import Cost, Work, cost_of, cost_of_replay

REPLAY_LAUNCH = "aclmdlRIExecuteAsync"
Tensors = Iterable[Tensor]


@dataclass
class _Recording:
    steps: list[Callable[[], object]] = field(default_factory=list)
    cost: Cost = field(default_factory=Cost)
    # The generator's seed and offset when the current replay began.
    random_state: tuple[int, int] = (0, 0)


_open: _Recording | None = None


def capturing() -> _Recording | None:
    is_open = _open is not None and torch.get_device_module("npu").is_current_stream_capturing()
    return _open if is_open else None


def submit(step: Callable[[], object]) -> None:
    """Run a step on the host, now or at each replay."""
    if recording := capturing():
        recording.steps.append(step)
    else:
        with plain_cpu():
            step()


def note_launches(names: list[str]) -> None:
    """List launches in the order that they are made. A captured one is no launch yet."""
    if not capturing():
        timeline.note_launches(names)


def charge(work: Work, launches: int, reads: Tensors, writes: Tensors) -> None:
    """Count the cost of an operator whose launches have been noted, now or at each replay."""
    cost = cost_of(work, launches, footprint(reads), footprint(writes))
    if recording := capturing():
        recording.cost += cost
    else:
        timeline.charge(cost, launches, is_generated=work.kind == "generated")


def launch_generated(name: str, reads: Tensors, writes: Tensors, run: Callable[[], object]) -> None:
    """Launch a generated kernel on the current stream.

    `run` computes on `host_view`s taken beforehand. A captured graph keeps it and calls it at each
    replay, so it must not hold the device tensors themselves.
    """
    submit(run)
    note_launches([name])
    charge(Work("generated"), 1, reads, writes)


def next_seed(generator: torch.Generator | None, device: torch.device) -> Callable[[], int]:
    """The seed of the next random operator, to be asked for when its step runs.

    While capturing, torch_npu counts offsets from the graph's start, and a replay adds the
    generator's own. So a replay draws what the same launches would have drawn one by one.
    """
    seed, offset = _state(generator or _default_generator(device.index))
    if recording := capturing():
        return lambda: _mixed(*recording.random_state, offset)
    return lambda: _mixed(seed, 0, offset)


def _mixed(seed: int, start: int, offset: int) -> int:
    return hash((seed, start + offset)) % 2**63


def _state(generator: torch.Generator) -> tuple[int, int]:
    with plain_cpu():  # `get_offset` is refused during a capture.
        seed, offset = generator.get_state().view(torch.int64).tolist()
    return seed, offset


def _default_generator(index: int | None = None) -> torch.Generator:
    npu = torch.get_device_module("npu")
    npu.init()
    return npu.default_generators[npu.current_device() if index is None else index]


def install() -> None:
    """Extend torch_npu's `NPUGraph`, whose own methods still check streams and manage memory."""
    graph_class = torch.get_device_module("npu").NPUGraph
    extensions = {"capture_begin": _capture_begin, "capture_end": _capture_end, "replay": _replay}
    for name, extension in extensions.items():
        original = getattr(graph_class, name)
        setattr(graph_class, name, functools.partialmethod(extension, original))


def _capture_begin(graph: Any, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    global _open
    # torch_npu would refuse by itself, had the simulator not turned its queue off.
    if os.environ.get("TASK_QUEUE_ENABLE") == "2":
        raise RuntimeError("NPU graph capture is refused under TASK_QUEUE_ENABLE = 2: use 1 or 0")
    original(graph, *args, **kwargs)
    _open = graph._simulated_work = _Recording()


def _capture_end(graph: object, original: Callable[..., None]) -> None:
    global _open
    try:
        original(graph)
    finally:
        _open = None


def _replay(graph: Any, original: Callable[..., None]) -> None:
    random_state = _state(_default_generator())
    original(graph)
    recording: _Recording = graph._simulated_work
    recording.random_state = random_state
    with plain_cpu():
        for step in recording.steps:
            step()
    timeline.note_launches([REPLAY_LAUNCH])
    timeline.charge(cost_of_replay(recording.cost), launches=1)
