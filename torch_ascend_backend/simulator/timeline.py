"""What has been launched on the simulated device, and the clock that launches advance."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from .errors import SimulatorError


class Launches(list[str]):
    """One name per launch, and the bytes of the operands that those launches read and wrote."""

    bytes_read = bytes_written = 0


_lock = threading.Lock()
_records: dict[int, Launches] = {}
# A launch takes its fixed cost plus bytes over bandwidth. A model, not a measurement.
model = {"launch_us": 10.0, "generated_launch_us": 10.0, "bytes_per_us": 1e6}
clock_us: ctypes.c_double | None = None  # The runtime's, which events read. Set by activation.


@contextmanager
def record_launches() -> Iterator[Launches]:
    """Collect the name of each launch, on any thread: CANN's, generated, or a graph replay.

    The list also has `bytes_read` and `bytes_written`.
    """
    import torch  # noqa: F401  (loads torch_npu, and with it the simulator)

    if clock_us is None:
        raise SimulatorError("record_launches works only under `ascend-backend simulate`")
    launches = Launches()
    with _lock:
        _records[id(launches)] = launches
    try:
        yield launches
    finally:
        with _lock:
            del _records[id(launches)]


def account(names: Sequence[str], bytes_read: int, bytes_written: int, generated: bool) -> None:
    """Note launches that between them moved these bytes, and advance the clock."""
    assert clock_us is not None
    with _lock:
        clock_us.value += len(names) * model["generated_launch_us" if generated else "launch_us"]
        clock_us.value += (bytes_read + bytes_written) / model["bytes_per_us"]
        for launches in _records.values():
            launches.extend(names)
            launches.bytes_read += bytes_read
            launches.bytes_written += bytes_written
