"""Operators that tracing puts in a graph in place of the ATen ones that the user wrote."""

from __future__ import annotations

import torch

from ..._torch_private import operators
from ...kernels.ir.expr import Expr
from ..lowering.normalisation import normalising
from ..lowering.pointwise import elementwise, numeric
from ..lowering.rules import RULES, Call, Unsupported

aten = torch.ops.aten


@elementwise(operators.fma)
def _fma(call: Call, a: Expr, b: Expr | float, c: Expr) -> Expr:
    """Dynamo's spelling of `addcmul_`, `addcdiv_` and `add_` with a coefficient."""
    factor = numeric(call, b) if isinstance(b, Expr) and b.shape else call.number(b)
    return numeric(call, a) * factor + numeric(call, c)


def _batch_norm(call: Call, x: Expr, weight: object, bias: object, *rest: object) -> object:
    """As `place` spells a batch norm with no history."""
    if rest[0] is not None:
        raise Unsupported("it updates its statistics in place")
    return RULES[aten._native_batch_norm_legit.no_stats](call, x, weight, bias, *rest[2:])


def register() -> None:
    """Needs torch_npu to have been imported."""
    normalising(aten.native_batch_norm.default)(_batch_norm)
    # torch_npu casts with these under autocast.
    for name in ("_npu_dtype_cast", "npu_dtype_cast"):
        for op in (getattr(torch.ops.npu, own, None) for own in (name, f"{name}_backward")):
            # Later releases give the public pair a third argument, for types that torch lacks.
            if op is not None and len(op.default._schema.arguments) == 2:
                elementwise(op)(RULES[aten._to_copy])
