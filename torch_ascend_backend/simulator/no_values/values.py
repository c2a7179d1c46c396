"""Which tensors are left unset, and the values that are made up in their place."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# In elements. `has_values` in `hccl/collectives.c` repeats the first two.
_MOST_FLOATS = 1 << 14
_MOST_BYTES = 1 << 24  # Of quantised weights. Wider integers always keep their values.
_MOST_BOOLEANS = 1 << 28  # Attention reads its mode from its mask, which is 16,384 squared here.
_MOST_STAND_INS = 1 << 23


def is_unset(tensor: Tensor, is_device: bool = False) -> bool:
    """Whether its values are never computed. On the device, its whole storage decides that.

    `is_device` is for a host view of device memory.
    """
    size = tensor.element_size()
    count = tensor.numel()
    if (is_device or tensor.device.type == "npu") and tensor.layout == torch.strided:
        count = tensor.untyped_storage().nbytes() // size
    if tensor.is_floating_point() or tensor.is_complex():
        return count > _MOST_FLOATS
    if tensor.dtype == torch.bool:
        return count > _MOST_BOOLEANS
    return size == 1 and count > _MOST_BYTES


def can_steer(tensor: Tensor) -> bool:
    """Whether it could be an index or a condition. uint8 is how torch_npu packs dropout's mask."""
    return not (tensor.is_floating_point() or tensor.dtype == torch.uint8 or is_unset(tensor))


def can_stand_in_for(tensors: Iterable[Tensor]) -> bool:
    return sum(tensor.numel() for tensor in tensors if is_unset(tensor)) <= _MOST_STAND_INS


def noise(count: int, signed: bool = False) -> Tensor:
    """The same at every call, so that a checkpointed layer routes its tokens alike both times."""
    random = torch.randn if signed else torch.rand
    with computing():
        generator = torch.Generator().manual_seed(0)
        return random(count, generator=generator, dtype=torch.float32, device="cpu")


def make_up(view: Tensor) -> None:
    """Fill a host view with values that are finite, or valid as indices."""
    if not view.is_floating_point():
        view.zero_()
    elif view.numel() == 1 or not all(view.stride()):
        view.fill_(1)
    else:  # Equal scores would send every token to the same expert.
        view.copy_((noise(view.numel()) + 0.5).view(view.shape))


class _Thread(threading.local):
    is_computing = False


thread = _Thread()


@contextmanager
def computing() -> Iterator[None]:
    """Surrounds the simulator's own work on stand-ins, of which nothing may be skipped."""
    before = thread.is_computing
    thread.is_computing = True
    try:
        yield
    finally:
        thread.is_computing = before
