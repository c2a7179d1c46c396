"""What a pass is given besides the graph, and where it records its decisions."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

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
