"""How much more of the host's memory this process may take."""

import contextlib
import math
from pathlib import Path

_MEMINFO = Path("/proc/meminfo")
_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: the file of a container's limit, and the counts in the `memory.stat`
# beside it that the kernel cannot reclaim. The rest of the container's usage is cached files.
_CONTAINER_LIMITS = {
    "memory.max": ("anon", "shmem"),
    "memory/memory.limit_in_bytes": ("total_rss", "total_shmem"),
}


def available_bytes() -> float:
    """The less of what the machine has and what its container allows. Infinite if unknown."""
    return min(_available_on_machine(), _available_in_container())


def _available_on_machine() -> float:
    return 1024 * _counts_in(_MEMINFO).get("MemAvailable:", math.inf)


def _available_in_container() -> float:
    for name, unreclaimable in _CONTAINER_LIMITS.items():
        limit_file = _CGROUP / name
        with contextlib.suppress(OSError, ValueError):  # With no limit, the file holds "max".
            limit = int(limit_file.read_text())
            counts = _counts_in(limit_file.with_name("memory.stat"))
            return limit - sum(counts.get(key, 0) for key in unreclaimable)
    return math.inf


def _counts_in(file: Path) -> dict[str, int]:
    """From lines that start with a name and a number. Some sandboxes lack these files."""
    try:
        lines = file.read_text().splitlines()
    except OSError:
        return {}
    return {name: int(count) for name, count, *_ in map(str.split, lines)}
