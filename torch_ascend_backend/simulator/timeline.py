"""What has been launched on the simulated device, and the clock that launches advance."""

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..kernels.ascend.chips import TYPICAL_RATES
from . import session
from .errors import SimulatorError
from .step_model import Cost


class Launches(list[str]):
    """One name per launch, and what those launches add up to."""

    def __init__(self) -> None:
        super().__init__()
        self.cost = Cost()
        self._sent_before = _bytes_sent()
        self._sent_by_end: int | None = None

    @property
    def bytes_read(self) -> int:
        return self.cost.bytes_read

    @property
    def bytes_written(self) -> int:
        return self.cost.bytes_written

    @property
    def flops(self) -> int:
        """The floating-point operations of matrix products, convolutions and attention."""
        return self.cost.flops

    @property
    def seconds(self) -> float:
        """The modelled time, which is no measurement. NaN on a chip with no published rates."""
        return self.cost.seconds()

    @property
    def collective_bytes(self) -> int:
        """What this rank sent to the others."""
        sent = _bytes_sent() if self._sent_by_end is None else self._sent_by_end
        return sent - self._sent_before


_lock = threading.Lock()
_records: dict[int, Launches] = {}
# The clock that events read, and so what tuning chooses by: a fixed cost for each launch, plus
# bytes over bandwidth. Every launch costs the same, so that a small model keeps the kernels that
# it would keep at full size. Tests change these figures to make each candidate win.
model = {
    "launch_us": TYPICAL_RATES.host_launch * 1e6,
    "generated_launch_us": TYPICAL_RATES.host_launch * 1e6,
    "bytes_per_us": TYPICAL_RATES.bandwidth / 1e6,
}
clock_us: ctypes.c_double | None = None  # The runtime's. Set by activation.


def _bytes_sent() -> int:
    if clock_us is None:
        return 0
    return ctypes.c_uint64.in_dll(ctypes.CDLL("libascendcl.so"), "sim_collective_bytes").value


@contextmanager
def record_launches() -> Iterator[Launches]:
    """Collect the name of each launch, on any thread: CANN's, generated, or a graph replay.

    The list also has `bytes_read`, `bytes_written`, `flops`, `seconds` and `collective_bytes`.
    """
    import torch  # noqa: F401  (loads torch_npu, and with it the simulator)

    if not session.is_simulated():
        raise SimulatorError("record_launches works only under `ascend-backend simulate`")
    launches = Launches()
    with _lock:
        _records[id(launches)] = launches
    try:
        yield launches
    finally:
        launches._sent_by_end = _bytes_sent()
        with _lock:
            del _records[id(launches)]


def note_launches(names: Sequence[str]) -> None:
    with _lock:
        for record in _records.values():
            record.extend(names)


def charge(cost: Cost, launches: int, is_generated: bool = False) -> None:
    """Add the cost of that many launches to the open records, and advance the clock."""
    assert clock_us is not None
    with _lock:
        clock_us.value += launches * model["generated_launch_us" if is_generated else "launch_us"]
        clock_us.value += (cost.bytes_read + cost.bytes_written) / model["bytes_per_us"]
        for record in _records.values():
            record.cost += cost
