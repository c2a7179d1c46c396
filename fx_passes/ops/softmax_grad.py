"""`torch.ops.ascend.softmax_grad_ext(grad, y, scale, dim)`: `scale * y * (grad - sum(grad * y))`.

`scale` is None, a number, or a tensor that broadcasts. Half types are computed in float32.
"""

from typing import Any

import torch
from torch import Tensor

from . import define, library


def _result_type(grad: Tensor, y: Tensor, scale: Tensor | float | None) -> torch.dtype:
    if not (grad.is_floating_point() and y.is_floating_point()):
        raise TypeError(f"softmax_grad_ext takes floats, not {grad.dtype} and {y.dtype}")
    dtype = torch.result_type(grad, y)
    if isinstance(scale, Tensor) and scale.dim():
        return torch.promote_types(dtype, scale.dtype)
    return dtype


def _compute(grad: Tensor, y: Tensor, scale: Tensor | float | None, dim: int) -> Tensor:
    dtype = _result_type(grad, y, scale)
    wide = torch.promote_types(dtype, torch.float32)
    grad, y = torch.broadcast_tensors(grad.to(wide), y.to(wide))
    result = torch.ops.aten._softmax_backward_data(grad, y, dim, wide)
    if scale is not None:
        result = result * scale
    return result.to(dtype).contiguous()


def _fake(grad: Tensor, y: Tensor, scale: Tensor | float | None, dim: int) -> Tensor:
    shape = torch.broadcast_shapes(grad.shape, y.shape)
    rank = max(len(shape), 1)
    if not -rank <= dim < rank:
        raise IndexError(f"softmax_grad_ext: dim {dim} is out of range for {len(shape)} dimensions")
    if isinstance(scale, Tensor):
        shape = torch.broadcast_shapes(shape, scale.shape)
    return grad.new_empty(shape, dtype=_result_type(grad, y, scale))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad, y, scale, dim = inputs
    ctx.dim = dim
    if isinstance(scale, Tensor):
        ctx.save_for_backward(grad, y, scale)
    else:
        ctx.number = scale
        ctx.save_for_backward(grad, y, None)


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    saved_grad, saved_y, saved_scale = ctx.saved_tensors
    wide = torch.promote_types(upstream.dtype, torch.float32)
    grad, y = torch.broadcast_tensors(saved_grad.to(wide), saved_y.to(wide))
    upstream = upstream.to(wide)
    scale = ctx.number if saved_scale is None else saved_scale

    # The result is `scale * y * centred`, and `scaled` is the gradient of `y * centred`.
    scaled = (upstream if scale is None else upstream * scale).sum_to_size(y.shape)
    centred = grad - (grad * y).sum(ctx.dim, keepdim=True)
    through_sum = (scaled * y).sum(ctx.dim, keepdim=True)
    of_grad = y * (scaled - through_sum)
    of_y = scaled * centred - grad * through_sum
    of_scale = upstream * y * centred

    gradients: list[Tensor | None] = []
    inputs = saved_grad, saved_y, saved_scale
    for gradient, x, is_needed in zip((of_grad, of_y, of_scale), inputs, ctx.needs_input_grad):
        gradients.append(gradient.sum_to_size(x.shape).to(x.dtype) if is_needed else None)
    return *gradients, None


for _schema in (
    "softmax_grad_ext(Tensor grad, Tensor y, Tensor? scale, int dim) -> Tensor",
    "softmax_grad_ext.Scalar(Tensor grad, Tensor y, Scalar scale, int dim) -> Tensor",
):
    _operator = define(_schema, _compute, _fake)
    torch.library.register_autograd(_operator, _backward, setup_context=_save, lib=library)
