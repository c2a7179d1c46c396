"""Expands ATen operators into tensor expressions. Importing a module registers its rules."""

import torch

from . import activations, losses, movement, normalisation, own, pointwise, reductions  # noqa: F401
from .rules import RULES, elementwise, exact


def with_torch_npu() -> None:
    """For the operators that its tracing puts in place of those that the user wrote."""
    exact(torch.ops.aten.native_batch_norm.default)(normalisation.batch_norm_as_placed)
    for name in ("_npu_dtype_cast", "npu_dtype_cast"):  # Autocast's.
        for op in (getattr(torch.ops.npu, name + end, None) for end in ("", "_backward")):
            # Later releases give the public pair a third argument, for types that torch lacks.
            if op is not None and len(op.default._schema.arguments) == 2:
                elementwise(op)(RULES[torch.ops.aten._to_copy])
