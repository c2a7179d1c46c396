"""Rules for operators that treat each element alone."""

from typing import Any

import torch
from torch import Tensor

from ..fx_passes.ops.tile_algebra import ValidShapeError
from .padded import Function, Padded, common_extents, data_of, is_operand, lift, mask, masked

_DIVISIONS = "div divide floor_divide remainder fmod __floordiv__ __rfloordiv__ __mod__ __rmod__"
_OTHERS = """
    add sub subtract rsub mul multiply true_divide pow float_power addcmul addcdiv lerp atan2 hypot
    maximum minimum fmax fmin clamp clip clamp_min clamp_max nan_to_num copysign xlogy
    logaddexp neg negative positive abs absolute sign sgn reciprocal square sqrt rsqrt exp exp2
    expm1 log log2 log10 log1p logit sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh
    erf erfc erfinv floor ceil round trunc frac sigmoid relu relu6 leaky_relu elu selu celu gelu
    silu mish softplus softsign log_sigmoid hardtanh hardsigmoid hardswish dropout
    eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_not zeros_like ones_like full_like
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __div__ __rdiv__
    __pow__ __rpow__ __neg__ __pos__ __abs__ __invert__ __and__ __rand__ __or__ __ror__ __xor__
    __rxor__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__
"""
_CONVERSIONS = "to type_as float double half bfloat16 int long bool cpu npu clone contiguous detach"


def pointwise(func: Function, *args: Any, divides: bool = False, **kwargs: Any) -> Padded:
    """The result is valid where all the operands are."""
    operands = [lift(x) for x in [*args, *kwargs.values()] if is_operand(x)]
    shape = list(torch.broadcast_shapes(*[x.shape for x in operands]))
    extents = common_extents(operands, shape)
    shaped = [x.data for x in operands if x.rank]

    def prepare(arg: Any) -> object:
        if not is_operand(arg):
            return arg
        x = lift(arg)
        if divides and x.rank and not x.data.is_floating_point():
            return mask(x.data.expand(shape), extents, 1)  # An integer 0 in the padding raises.
        if not (x.data.requires_grad and torch.is_grad_enabled()):
            return x.data
        has_result_extents = all(a is b for a, b in zip(x.extents, extents))
        if x.shape == shape and has_result_extents:  # The result's mask covers its gradient too.
            return x.data
        # Masked after it is expanded, so that its gradient is masked before it is summed.
        return mask(_as_peer(x.data, shaped).expand(shape), extents)

    positional = [prepare(x) for x in args]
    named = {key: prepare(x) for key, x in kwargs.items()}
    return masked(func(*positional, **named), extents)


def _as_peer(x: Tensor, shaped: list[Tensor]) -> Tensor:
    """A 0-d operand in the type and on the device of the `shaped` ones.

    Eager's promotion lets it yield to them, but would not once it has been expanded.
    """
    if x.dim() or not shaped:
        return x
    floats = [other.dtype for other in shaped if other.is_floating_point()]
    dtype = floats[0] if floats and not x.is_complex() else x.dtype
    return x.to(shaped[0].device, dtype)


def _divide(func: Function, *args: Any, **kwargs: Any) -> Padded:
    return pointwise(func, *args, divides=True, **kwargs)


def _masked_fill(func: Function, input: Any, mask: Any, value: Any) -> Padded:
    if is_operand(value):  # It must stay 0-d for `masked_fill`.
        value = pointwise(torch.Tensor.to, value, lift(input).data.dtype)
        return pointwise(torch.where, mask, value, input)
    return pointwise(func, input, mask, value)


def _where(func: Function, *args: Any, **kwargs: Any) -> Padded:
    if len(args) + len(kwargs) == 1:
        raise ValidShapeError("where(condition) has no valid-shape rule. Assemble the tile first.")
    return pointwise(func, *args, **kwargs)


def _convert(func: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """Any other tensor among the arguments lends only its type and device."""
    x = lift(input)
    data = func(x.data, *data_of(args), **{key: data_of(arg) for key, arg in kwargs.items()})
    if x is not input:  # A plain tensor, as in `weight.type_as(tile)`.
        return data
    return x if data is x.data else masked(data, x.extents)


RULES: dict[str, Function] = {
    **dict.fromkeys(_OTHERS.split(), pointwise),
    **dict.fromkeys(_DIVISIONS.split(), _divide),
    **dict.fromkeys(_CONVERSIONS.split(), _convert),
    "masked_fill": _masked_fill,
    "where": _where,
}
