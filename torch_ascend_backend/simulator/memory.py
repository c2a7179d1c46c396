"""Simulated device memory is host memory, so CPU operators can work on it in place."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_storage_at = torch._C._construct_storage_from_data_pointer


@contextmanager
def plain_cpu() -> Iterator[None]:
    """Hide work from the script's autograd, autocast, default device and dispatch modes."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch.no_grad(),
    ):
        yield


def is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type == "npu"


def host_view(tensor: Tensor) -> Tensor:
    """A CPU tensor over the same bytes. Like a captured kernel, it does not keep them alive."""
    if not is_on_device(tensor):
        return tensor
    with plain_cpu():
        view = torch.empty(0, dtype=tensor.dtype, device=_CPU)
        if tensor.numel() == 0:
            return view.new_empty(tensor.shape)
        storage = tensor.untyped_storage()
        shared = _storage_at(storage.data_ptr(), _CPU, storage.nbytes())
        view.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(view, tensor.is_conj())
        torch._C._set_neg(view, tensor.is_neg())
        view.requires_grad = tensor.requires_grad  # some operators skip gradients by this
        return view


def tensors_in(value: object) -> list[Tensor]:
    """The tensors in nested lists and tuples."""
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def footprint(tensors: Iterable[Tensor]) -> int:
    """Bytes of device memory touched, counting a repeated or broadcast operand once."""
    distinct = {
        (tensor.data_ptr(), tensor.shape, tensor.stride()): tensor
        for tensor in tensors
        if is_on_device(tensor)
    }
    return sum(map(_bytes_touched, distinct.values()))


def _bytes_touched(tensor: Tensor) -> int:
    axes = zip(tensor.shape, tensor.stride())
    return tensor.itemsize * math.prod(size if stride else min(size, 1) for size, stride in axes)
