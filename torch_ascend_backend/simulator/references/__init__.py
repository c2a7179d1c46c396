"""CPU references for the operators whose CPU kernel is missing, or differs from torch_npu's."""

from __future__ import annotations

from torch._ops import OpOverload

from torch_ascend_backend.simulator.references import (  # noqa: F401
    aten,
    attention,
    dropout,
    fused,
    grouped,
    losses,
)
from torch_ascend_backend.simulator.references.table import REFERENCES, Reference


def find(op: OpOverload) -> Reference | None:
    return REFERENCES.get(op.name())
