"""CPU references for the operators whose CPU kernel is missing, or differs from torch_npu's."""

from . import aten, attention, fused  # noqa: F401
