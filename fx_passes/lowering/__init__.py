"""Expands ATen operators into tensor expressions. Importing a module registers its rules.

`rules` holds the table and says how to write a rule, `graph` applies the table to a whole graph,
and `rounding` decides where half types are rounded. Each other module is one family of rules.
"""

import torch

from . import (  # noqa: F401
    activations,
    ascend_ops,
    decomposed,
    losses,
    movement,
    normalisation,
    pointwise,
    reductions,
)
from .rules import RULES, elementwise, exact

# What torch_npu's autocast traces in place of `_to_copy`.
_NPU_CASTS = (
    "_npu_dtype_cast",
    "_npu_dtype_cast_backward",
    "npu_dtype_cast",
    "npu_dtype_cast_backward",
)


def with_torch_npu() -> None:
    """Add rules for the operators that torch_npu traces in place of those that the user wrote."""
    exact(torch.ops.aten.native_batch_norm.default)(normalisation.native_batch_norm)
    for name in _NPU_CASTS:
        op = getattr(torch.ops.npu, name, None)
        # Later releases give the public pair a third argument, for types that torch lacks.
        if op is not None and len(op.default._schema.arguments) == 2:
            elementwise(op)(RULES[torch.ops.aten._to_copy])
