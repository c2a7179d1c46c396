"""ATen operators that the CPU lacks, or for which torch_npu has conventions of its own."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_ascend_backend.simulator.references.evaluation import widened
from torch_ascend_backend.simulator.references.table import reference

aten = torch.ops.aten


@reference("aten::_copy_from", "aten::_copy_from_and_resize", ignored="non_blocking")
def copy_from(self: Tensor, dst: Tensor) -> Tensor:
    return dst.copy_(self)


@reference("npu::_npu_dtype_cast", "npu::npu_dtype_cast", ignored="dtype")
def dtype_cast(self: Tensor) -> Tensor:
    return self  # storing converts it


@reference("npu::_npu_dtype_cast_backward", "npu::npu_dtype_cast_backward", ignored="dtype")
def dtype_cast_backward(grad: Tensor) -> Tensor:
    return grad


# A private format is only a label here: the elements stay in their plain order.
@reference("npu::_npu_format_cast", "npu::npu_format_cast", ignored="acl_format")
def format_cast(self: Tensor) -> Tensor:
    return self


@reference("npu::npu_format_cast_")
def format_cast_into(self: Tensor, src: Tensor) -> Tensor:
    return self.copy_(src)


@reference("npu::npu_reshape", "npu::npu_reshape.out", ignored="shape can_refresh out")
def reshape(self: Tensor) -> Tensor:
    return self


@reference("npu::repeat_interleave_backward_tensor", "npu::repeat_interleave_backward_int")
def repeat_interleave_backward(
    grad: Tensor, self: Tensor, repeats: Tensor | int, dim: int | None
) -> Tensor:
    total = torch.zeros_like(self.flatten() if dim is None else self)
    sources = torch.arange(total.shape[dim or 0]).repeat_interleave(repeats)
    return total.index_add_(dim or 0, sources, grad)


@reference("aten::log_sigmoid_backward", ignored="buffer")
def log_sigmoid_backward(grad_output: Tensor, self: Tensor) -> Tensor:
    return grad_output * (-widened(self)).sigmoid()


@reference("aten::_prelu_kernel_backward")
def prelu_backward(grad_output: Tensor, self: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    input_grad, weight_grad = aten._prelu_kernel_backward(grad_output, self, weight)
    return input_grad, weight_grad.sum_to_size(weight.shape)


@reference("aten::max_pool2d_with_indices")
def max_pool2d(
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
    outputs: Sequence[Tensor],
) -> tuple[Tensor, Tensor | None]:
    window = (kernel_size, stride, padding, dilation, ceil_mode)
    values, indices = aten.max_pool2d_with_indices(self, *window)
    # Before the 950, the second output is a mask in a private format, and not indices.
    return values, None if outputs[1].dtype == torch.int8 else indices


@reference("aten::max_pool2d_with_indices_backward", ignored="indices")
def max_pool2d_backward(
    grad_output: Tensor,
    self: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    ceil_mode: bool,
) -> Tensor:
    window = (kernel_size, stride, padding, dilation, ceil_mode)
    _, indices = aten.max_pool2d_with_indices(self, *window)
    return aten.max_pool2d_with_indices_backward(grad_output, self, *window, indices)


@reference("aten::matmul_backward", ignored="mask")
def matmul_backward(
    grad: Tensor, self: Tensor, other: Tensor, outputs: Sequence[Tensor | None]
) -> list[Tensor | None]:
    grad, left, right = widened(grad), widened(self), widened(other)
    if right.dim() == 1:
        right, grad = right.unsqueeze(-1), grad.unsqueeze(-1)
    if left.dim() == 1:
        left, grad = left.unsqueeze(0), grad.unsqueeze(-2)
    return [
        None if output is None else _batched_product(a, b, output)
        for output, (a, b) in zip(outputs, [(grad, right.mT), (left.mT, grad)])
    ]


def _batched_product(left: Tensor, right: Tensor, output: Tensor) -> Tensor:
    """torch_npu sums over the batch for a plain matrix, and otherwise leaves that to autograd."""
    if output.numel() == left.shape[-2] * right.shape[-1]:
        return torch.einsum("...ik,...kj->ij", left, right)
    return left @ right


@reference("aten::_softmax", ignored="half_to_float")
def softmax(self: Tensor, dim: int) -> Tensor:
    return widened(self).softmax(dim)


@reference("aten::_log_softmax", ignored="half_to_float")
def log_softmax(self: Tensor, dim: int) -> Tensor:
    return widened(self).log_softmax(dim)


@reference("aten::_softmax_backward_data", ignored="input_dtype")
def softmax_backward(grad_output: Tensor, output: Tensor, dim: int) -> Tensor:
    output = widened(output)
    return aten._softmax_backward_data(widened(grad_output), output, dim, output.dtype)


@reference("aten::_log_softmax_backward_data", ignored="input_dtype")
def log_softmax_backward(grad_output: Tensor, output: Tensor, dim: int) -> Tensor:
    output = widened(output)
    return aten._log_softmax_backward_data(widened(grad_output), output, dim, output.dtype)


# The NPU keeps a norm's statistics in fp32 whatever the input's type.
@reference("aten::native_layer_norm")
def layer_norm(
    input: Tensor, normalized_shape: list[int], weight: Tensor, bias: Tensor, eps: float
) -> object:
    return aten.native_layer_norm(*map(widened, (input, normalized_shape, weight, bias, eps)))


@reference("aten::native_layer_norm_backward")
def layer_norm_backward(
    grad_out: Tensor,
    input: Tensor,
    normalized_shape: list[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    output_mask: list[bool],
) -> object:
    operands = (grad_out, input, normalized_shape, mean, rstd, weight, bias, output_mask)
    return aten.native_layer_norm_backward(*map(widened, operands))


@reference("aten::histc", "aten::histc.out", ignored="out")
def histc(self: Tensor, bins: int, min: float, max: float) -> Tensor:
    """The NPU counts integers too, and gives the counts in the input's type."""
    return torch.histc(self.double(), bins, min, max)
