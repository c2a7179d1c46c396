"""What the runtime asks of torch_npu. Nothing here is called unless a tensor is on an NPU."""

import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.ascend import stacks

# NCHW, NHWC, ND, NDHWC, NCDHW, NC and NCL only label plain memory. Every other format tiles it.
_PLAIN_FORMATS = frozenset({0, 1, 2, 27, 30, 35, 47})
_ALWAYS_SPARE = 2 << 20  # The allocator asks the device for no less at a time.


def module() -> Any:
    return torch.npu  # type: ignore[attr-defined]


def is_capturing(device: torch.device) -> bool:
    if device.type != "npu":
        return False
    with module().device(device):
        return module().is_current_stream_capturing()


def has_private_format(*tensors: Tensor) -> bool:
    """Whether any is laid out as only CANN understands, such as FRACTAL_NZ. Strides do not say."""
    return not _PLAIN_FORMATS.issuperset(map(torch.ops.npu.get_npu_format.default, tensors))


def is_out_of_memory(error: Exception) -> bool:
    # Older releases of torch_npu raise a plain RuntimeError, as torch's CPU allocator does. Only
    # its words tell, until both raise OutOfMemoryError.
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or any(words in str(error) for words in ("out of memory", "can't allocate"))


def spare_bytes(device: torch.device) -> float:
    """How much a trial may allocate now, and hardly raise the peak that the job has by itself."""
    if device.type != "npu":
        return math.inf
    held = module().memory_allocated(device)
    peak = module().max_memory_allocated(device)
    return max(peak - held, held / 20, _ALWAYS_SPARE)


def microseconds(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The time of one call as the device sees it, which includes waiting for the host."""
    npu = module()
    with npu.device(device):
        start = npu.Event(enable_timing=True)
        end = npu.Event(enable_timing=True)
        npu.current_stream().synchronize()
        start.record()
        for _ in range(repeats):
            run()
        end.record()
        end.synchronize()
        return 1000 * start.elapsed_time(end) / repeats


@functools.cache
def installation() -> tuple[str | None, ...]:
    """Changes when the software that decides an operator's speed does."""
    torch_npu = sys.modules["torch_npu"]
    triton = stacks.installed("triton-ascend")
    cann = os.path.realpath(os.environ.get("ASCEND_HOME_PATH", "/"))  # Its version is in its path.
    return str(torch.__version__), torch_npu.__version__, torch_npu.__file__, triton, cann
