"""What a pass is given besides the graph, and where it records its decisions."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ..._torch_private import real_tensors
from ...kernels.ir.sizes import Shapes
from ...kernels.target import Target

# Set in `node.meta`, to the Reason why it runs in eager. Setting it keeps a node out of kernels.
EAGER_REASON = "ascend_eager_reason"


@dataclass(frozen=True)
class Rewrite:
    pass_name: str
    description: str


@dataclass(frozen=True)
class Constant:
    """A tensor known at compile time. It is kept on the CPU, so that it can be pickled."""

    data: torch.Tensor
    device: torch.device

    def __reduce__(self) -> tuple[object, ...]:
        """As bytes. A tensor's own way fails while tracing, and makes torch_npu print a warning."""
        data, memory = self.data, self.data.untyped_storage()
        raw = ctypes.string_at(memory.data_ptr(), memory.nbytes())
        layout = tuple(data.shape), data.stride(), data.storage_offset()
        return _constant_from, (raw, data.dtype, layout, self.device)


def _constant_from(
    raw: bytes,
    dtype: torch.dtype,
    layout: tuple[tuple[int, ...], tuple[int, ...], int],
    device: torch.device,
) -> Constant:
    with real_tensors():
        flat = torch.empty(len(raw) // dtype.itemsize, dtype=dtype, device="cpu")
        ctypes.memmove(flat.data_ptr(), raw, len(raw))
        return Constant(flat.as_strided(*layout), device)


@dataclass
class Context:
    phase: str  # "pre_autograd", "joint", "forward" or "backward".
    shapes: Shapes
    target_for: Callable[[torch.device], Target | str]  # A string says why there is none.
    attributes: dict[str, Any]  # What `get_attr` nodes name.
    strict: bool = False
    cpu_ops: frozenset[str] = frozenset()
    activation_memory: int | str | None = None  # Bytes, or "auto".
    replay: bool = False  # Whether the graph is to be captured, and so cannot wait for a value.
    may_split: bool = False  # Whether the graph may be compiled as several.
    rewrites: list[Rewrite] = field(default_factory=list)
    pass_name: str = ""

    def record(self, description: str) -> None:
        self.rewrites.append(Rewrite(self.pass_name, description))
