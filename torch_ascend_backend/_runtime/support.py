"""What generated functions call. Above all the gate, which each tensor passes to reach a kernel."""

import torch
from torch import Tensor

from .._common.notices import Cause
from .._torch_private import dispatch_mode_count, empty_on_cpu, has_storage
from . import recordings
from .npu_device import has_private_format

Sizes = tuple[int, ...]
Device = torch.device
DType = torch.dtype
_USUAL_TYPES = (Tensor, torch.nn.Parameter)


class Unfit(Exception):
    """A tensor that no copy would suit to the kernel, whose operators then run in eager."""


def admit(
    x: Tensor, shape: Sizes, strides: Sizes, dtype: DType, device: Device, is_written: bool = False
) -> Tensor:
    """`x` or a copy of it: plain memory that holds its values exactly where tracing put them."""
    try:
        if (
            type(x) in _USUAL_TYPES
            and x.data_ptr()
            and x.stride() == strides
            and x.shape == shape
            and x.dtype is dtype
            and x.device == device
            and not x.is_neg()
            and (x.is_cpu or not has_private_format(x))
        ):
            return x
    except RuntimeError:  # It has no address.
        pass
    if obstacle := obstacle_to_kernels(x):
        raise Unfit(obstacle)
    if x.device.type != device.type or device.index not in (None, x.device.index):
        raise Unfit(f"is on {x.device}, not on {device}")
    is_lazy = not is_plain(x)  # Negated, or all zeros, by a flag.
    if x.shape == shape and x.dtype is dtype and not is_lazy and not _moves(x, strides):
        return x
    if is_written or _overlaps_itself(shape, strides):
        raise Unfit("is not laid out as it was traced")
    if is_lazy:
        x = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
    return as_traced(x, shape, strides, dtype)


def in_place_of(dead: Tensor, shape: Sizes, strides: Sizes) -> Tensor:
    """Memory for a result, from a CPU tensor that the graph has made and no longer needs."""
    if dispatch_mode_count():  # A mode may have kept it, as a selective checkpoint's does.
        return empty_on_cpu(shape, strides, dead.dtype)
    return dead.as_strided(shape, strides).detach()


def obstacle_to_kernels(x: Tensor) -> str | None:
    """Why only torch's own operators can read `x`."""
    if _is_wrapped(x):
        return "is batched, sparse or of a subclass"
    if x._is_zerotensor() or not x.numel():
        return None
    if not x.data_ptr():
        return "has no memory"
    return "is in a private format" if x.device.type == "npu" and has_private_format(x) else None


def is_plain(x: Tensor) -> bool:
    """Whether its memory holds its values."""
    return not (_is_wrapped(x) or x.is_neg() or x._is_zerotensor())


def note_unfit(error: Unfit, kernel: str, phase: str) -> None:
    reason = Cause.UNSUPPORTED.because(f"one of its tensors {error}, so it ran in eager")
    recordings.note_eager(kernel, phase, reason)


def with_strides(x: Tensor, shape: Sizes, strides: Sizes) -> Tensor:
    """`x`, laid out as tracing predicted. A copy only if some element would be elsewhere."""
    if x.shape != shape or _is_wrapped(x):
        return x  # Not what was traced at all, like torch_npu's packed dropout mask.
    if _moves(x, strides) or (x.device.type == "npu" and has_private_format(x)):
        return x if _overlaps_itself(shape, strides) else copied(x, strides, x.device)
    return x.as_strided(shape, strides).detach()  # Autograd forbids updating a returned view.


def _is_wrapped(x: Tensor) -> bool:
    if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return True
    return x.layout != torch.strided or x.is_nested or not has_storage(x)


def _moves(x: Tensor, strides: Sizes) -> bool:
    """Whether `strides` would put some element elsewhere."""
    dims = zip(x.shape, x.stride(), strides)
    return x.numel() > 0 and any(size > 1 and real != traced for size, real, traced in dims)


def _overlaps_itself(shape: Sizes, strides: Sizes) -> bool:
    """Whether two elements may share memory other than by broadcasting, as a window's do."""
    reach = 0
    for step, size in sorted(zip(strides, shape)):
        if step and size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def as_traced(x: Tensor, shape: Sizes, strides: Sizes, dtype: torch.dtype) -> Tensor:
    """`x` with the type, the shape and the strides that were traced."""
    if x.numel() != torch.Size(shape).numel():
        raise RuntimeError(
            f"ascend backend: an operator gave shape {tuple(x.shape)} where its fake kernel "
            f"promised {shape}. Correct its `register_fake`, or compile with "
            "options={'disable': ['fuse']}."
        )
    return with_strides(x.reshape(shape).to(dtype), shape, strides)


def copied(x: Tensor, strides: Sizes, device: Device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy with exactly these strides, which `clone` and `to` do not promise."""
    result = torch.empty_strided(x.shape, strides, dtype=dtype or x.dtype, device=device)
    distinct_elements(result, strides).copy_(distinct_elements(x, strides))
    return result


def span_of(x: Tensor) -> int:
    """How many elements lie from its first to its last."""
    if not x.numel():
        return 0
    return 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride()))


def distinct_elements(x: Tensor, strides: Sizes) -> Tensor:
    """`x` without the repeats that a stride of 0 makes, since those cannot be written to."""
    if all(strides):
        return x
    return x[tuple(slice(None) if step else slice(1) for step in strides)]
