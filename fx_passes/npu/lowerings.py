"""Operators that tracing puts in a graph in place of the ATen ones that the user wrote."""

from __future__ import annotations

import torch

from ..._torch_private import operators
from ...kernels.ir.expr import Expr
from ..lowering.pointwise import elementwise, numeric
from ..lowering.rules import Call, rule_for

aten = torch.ops.aten


@elementwise(operators.fma)
def _fma(call: Call, a: Expr, b: Expr | float, c: Expr) -> Expr:
    """Dynamo's spelling of `addcmul_`, `addcdiv_` and `add_` with a coefficient."""
    factor = numeric(call, b) if isinstance(b, Expr) and b.shape else call.number(b)
    return numeric(call, a) * factor + numeric(call, c)


def register_npu_casts() -> None:
    """torch_npu casts with these under autocast. They exist only once it has been imported."""
    for name in ("_npu_dtype_cast", "_npu_dtype_cast_backward"):
        if hasattr(torch.ops.npu, name):
            elementwise(getattr(torch.ops.npu, name))(rule_for(aten._to_copy.default))
