"""Rules for the rarer elementwise operators, taken from torch's own decompositions.

A decomposition is Python that calls simpler operators. It is run on real tensors of one element,
so that it adds no guard, and each operator that it calls is lowered by its own rule. For
`leaky_relu` those are `gt`, `mul` and `where`, which give `where(x > 0, x, x * slope)`.
"""

import math
from functools import partial
from typing import Any, cast

import torch

from ..._torch_private import OpOverload, TorchDispatchMode, decompositions, real_tensors, tree_map
from ...kernels.ir import expr as ex
from ...kernels.ir.expr import Expr, where
from ..graph.nodes import aten
from . import rules
from .pointwise import is_nan
from .rules import Call, Unsupported, compute_type, discontinuous, elementwise

_CONTINUOUS = (
    aten._prelu_kernel,
    aten.celu,
    aten.deg2rad,
    aten.elu,
    aten.hardsigmoid,
    aten.hardswish,
    aten.hardtanh,
    aten.leaky_relu,
    aten.logit,
    aten.mish,
    aten.mish_backward,
    aten.rad2deg,
    aten.softplus,
    aten.softplus_backward,
    aten.softshrink,
)
_DISCONTINUOUS = (
    aten.frac,
    aten.hardshrink,
    aten.hardsigmoid_backward,
    aten.heaviside,
    aten.isneginf,
    aten.isposinf,
    aten.leaky_relu_backward,
    aten.logit_backward,
    aten.nan_to_num,
    aten.threshold,
)
_IDENTITIES = (aten.expand.default, aten.detach.default, aten.alias.default)


class _Expansion(TorchDispatchMode):
    """Follows a decomposition as it runs, and keeps the expression that each tensor stands for."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.call = Call(None, call.shapes)
        self.expressions: dict[torch.Tensor, Expr] = {}  # Tensors hash by identity.

    def stand_in(self, x: Expr, like: torch.Tensor) -> torch.Tensor:
        """A tensor to pass for `x`. Type promotion cares whether it has any dimension."""
        shape = [1] if like.dim() else []
        tensor = torch.ones(shape, dtype=like.dtype, device="cpu")
        self._bind(tensor, x)
        return tensor

    def expression(self, value: object) -> object:
        """What a rule is given in place of one of the decomposition's values."""
        if not isinstance(value, torch.Tensor):
            return value
        if value not in self.expressions:  # Made from no operand, so it is a constant.
            self._bind(value, rules.as_value(value.item(), compute_type(value.dtype)))
        return self.expressions[value]

    def _bind(self, tensor: torch.Tensor, x: Expr) -> None:
        self.expressions[tensor] = x
        self.call.fake_values[x] = tensor

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> object:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if _reads_no_values(op, args):
            return result

        operands, options = tree_map(self.expression, (args, kwargs))
        if op in _IDENTITIES:
            x = operands[0]
        elif rules.is_listed(op, rules.ELEMENTWISE) and not op._schema.is_mutable:
            self.call.result = result
            x = rules.rule_for(op)(self.call, *operands, **options)  # type: ignore[misc]
            x = ex.cast(x, compute_type(result.dtype))
        else:
            raise Unsupported(f"it is made of {op.overloadpacket}, which has no lowering")

        # `x` may already stand for a tensor of another type, so wrap it in a view that is new.
        walks = tuple(ex.Walk(dim) for dim in range(len(x.shape)))
        self._bind(result, ex.View(x.shape, x.dtype, x, walks))
        return result


def _reads_no_values(op: OpOverload, args: Any) -> bool:
    """Whether the operator makes a constant, as `ones_like` does."""
    name = op.overloadpacket.__name__
    if name.endswith("_like") or name.startswith(("new_", "lift_fresh")):
        return True
    return not any(isinstance(arg, torch.Tensor) for arg in args)


def _decomposed(op: OpOverload, call: Call, *args: object, **kwargs: object) -> Expr:
    expansion = _Expansion(call)

    def stand_in(x: object) -> object:
        if isinstance(x, Expr):
            like = call.fake_values[x]
            if isinstance(like, torch.Tensor):
                return expansion.stand_in(x, like)
        if not isinstance(x, bool | int | float | str | None):
            raise Unsupported("one of its coefficients changes from call to call")
        return x

    with real_tensors():
        args, kwargs = tree_map(stand_in, (args, kwargs))
        with expansion:
            result = decompositions[op](*args, **kwargs)
        return cast(Expr, expansion.expression(result))


for _packet in (*_CONTINUOUS, *_DISCONTINUOUS):
    _register = elementwise if _packet in _CONTINUOUS else discontinuous
    if _packet.default in decompositions:
        _register(_packet.default)(partial(_decomposed, _packet.default))


# At NaN these three follow eager's vector loops, with which torch's decompositions disagree.


@elementwise(aten.elu_backward.default)
def _elu_backward(call: Call, *args: Expr) -> Expr:
    input_or_result = args[5]
    gradient = _decomposed(aten.elu_backward.default, call, *args)
    return where(is_nan(input_or_result), math.nan, gradient)


@discontinuous(aten.hardswish_backward.default)
def _hardswish_backward(call: Call, grad: Expr, x: Expr) -> Expr:
    gradient = _decomposed(aten.hardswish_backward.default, call, grad, x)
    return where(is_nan(x), math.nan, gradient)


@discontinuous(aten.hardtanh_backward.default)
def _hardtanh_backward(call: Call, grad: Expr, x: Expr, *limits: object) -> Expr:
    gradient = _decomposed(aten.hardtanh_backward.default, call, grad, x, *limits)
    return where(is_nan(x), 0.0, gradient)
