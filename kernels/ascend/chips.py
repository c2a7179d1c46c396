"""The Ascend chips that generated kernels run on: their cores, buffers, memory and rates.

This is the one description of the hardware. The fuser's costs, the tiling, tuning, the measure of
a kernel and the model of a step all take their figures from here.
"""

import math
import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Rates:
    """How fast a chip is said to be. This project has measured none of it."""

    half_matmul: float  # FLOP/s.
    fp32_matmul: float
    attention: float
    bandwidth: float  # Bytes a second.
    matmul_launch: float = 5e-6  # Seconds on the device, from Huawei's msmodeling.
    other_launch: float = 2e-6
    host_launch: float = 12e-6  # Seconds on the host, from triton-ascend's issue 1675.
    host_triton_launch: float = 24e-6


def _scaled_rates(bf16_peak: float, fp32_peak: float, usable_tibibytes: float) -> Rates:
    """From peaks in TFLOP/s, of which a chip is taken to reach the same shares as a 910B2.

    That chip's large square products are published at 300 TFLOP/s, and 80 in fp32. Its attention's
    120 is fitted to the throughputs that MindSpeed-LLM gives for Qwen2-1.5B at 4K and 32K tokens.
    """
    return Rates(
        half_matmul=300e12 * bf16_peak / 353.9,
        fp32_matmul=80e12 * fp32_peak / 99.5,
        attention=120e12 * bf16_peak / 353.9,
        bandwidth=usable_tibibytes * 2**40,
    )


# The peaks, bandwidths and usable shares of msmodeling's `tensor_cast/device.py`. It names
# products, which are matched to chips here by their cores and memory.
_RATES = {
    "910B2 910B2C 910_9382 910_9392": _scaled_rates(353.9, 99.5, 0.6 * 1.6),
    "910B3": _scaled_rates(294.9, 83, 0.6 * 1.6),
    "910B4": _scaled_rates(245.8, 75, 0.6 * 0.8),
    "910B4-1 910_9362": _scaled_rates(245.8, 75, 0.6 * 1.6),
    "950PR_957b 950PR_957c": _scaled_rates(378, 189, 0.8 * 1.4),
    "950PR_958b": _scaled_rates(432, 216, 0.8 * 1.4),
    "950PR_9589": _scaled_rates(432, 216, 0.8 * 1.6),
    "950DT_9571 950DT_9572": _scaled_rates(378, 189, 0.8 * 4.0),
    "950DT_9582": _scaled_rates(432, 216, 0.8 * 4.0),
}

# The 910B2's, for the models that give one answer for every chip.
TYPICAL_RATES = _RATES["910B2 910B2C 910_9382 910_9392"]
# Cycles a second. It follows from that chip's peak: 24 cube cores, each of 8,192 FLOP a cycle.
TYPICAL_CLOCK = 1.8e9
LOWEST_BANDWIDTH = min(rates.bandwidth for rates in _RATES.values())


def _launch_bytes(rates: Rates) -> int:
    """The traffic that the fuser trades for one launch: twice the launch's time on the device."""
    exact = 2 * rates.other_launch * rates.bandwidth
    return 2 ** round(math.log2(exact))  # So that a small revision of a rate changes no kernel.


LAUNCH_BYTES = _launch_bytes(TYPICAL_RATES)


@dataclass(frozen=True)
class Chip:
    name: str
    cores: int  # Vector cores; cube cores run only matmul, which stays torch_npu's.
    buffer_bytes: int  # The Unified Buffer of one core, in which a kernel's tiles live.

    @property
    def is_950(self) -> bool:
        return self.name.startswith(("Ascend950", "Ascend910_95"))

    @property
    def rates(self) -> Rates | None:
        """None if they are not published."""
        model = self.name.removeprefix("Ascend")
        return next((rates for models, rates in _RATES.items() if model in models.split()), None)


BUFFER_BYTES_OF_910 = 196_608
_BUFFER_BYTES_OF_950 = 253_952

# Whole names, because a prefix misleads: plain "Ascend910B" is the first generation.
_CORES_OF_910 = {
    "Ascend910B1": 48,
    "Ascend910B2": 48,
    "Ascend910B2C": 48,
    "Ascend910B3": 40,
    "Ascend910B4": 40,
    "Ascend910B4-1": 40,
    "Ascend910_9362": 40,
    "Ascend910_9363": 40,
    "Ascend910_9372": 40,
    "Ascend910_9381": 48,
    "Ascend910_9382": 48,
    "Ascend910_9391": 48,
    "Ascend910_9392": 48,
}
# A 950's name ends in a series and a variant. Early runtimes call it Ascend910_95xx.
_NAME_OF_950 = re.compile(r"Ascend(?:950PR|950DT|910)_(95[0789A])([0-9a-z])x?")
# By series, or by series and variant.
_CORES_OF_950 = {"957": 56, "958": 64, "959": 72, "95A": 72, "950x": 16, "950y": 16, "950z": 8}


def find_chip(soc_name: str) -> Chip | None:
    """The chip of that SoC name, or None if it is older or unknown."""
    if soc_name in _CORES_OF_910:
        return Chip(soc_name, _CORES_OF_910[soc_name], BUFFER_BYTES_OF_910)
    found = _NAME_OF_950.fullmatch(soc_name)
    if found is None:
        return None
    series, variant = found.groups()
    cores = _CORES_OF_950.get(series) or _CORES_OF_950.get(series + variant)
    return Chip(soc_name, cores, _BUFFER_BYTES_OF_950) if cores else None


# The chips whose memory is not 64 GiB, from the platform files of CANN's runtime (hicann/runtime).
_GIBIBYTES = {
    16: "950DT_950y",
    24: "950DT_950x 950PR_950z",
    32: "910A 910B 910ProA 910ProB 910PremiumA 910B4 910_9363",
    56: "950DT_9578 950DT_9588",
    84: "950DT_9574 950DT_9577 950DT_9584 950DT_9587 950PR_957c",
    96: "950DT_9572 950DT_9575 950DT_9582 950DT_9582x 950DT_9585 950DT_9592 950DT_9595 "
    "950DT_95A2 950PR_957d",
    112: "950PR_957b 950PR_957bx 950PR_958b",
    126: "950DT_9573 950DT_9583",
    128: "950PR_9579 950PR_9589 950PR_9599",
    144: "950DT_9571 950DT_9581 950DT_9581x 950DT_9591 950DT_95A1",
}


def memory_bytes(soc_name: str) -> int:
    """The size of a chip's memory. It goes by name, so that it knows the older chips too."""
    model = soc_name.removeprefix("Ascend")
    sizes = (size for size, models in _GIBIBYTES.items() if model in models.split())
    return next(sizes, 64) << 30
