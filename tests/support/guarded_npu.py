"""A target that runs the kernels of CPU tensors on the NPU, between guard cells."""

from dataclasses import dataclass

import torch

from torch_ascend_backend.kernels.ascend.chips import Chip, find_chip
from torch_ascend_backend.kernels.ascend.target import NpuTarget, programs_for

CHIP = find_chip("Ascend910B2")
# So few cores and so little buffer that small tensors take several tiles, and loop.
SMALL_CHIP = Chip(CHIP.name, cores=3, buffer_bytes=24_576)

_GUARD = torch.full((4096,), 255, dtype=torch.uint8)  # As floats, NaN.
launched = []  # Every program, in order.


@dataclass(frozen=True)
class GuardedNpu(NpuTarget):
    def load(self, kernels):
        pairs = zip(kernels, super().load(kernels))
        return [self._guarded(kernel, launch) for kernel, launch in pairs]

    def run(self, kernel, *arguments):
        self.load([kernel])[0](*arguments)

    def _guarded(self, kernel, launch):
        def guarded(*arguments):
            tensors, numbers = arguments[: len(kernel.buffers)], arguments[len(kernel.buffers) :]
            storages = [
                torch.empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in tensors
            ]
            copies = [torch.cat([_GUARD, storage, _GUARD]).to("npu") for storage in storages]
            launch(*map(_pointer_into, copies, tensors), *numbers)
            launched.extend(programs_for(kernel, numbers[: len(kernel.sizes)], self.chip))
            for buffer, storage, copy in zip(kernel.buffers, storages, copies):
                before, inside, after = copy.cpu().split([len(_GUARD), len(storage), len(_GUARD)])
                assert before.equal(_GUARD) and after.equal(_GUARD), f"{buffer.name} was overrun"
                if buffer in kernel.written():
                    storage.copy_(inside)
                else:
                    assert inside.equal(storage), f"{buffer.name} was overwritten"

        return guarded


def _pointer_into(copy, tensor):
    return copy[len(_GUARD) :].view(tensor.dtype)[tensor.storage_offset() :]
