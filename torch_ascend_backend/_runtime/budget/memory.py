"""Reads how much of a device's memory is in use. No counter is reset: they are the user's."""

import contextlib
import math
import os
import resource
from pathlib import Path
from typing import NamedTuple

import torch

# A container's limit, under each version of cgroups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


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
        kibibytes = Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0]
        return min(int(kibibytes) * 1024, _free_in_container()) + _resident_bytes()
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    reserved = module.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"]
    has_fraction = hasattr(module, "get_per_process_memory_fraction")
    fraction = module.get_per_process_memory_fraction(device) if has_fraction else 1
    return min(free + reserved, fraction * total)


def _free_in_container() -> float:
    """All of its processes count, but not the files that it has cached."""
    for limit in map(Path, _LIMITS):
        with contextlib.suppress(OSError, ValueError):  # With no limit, it holds "max".
            counts = dict(map(str.split, limit.with_name("memory.stat").read_text().splitlines()))
            return int(limit.read_text()) - int(counts.get("anon") or counts.get("total_rss", "0"))
    return math.inf
