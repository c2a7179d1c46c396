"""Runs the operators that a kernel replaces on the host, where they take no device memory."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._codegen.program import KernelPlan
from ..._common import host_memory
from ..._torch_private import TorchDispatchMode, tree_leaves, tree_map, tree_map_only
from ..support import copied, distinct_elements, span_of

Function = Callable[..., Sequence[Tensor]]
Arguments = Sequence[object]

HALVES = (torch.float16, torch.bfloat16)
CASTS = ("aten._to_copy", "npu._npu_dtype_cast", "npu.npu_dtype_cast", "prims.convert_element_type")
# A kernel may round their operands, as eager does. No nudge of the inputs shows what that does.
_DIFFERENCES = (torch.ops.aten.sub, torch.ops.aten.rsub, torch.ops.aten.add)
_CPU = torch.device("cpu")
# Copies of the largest operand, in fp32, that the operators may hold at once.
_TEMPORARIES = 5
_MOST_SIGNS = 65521  # A prime, so that repeating them makes no two rows alike.


def moved(x: Tensor, device: torch.device = _CPU) -> Tensor:
    """A copy with the same strides. Its memory crosses as it lies, which needs no launch."""
    flat = x.detach().as_strided([span_of(x)], [1]).to(device, copy=True)
    return flat.as_strided(x.shape, x.stride())


def require_room_for(tensors: Sequence[Tensor]) -> None:
    """Raise MemoryError unless the host can hold their copies in fp32, with temporaries."""
    sizes = [4 * distinct_elements(x, x.stride()).numel() for x in tensors]
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)  # They all check at the same time.
    needed = 2 * sum(sizes) + _TEMPORARIES * max(sizes, default=0)
    if needed > host_memory.available_bytes() / ranks:
        raise MemoryError("the host is out of memory")


class Reference:
    """The original operators on host copies of a call's arguments, computed as kernels compute."""

    def __init__(self, original: Function, plan: KernelPlan, args: Sequence[object]) -> None:
        self._original = original
        self._plan = plan
        self._args = args
        self.roundings = 0  # How many casts to a half type the last run met.

    def run(self, nudge: float = 0, seed: int = 0, unrounded: Collection[int] = ()) -> list[Tensor]:
        """The results, then the updated arguments.

        `nudge` moves each operand up or down by that fraction, which shows how much rounding could
        change the results. `unrounded` numbers the casts to leave out.
        """
        generator = torch.Generator().manual_seed(seed)
        shake = partial(_nudged, step=nudge, generator=generator)
        updated = self._plan.updated
        # Even with no nudge, what is updated must be a copy.
        args = [shake(x) if nudge or n in updated else x for n, x in enumerate(self._args)]
        mode = _InFloat32(self._plan.device, unrounded, shake if nudge else None)
        with torch.autocast("cpu", enabled=False), mode:
            results = self._original(*args)
        self.roundings = mode.roundings
        return [*results, *tree_leaves([args[position] for position in updated])]


def _nudged(x: object, step: float, generator: torch.Generator) -> object:
    """A copy in fp32, with each element larger or smaller by the fraction `step`."""
    if not isinstance(x, Tensor):
        return x
    wide = copied(x, x.stride(), _CPU, torch.float32 if x.dtype in HALVES else x.dtype)
    elements = distinct_elements(wide, x.stride())
    if step and x.is_floating_point() and (count := elements.numel()):
        bits = torch.randint(2, [min(count, _MOST_SIGNS)], generator=generator, device=_CPU)
        signs = bits * 2 - 1
        factors = (1 + step * signs.float()).repeat(math.ceil(count / len(signs)))
        elements.mul_(factors[:count].view(elements.shape))
    return wide


class _InFloat32(TorchDispatchMode):
    """Half types are rounded to only where the graph casts to them."""

    def __init__(self, device: torch.device, unrounded: Collection[int], shake: Any) -> None:
        super().__init__()
        self._device = device
        self._unrounded = unrounded
        self._shake = shake
        self.roundings = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> object:
        dtype = next((x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.dtype)), None)
        args, kwargs = tree_map(_widened_on_host, (args, kwargs or {}))
        if self._shake and func.overloadpacket in _DIFFERENCES:
            args = tree_map(self._shake, args)
        source = args[0] if args else None
        if str(func.overloadpacket) in CASTS and dtype and isinstance(source, Tensor):
            return self._cast(source, dtype)
        if func is torch.ops.aten._softmax.default or func is torch.ops.aten._log_softmax.default:
            args = (*args[:2], False)  # `half_to_float`, which now has no half to start from.
        try:
            return func(*args, **kwargs or {})
        except NotImplementedError:  # Only the device has it.
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(self._device), (args, kwargs))
            return tree_map(_widened_on_host, func(*args, **kwargs or {}))

    def _cast(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype not in HALVES:
            return source.to(dtype, copy=True)
        is_skipped = self.roundings in self._unrounded
        self.roundings += 1
        return source.to(torch.float32 if is_skipped else dtype, copy=True).float()


def _widened_on_host(value: object) -> object:
    if isinstance(value, Tensor):
        on_host = value if value.is_cpu else moved(value)
        is_half = on_host.dtype in HALVES
        return copied(on_host, on_host.stride(), _CPU, torch.float32) if is_half else on_host
    if isinstance(value, torch.device):
        return _CPU
    return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value
