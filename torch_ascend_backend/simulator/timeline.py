"""What has been launched on the simulated device, and the clock that launches advance."""

from __future__ import annotations

import ctypes
import dataclasses
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch_ascend_backend.simulator.errors import SimulatorError


@dataclass(frozen=True)
class ClockModel:
    """A launch takes its fixed cost plus bytes over bandwidth. A model, not a measurement."""

    launch_us: float = 10.0
    generated_launch_us: float = 10.0
    bytes_per_us: float = 1e6


class Launches(list[str]):
    """One name per launch, and the bytes of the operands that those launches read and wrote."""

    bytes_read = 0
    bytes_written = 0


_lock = threading.Lock()
_records: dict[int, Launches] = {}
_model = ClockModel()
_clock_us: ctypes.c_double | None = None


def attach_clock(clock_us: ctypes.c_double) -> None:
    """Drive the runtime's clock, which events read when they are recorded."""
    global _clock_us
    _clock_us = clock_us


def is_active() -> bool:
    """Whether this process has loaded torch_npu over the stand-in runtime."""
    return _clock_us is not None


@contextmanager
def record_launches() -> Iterator[Launches]:
    """Collect the name of each launch, on any thread: CANN's, generated, or a graph replay.

    The list also has `bytes_read` and `bytes_written`.
    """
    import torch  # noqa: F401  (loads torch_npu, and with it the simulator)

    if not is_active():
        raise SimulatorError("record_launches works only under `ascend-backend simulate`")
    launches = Launches()
    with _lock:
        _records[id(launches)] = launches
    try:
        yield launches
    finally:
        with _lock:
            del _records[id(launches)]


@contextmanager
def clock_model(**changes: float) -> Iterator[ClockModel]:
    """Change fields of the `ClockModel` for the length of a block."""
    global _model
    previous, _model = _model, dataclasses.replace(_model, **changes)
    try:
        yield _model
    finally:
        _model = previous


def account(
    names: Sequence[str], bytes_read: int, bytes_written: int, generated: bool = False
) -> None:
    """Note launches that between them moved these bytes, and advance the clock."""
    assert _clock_us is not None
    fixed_us = _model.generated_launch_us if generated else _model.launch_us
    with _lock:
        _clock_us.value += len(names) * fixed_us
        _clock_us.value += (bytes_read + bytes_written) / _model.bytes_per_us
        for launches in _records.values():
            launches.extend(names)
            launches.bytes_read += bytes_read
            launches.bytes_written += bytes_written
