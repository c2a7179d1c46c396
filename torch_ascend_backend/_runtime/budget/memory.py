"""Reads how much of a device's memory is in use. No counter is reset: they are the user's."""

import os
import resource
from pathlib import Path
from typing import NamedTuple

import torch

from ..._common import host_memory


class Reading(NamedTuple):
    """In bytes."""

    held: int
    peak: int
    ever_allocated: int | None  # The sum of all allocations so far, freed or not.
    stranded: int  # Free, but in pieces between tensors, and so of no use to a large one.


def read(device: torch.device) -> Reading | None:
    """None if its allocator keeps no count."""
    try:
        return _read_host() if device.type == "cpu" else _read_accelerator(device)
    except (AttributeError, KeyError, OSError, RuntimeError):
        return None


def _read_accelerator(device: torch.device) -> Reading:
    counts = torch.get_device_module(device).memory_stats_as_nested_dict(device)
    allocated = counts["allocated_bytes"]["all"]
    stranded = counts["inactive_split_bytes"]["all"]["current"]
    return Reading(allocated["current"], allocated["peak"], allocated["allocated"], stranded)


def _read_host() -> Reading:
    held = _resident_bytes()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Reading(held, max(peak, held), None, 0)


def _resident_bytes() -> int:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def capacity(device: torch.device) -> float:
    """The most that this process could hold, beside what others hold now."""
    if device.type == "cpu":
        return host_memory.available_bytes() + _resident_bytes()
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    reserved = module.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"]
    has_fraction = hasattr(module, "get_per_process_memory_fraction")
    fraction = module.get_per_process_memory_fraction(device) if has_fraction else 1
    return min(free + reserved, fraction * total)
