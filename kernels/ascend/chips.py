"""The Ascend chips that generated kernels run on."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    cores: int  # Vector cores; cube cores run only matmul, which stays torch_npu's.
    buffer_bytes: int  # The Unified Buffer of one core, in which a kernel's tiles live.

    @property
    def is_950(self) -> bool:
        return self.name.startswith(("Ascend950", "Ascend910_95"))


# Whole names, because a prefix misleads: plain "Ascend910B" is the first generation.
_910 = {48: "B1 B2 B2C _9381 _9382 _9391 _9392", 40: "B3 B4 B4-1 _9362 _9363 _9372"}
_910_CORES = {f"Ascend910{model}": cores for cores, own in _910.items() for model in own.split()}
# A 950's name ends in a series and a variant. Early runtimes call it Ascend910_95xx.
_950 = re.compile(r"Ascend(?:950PR|950DT|910)_(95[0789A])([0-9a-z])x?")
_950_CORES = {"957": 56, "958": 64, "959": 72, "95A": 72, "950x": 16, "950y": 16, "950z": 8}


def find_chip(soc_name: str) -> Chip | None:
    """The chip of that SoC name, or None if it is older or unknown."""
    if found := _950.fullmatch(soc_name):
        cores = _950_CORES.get(found[1]) or _950_CORES.get(found[1] + found[2])
        return Chip(soc_name, cores, 253_952) if cores else None
    return Chip(soc_name, _910_CORES[soc_name], 196_608) if soc_name in _910_CORES else None
