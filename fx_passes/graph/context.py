"""What a pass is given besides the graph, and where it records its decisions."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from ..._common.notices import Cause
from ..._torch_private import real_tensors
from ...kernels.ir.sizes import Shapes
from ...kernels.target import Target

# Set in `node.meta`, to the Reason why it runs in eager. Setting it keeps a node out of kernels.
EAGER_REASON = "ascend_eager_reason"
# Set in `node.meta`, to what a budget knows of its result. See `partition/reusable.py`.
REUSABLE = "ascend_reusable"


def leave_in_eager(node: Node, why: str, cause: Cause = Cause.BOOKKEEPING) -> Node:
    """Keep `node` out of every kernel. `explain` shows `why`."""
    node.meta[EAGER_REASON] = cause.because(why)
    return node


@dataclass(frozen=True)
class Options:
    """Those of `torch.compile(..., backend="ascend")`, once they have been checked."""

    disable: tuple[str, ...] = ()
    verify: str | None = None  # By device: "first" on an NPU, "off" on the CPU.
    tune: bool = True
    strict: bool = False
    cpu_ops: tuple[str, ...] = ()  # As "aten.sort", or "aten.sort.stable" for one overload.
    replay: bool = False
    dump_dir: str | None = None
    skip_padding: bool = False
    activation_memory: int | str | None = None  # Bytes, or "auto".


@dataclass(frozen=True)
class Rewrite:
    """One thing that a pass did, as `explain` lists it."""

    pass_name: str
    description: str


@dataclass(frozen=True)
class Constant:
    """A tensor known at compile time. It is kept on the CPU, so that it can be pickled."""

    data: torch.Tensor
    device: torch.device

    def __reduce__(self) -> tuple[object, ...]:
        """As bytes. A tensor's own way fails while tracing, and makes torch_npu print a warning."""
        data = self.data
        memory = data.untyped_storage()
        raw = ctypes.string_at(memory.data_ptr(), memory.nbytes())
        layout = tuple(data.shape), data.stride(), data.storage_offset()
        return _constant_from, (raw, data.dtype, self.device, *layout)


def _constant_from(raw: bytes, dtype: torch.dtype, device: torch.device, *layout: Any) -> Constant:
    with real_tensors():
        flat = torch.empty(len(raw) // dtype.itemsize, dtype=dtype, device="cpu")
        ctypes.memmove(flat.data_ptr(), raw, len(raw))
        return Constant(flat.as_strided(*layout), device)


def loaded(objects: dict[str, Any]) -> dict[str, Any]:
    """A copy of `objects`, with each `Constant` as a tensor on its device."""
    result = dict(objects)
    with real_tensors():
        for name, value in objects.items():
            if isinstance(value, Constant):
                result[name] = value.data.to(value.device)
    return result


@dataclass
class Context:
    """One for each graph and stage. Every pass of that stage is given the same."""

    phase: str  # "pre_autograd", "joint", "forward" or "backward".
    shapes: Shapes
    target_for: Callable[[torch.device], Target | str]  # A string says why there is none.
    attributes: dict[str, Any]  # What `get_attr` nodes name.
    options: Options = field(default_factory=Options)
    rewrites: list[Rewrite] = field(default_factory=list)
    pass_name: str = ""
    pieces: list[str] = field(default_factory=list)  # The attributes that the graph was cut into.

    # Before autograd:
    inputs: Sequence[object] = ()  # Those of the call that is being compiled.
    is_whole: bool = False  # Whether the graph is all of the function that the user compiled.
    live_rows: Any = None  # If `padding` has added inputs, what finds them for each batch.

    def record(self, description: str) -> None:
        self.rewrites.append(Rewrite(self.pass_name, description))

    def has_kernels(self, device: torch.device) -> bool:
        """Whether any kernel can be generated for the device."""
        return not isinstance(self.target_for(device), str)

    @property
    def place(self) -> str:
        """Where the compiler is, for the report of a bug."""
        return f"the {self.pass_name} pass" if self.pass_name else "code generation"
