"""Holds the cache to its size limit, by dropping the entries that were used least recently.

An entry's modification time is that of its last use. To add up a large cache takes a while, so a
process does it at its first write, and again whenever it has written a tenth of the limit. Each
time it leaves that tenth free.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .notices import warn_once

_VARIABLE = "TORCH_ASCEND_CACHE_LIMIT_MB"
_DEFAULT_MB = 2048
# Only what is built again by itself: not the simulator's wheels, nor evidence for a bug report.
_KINDS = ("c", "flags", "graphs", "tuning", "verdicts")
_KEY = re.compile("[0-9a-f]{40}")
_HEADROOM = 0.1
_IN_USE_SECONDS = 10  # A process that has just found a library must still be able to load it.
_BLOCK_BYTES = 4096

_headroom_left: dict[Path, int] = {}  # By cache folder.


class _Entry(NamedTuple):
    used_at: float
    size: int
    path: Path


def note_use(path: Path) -> None:
    with contextlib.suppress(OSError):  # The cache may be read-only.
        os.utime(path)


def make_room(root: Path, size: int) -> None:
    """Call it before an entry of `size` bytes is written under `root`."""
    size = _on_disk(size)
    left = _headroom_left.get(root, 0) - size
    if left < 0 and (limit := _limit()) is not None:
        left = int(_HEADROOM * limit)
        _shrink(root, limit - left - size)
    _headroom_left[root] = left


def _limit() -> int | None:
    """In bytes. None if it was set to something that we cannot read, since it may mean more."""
    text = os.environ.get(_VARIABLE, "").strip() or str(_DEFAULT_MB)
    if text.isdecimal() and int(text) > 0:
        return int(text) << 20
    warn_once(
        f"{_VARIABLE} is {text!r}, so the cache has no size limit. "
        "Set it to a whole number of megabytes, such as 2048."
    )
    return None


def _shrink(root: Path, size: int) -> None:
    entries = sorted(_entries(root))
    excess = sum(entry.size for entry in entries) - size
    in_use_since = time.time() - _IN_USE_SECONDS
    for entry in entries:
        if excess <= 0:
            return
        with contextlib.suppress(OSError):
            if entry.path.stat().st_mtime > in_use_since:  # It may have been used since the scan.
                continue
            entry.path.unlink()
        excess -= entry.size


def _entries(root: Path) -> Iterator[_Entry]:
    """Only files that are named as we name them, in case the folder holds anything else."""
    for kind in _KINDS:
        try:
            names = os.listdir(root / kind)
        except OSError:
            continue
        for name in filter(_KEY.fullmatch, names):
            path = root / kind / name
            try:
                status = path.lstat()
            except OSError:  # Another process has dropped it.
                continue
            if stat.S_ISREG(status.st_mode):
                yield _Entry(status.st_mtime, _on_disk(status.st_size), path)


def _on_disk(size: int) -> int:
    return (size // _BLOCK_BYTES + 1) * _BLOCK_BYTES
