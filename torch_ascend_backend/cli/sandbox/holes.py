"""Frees the disk under large runs of zeros, as soon as they are written to scratch.

A run without values saves weights that were never set. A checkpoint of 100 GB then takes no room.
"""

import ctypes
import os

from .linux import LARGE_WRITE, SystemCall
from .overlay import Overlay

WRITES = ("write", "writev")
_PUNCH_HOLE_AND_KEEP_SIZE = 0x2 | 0x1
_ZEROS = bytes(LARGE_WRITE)


def dig(overlay: Overlay, write: SystemCall, size: int) -> None:
    """After a write of that size has returned."""
    process = f"/proc/{write.thread}"
    descriptor = write.integer(0)
    path = os.readlink(f"{process}/fd/{descriptor}")
    if size < LARGE_WRITE or not (overlay.is_scratch(path) and os.path.isfile(path)):
        return
    with open(f"{process}/fdinfo/{descriptor}") as information:
        end = int(information.readline().removeprefix("pos:"))
    fallocate = ctypes.CDLL(None).fallocate
    with open(path, "r+b", buffering=0) as file:
        for start in range(end - size, end - LARGE_WRITE + 1, LARGE_WRITE):
            if os.pread(file.fileno(), LARGE_WRITE, start) == _ZEROS:
                region = map(ctypes.c_long, (start, LARGE_WRITE))
                fallocate(file.fileno(), _PUNCH_HOLE_AND_KEEP_SIZE, *region)
