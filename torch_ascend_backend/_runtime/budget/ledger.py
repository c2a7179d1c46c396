"""One device's account of what is kept, across all graphs, and of how much may be.

A *step* lasts from the first forward to the end of the next backward, and then all is dropped. Each
call of a graph in it reads the device's memory, and sets an allowance until the next call:

    allowance = the limit - what is held but not kept - the rise to expect

Results beyond the allowance are dropped, those that spare the least work for each byte first.
"""

import functools
import heapq
import itertools
import math
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch

from ..._common.notices import log, memory_text, warn_once
from ..._torch_private import checkpoints
from . import memory
from .forecast import History, Sizes, Usage

Budget = int | str  # Bytes, or "auto".

_USABLE_BYTES = 0.97  # Of a budget in bytes. The rest is for the allocator's rounding.
# To be wrong under "auto" would end the job. The rest is also for HCCL's and CANN's own buffers.
_USABLE_DEVICE = 0.9
_RISES_TO_SPARE = 2


class Kept:
    """A result, until it is dropped or nobody may ask for it any more."""

    def __init__(self, ledger: "Ledger", value: object, size: int) -> None:
        self.value = value
        self._ledger = ledger
        self._size = size

    def drop(self) -> None:
        self.value = None
        self._ledger.note_freed(self._size)
        self._size = 0

    __del__ = drop


@dataclass
class _Interval:
    """From one call of a graph to the next."""

    start: memory.Reading
    others: int  # The bytes held at its start, but not kept.
    kept_at_start: int
    least_kept: int
    most_kept: int

    def rise_until(self, end: memory.Reading) -> tuple[int, float]:
        """The least and the most by which the memory that is not kept can have risen."""
        start = self.start
        surely_reached = end.peak if end.peak > start.peak else end.held
        most = math.inf
        if end.peak >= start.peak:  # Otherwise the user has reset the count.
            most = end.peak - self.least_kept - self.others
        if start.ever_allocated and end.ever_allocated:
            allocated = end.ever_allocated - start.ever_allocated
            if allocated >= 0:  # Likewise.
                most = min(most, allocated + self.kept_at_start - self.least_kept)
        return surely_reached - self.most_kept - self.others, most


@dataclass(eq=False)
class _Step:
    budget: Budget
    baseline: int  # The bytes held before it, such as the weights.
    owners: weakref.WeakSet[object] = field(default_factory=weakref.WeakSet)
    usage: Usage = field(default_factory=Usage)
    rise: float = math.inf  # To expect.
    interval: _Interval | None = None
    least_needed: int = 0  # Above the baseline, if nothing is kept.
    most_kept: int = 0
    has_offers: bool = False
    is_ending: bool = False


class Ledger:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._lock = threading.RLock()
        self._history = History()
        self._step: _Step | None = None
        self._allowance: float = 0
        self._kept_bytes = 0
        self._cheapest_first: list[tuple[float, int, weakref.ref[Kept]]] = []  # A heap.
        self._order = itertools.count()

    def join_step(self, owner: object, budget: Budget, activations: int) -> None:
        """For a forward whose backward may come as long as `owner` lives.

        If it starts a step, that has allocated `activations` bytes already.
        """
        with self._lock:
            step = self._step
            # The last backward may have raised, or never have come.
            if step is None or step.is_ending or not step.owners:
                reading = memory.read(self.device)
                baseline = reading.held - self._kept_bytes - activations if reading else 0
                step = self._step = _Step(budget, baseline)
            step.owners.add(owner)

    def before_forward(self, graph: Hashable, sizes: Sizes) -> None:
        with self._lock:
            if step := self._step:
                if step.usage.note_call(graph, sizes):
                    step.rise = self._history.rise_to_expect(step.usage)
                self._settle(step)

    def during_backward(self, may_take: bool) -> None:
        with self._lock:
            if not (step := self._step):
                return
            self._settle(step)
            # A backward that has no use for what is kept may be an inner one, as of a chunked loss.
            if not step.is_ending and (may_take or not step.has_offers):
                step.is_ending = True
                checkpoints.after_this_backward(functools.partial(self._end, step))

    def keep(self, value: object, size: int, worth: float) -> Kept:
        """Take on a result. If there is no room for it, it comes back already dropped."""
        with self._lock:
            kept = Kept(self, value, size)
            self._kept_bytes += size
            heapq.heappush(self._cheapest_first, (worth, next(self._order), weakref.ref(kept)))
            self._drop_beyond_allowance()
            if step := self._step:
                step.has_offers = True
                step.most_kept = max(step.most_kept, self._kept_bytes)
                if step.interval:
                    step.interval.most_kept = max(step.interval.most_kept, self._kept_bytes)
            return kept

    def note_freed(self, size: int) -> None:
        with self._lock:
            self._kept_bytes -= size
            if self._step and (interval := self._step.interval):
                interval.least_kept = min(interval.least_kept, self._kept_bytes)
            if not self._kept_bytes:
                self._cheapest_first = []

    def _drop_beyond_allowance(self) -> bool:
        """Whether there was any to drop."""
        before = self._kept_bytes
        while self._cheapest_first and self._kept_bytes > self._allowance:
            if kept := heapq.heappop(self._cheapest_first)[-1]():
                kept.drop()
        return self._kept_bytes < before

    def _settle(self, step: _Step) -> None:
        """End an interval, make room for the next, and start that."""
        if self.device.type == "cpu" and isinstance(step.budget, int):
            self._allowance = step.budget  # Nothing counts the host's other tensors.
            return
        reading = self._end_interval(step)
        while True:
            self._allowance = self._allowance_at(reading, step) if reading else 0
            if not self._drop_beyond_allowance():
                break
            reading = memory.read(self.device)  # What was dropped may have left only holes.
        kept = self._kept_bytes
        step.interval = reading and _Interval(
            start=reading,
            others=reading.held - kept,
            kept_at_start=kept,
            least_kept=kept,
            most_kept=kept,
        )

    def _allowance_at(self, reading: memory.Reading, step: _Step) -> float:
        others = reading.held - self._kept_bytes
        if isinstance(step.budget, int):
            return step.baseline + _USABLE_BYTES * step.budget - others - step.rise
        limit = _USABLE_DEVICE * memory.capacity(self.device) - reading.stranded
        return limit - others - _RISES_TO_SPARE * step.rise

    def _end_interval(self, step: _Step) -> memory.Reading | None:
        reading = memory.read(self.device)
        interval = step.interval
        step.interval = None
        if reading and interval:
            least, most = interval.rise_until(reading)
            step.usage.least_rise = max(step.usage.least_rise, least)
            step.usage.most_rise = max(step.usage.most_rise, most)
            step.least_needed = max(step.least_needed, interval.others + least - step.baseline)
        return reading

    def _end(self, step: _Step) -> None:
        """What is left belongs to forwards whose backward may never come."""
        with self._lock:
            if self._step is not step:
                return
            self._end_interval(step)
            self._step = None
            self._allowance = 0
            self._drop_beyond_allowance()
            self._history.add(step.usage)
        log.info("activation_memory kept up to %s on %s", memory_text(step.most_kept), self.device)
        if isinstance(step.budget, int) and step.least_needed > step.budget:
            warn_once(
                f"activation_memory is {memory_text(step.budget)}, but this step needs at least "
                f"{memory_text(step.least_needed)}. It runs with as little as it can.",
                topic="activation memory",
            )


@functools.cache
def ledger_of(device: torch.device) -> Ledger:
    return Ledger(device)
