"""How the benchmark takes its timings."""

from __future__ import annotations

import contextlib
import ctypes
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_ascend_backend.kernels.host.target import HostTarget
from torch_ascend_backend.kernels.ir import Kernel

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_SHORTEST_SAMPLE = 0.01  # Seconds. Quicker steps are repeated within a sample.
_FEWEST_ROUNDS = 5


@dataclass(frozen=True)
class Timing:
    median_ms: float
    spread: float  # The interquartile range, as a share of the median.


def keep_freed_memory() -> None:
    """Otherwise a step's time depends on whose turn it was to fault pages in."""
    with contextlib.suppress(AttributeError):  # Not glibc.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def interleaved(
    steps: dict[str, Callable[[], Any]], seconds: float, wait: Callable[[], None] = lambda: None
) -> dict[str, Timing]:
    """Time each step in rounds of shuffled order, so that drift and cache state favour none."""

    def sample(step: Callable[[], Any], repeats: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            step()
        wait()
        return (time.perf_counter() - start) / repeats

    quickest = min(sample(step, 1) for step in steps.values())
    repeats = max(1, round(_SHORTEST_SAMPLE / quickest))
    order = list(steps)
    rng = random.Random(0)
    samples: dict[str, list[float]] = {name: [] for name in steps}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(samples[order[0]]) < _FEWEST_ROUNDS:
        rng.shuffle(order)
        for name in order:
            samples[name].append(sample(steps[name], repeats))
    return {name: _timing_of(times) for name, times in samples.items()}


def _timing_of(seconds: list[float]) -> Timing:
    lower, median, upper = statistics.quantiles(seconds, n=4)
    return Timing(1e3 * median, (upper - lower) / median)


def memory_bandwidth() -> float:
    """Bytes a second that `torch.add` moves through tensors far larger than the caches."""
    a, b, out = (torch.ones(1 << 25) for _ in range(3))
    timing = interleaved({"add": lambda: torch.add(a, b, out=out)}, seconds=1)["add"]
    return 3 * out.nbytes / (timing.median_ms / 1e3)


@dataclass(frozen=True, eq=False)
class TimedHost(HostTarget):
    """Notes the bytes and the seconds of every launch."""

    launches: dict[str, list[tuple[int, float]]] = field(default_factory=lambda: defaultdict(list))

    def load(self, kernels: Sequence[Kernel]) -> list[Any]:
        return [self._timed(*pair) for pair in zip(kernels, super().load(kernels))]

    def _timed(self, kernel: Kernel, launcher: Any) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            start = time.perf_counter()
            launcher(*arguments)
            seconds = time.perf_counter() - start
            moved = sum(tensor.nbytes for tensor in arguments[: len(kernel.buffers)])
            self.launches[kernel.name.rpartition("_")[0]].append((moved, seconds))

        return launch
