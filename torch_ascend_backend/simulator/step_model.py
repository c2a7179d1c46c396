"""The model of a step's time. It is arithmetic on published rates, and no measurement.

An operator takes the longer of its arithmetic and its memory traffic, plus a fixed cost for each
launch. The host issues launches while the device works, so a step takes the longer of the two.
On a 910B2, a product of two 4096 x 4096 bf16 matrices has 458 us of arithmetic and 95 us of
traffic, and so takes 458 + 5 us. Communication and Python's own time are left out.
"""

import functools
import math
import operator
from dataclasses import dataclass, replace
from typing import Literal

from ..kernels.ascend.chips import Rates, find_chip
from . import session

Kind = Literal["matmul", "attention", "generated", "other"]


@dataclass(frozen=True)
class Work:
    """The arithmetic of one operator. Only that of the matrix units is counted."""

    kind: Kind = "other"
    flops: int = 0
    is_fp32: bool = False
    is_recomputed: bool = False  # A checkpoint repeats it, during the backward pass.


@dataclass
class Cost:
    """What some operators add up to. Times are modelled, and NaN on a chip with no rates."""

    bytes_read: int = 0
    bytes_written: int = 0
    flops: int = 0
    matmul_seconds: float = 0.0
    attention_seconds: float = 0.0
    generated_seconds: float = 0.0
    other_seconds: float = 0.0
    launch_seconds: float = 0.0  # The device's fixed costs.
    host_seconds: float = 0.0
    recomputed_seconds: float = 0.0  # A part of the matmuls' and attention's.

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.sub, vars(self).values(), vars(other).values()))

    @property
    def bytes_moved(self) -> int:
        return self.bytes_read + self.bytes_written

    @property
    def idle_seconds(self) -> float:
        """How long the device waits for the host."""
        return self.seconds() - sum(self.device_seconds().values())

    def device_seconds(self) -> dict[str, float]:
        """Where the device's time goes."""
        return {
            "matmul": self.matmul_seconds,
            "attention": self.attention_seconds,
            "generated": self.generated_seconds,
            "other": self.other_seconds,
            "launch": self.launch_seconds,
        }

    def seconds(self, generated_bandwidth: float = 1.0) -> float:
        """The step's time, if generated kernels reach that share of the modelled bandwidth."""
        slowdown = self.generated_seconds * (1 / generated_bandwidth - 1)
        return max(sum(self.device_seconds().values()) + slowdown, self.host_seconds)


def cost_of(work: Work, launches: int, bytes_read: int, bytes_written: int) -> Cost:
    """The cost of one operator, which may have made several launches."""
    rates = _rates()
    if work.kind == "attention":
        flop_rate = rates.attention
    else:
        flop_rate = rates.fp32_matmul if work.is_fp32 else rates.half_matmul
    busy = max(work.flops / flop_rate, (bytes_read + bytes_written) / rates.bandwidth)
    on_device = rates.matmul_launch if work.flops else rates.other_launch
    on_host = rates.host_triton_launch if work.kind == "generated" else rates.host_launch
    return Cost(
        bytes_read,
        bytes_written,
        work.flops,
        launch_seconds=launches * on_device,
        host_seconds=launches * on_host,
        recomputed_seconds=busy if work.is_recomputed else 0.0,
        **{f"{work.kind}_seconds": busy},
    )


def cost_of_replay(captured: Cost) -> Cost:
    """The device does all the captured work, but the host issues one launch."""
    return replace(captured, host_seconds=_rates().host_launch)


@functools.cache
def _rates() -> Rates:
    chip = find_chip(session.soc())
    if chip and chip.rates:
        return chip.rates
    return Rates(math.nan, math.nan, math.nan, math.nan)
