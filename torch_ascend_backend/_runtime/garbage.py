"""Frees the device memory that Dynamo's garbage holds.

Tracing leaves reference cycles, and they hold the real inputs of the frame. After a graph break
those may be a model's logits. Dynamo collects only young objects, and Python may not get to the old
ones for many steps. This can go when Dynamo breaks its own cycles.
"""

import gc
import sys

from . import npu_device

_WORTH_COLLECTING = 2**28  # Bytes in use. A full collection takes a good part of a second.
_is_due = False


def note_tracing() -> None:
    """While the frame's inputs are alive."""
    global _is_due
    if "torch_npu" in sys.modules and npu_device.module().is_initialized():
        _is_due |= npu_device.module().memory_allocated() >= _WORTH_COLLECTING


def collect_if_due() -> None:
    """Before a backward, so that one collection serves all the graphs of a step."""
    global _is_due
    if _is_due:
        _is_due = False
        gc.collect()
