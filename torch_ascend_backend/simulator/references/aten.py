"""Operators that the CPU lacks or composes, or for which torch_npu has conventions of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from .evaluation import reference, require, widened

aten = torch.ops.aten
_MEAN = 1
_WINDOW = "kernel_size stride padding dilation ceil_mode"


for _name in ("aten::_copy_from", "aten::_copy_from_and_resize"):
    reference(_name, ignored="non_blocking")(lambda self, dst: dst.copy_(self))
reference("npu::npu_format_cast_")(lambda self, src: self.copy_(src))
# Storing a result converts and reshapes it. A private format is only a label here.
for _name in ("npu::_npu", "npu::npu"):
    reference(f"{_name}_dtype_cast", ignored="dtype")(lambda self: self)
    reference(f"{_name}_dtype_cast_backward", ignored="dtype")(lambda grad: grad)
    reference(f"{_name}_format_cast", ignored="acl_format")(lambda self: self)
for _name in ("npu::npu_reshape", "npu::npu_reshape.out"):
    reference(_name, ignored="shape can_refresh out")(lambda self: self)


@reference("npu::repeat_interleave_backward_tensor", "npu::repeat_interleave_backward_int")
def repeat_backward(grad: Tensor, self: Tensor, repeats: Tensor | int, dim: int | None) -> Tensor:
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


@reference("aten::max_pool2d_with_indices", takes=_WINDOW)
def max_pool2d(self: Tensor, outputs: Sequence[Tensor], **window: object) -> object:
    values, indices = aten.max_pool2d_with_indices(self, **window)
    # Before the 950, the second output is a mask in a private format, and not indices.
    return values, None if outputs[1].dtype == torch.int8 else indices


@reference("aten::max_pool2d_with_indices_backward", takes=_WINDOW, ignored="indices")
def max_pool2d_backward(grad_output: Tensor, self: Tensor, **window: object) -> Tensor:
    _, indices = aten.max_pool2d_with_indices(self, **window)
    return aten.max_pool2d_with_indices_backward(grad_output, self, **window, indices=indices)


@reference("aten::matmul_backward", ignored="mask")
def matmul_backward(grad: Tensor, self: Tensor, other: Tensor, outputs: list[Tensor]) -> object:
    grad = widened(grad)
    left = widened(self)
    right = widened(other)
    if right.dim() == 1:
        right = right.unsqueeze(-1)
        grad = grad.unsqueeze(-1)
    if left.dim() == 1:
        left = left.unsqueeze(0)
        grad = grad.unsqueeze(-2)
    left_grad = _batched_product(grad, right.mT, outputs[0])
    right_grad = _batched_product(left.mT, grad, outputs[1])
    return left_grad, right_grad


def _batched_product(left: Tensor, right: Tensor, output: Tensor | None) -> Tensor | None:
    """torch_npu sums over the batch for a plain matrix, and otherwise leaves that to autograd."""
    if output is None:
        return None
    if output.numel() == left.shape[-2] * right.shape[-1]:
        return torch.einsum("...ik,...kj->ij", left, right)
    return left @ right


def _in_fp32(op: OpOverload, **fixed: object) -> None:
    """Its type arguments are fixed, since storing converts the results."""
    names = [argument.name for argument in op._schema.arguments]

    @reference(op.name(), takes=" ".join(names))
    def compute(**given: object) -> object:
        return op(**{name: widened(value) for name, value in (given | fixed).items()})


_in_fp32(aten._softmax.default, half_to_float=False)
_in_fp32(aten._log_softmax.default, half_to_float=False)
# The NPU keeps a norm's statistics in fp32 whatever the input's type.
_in_fp32(aten.native_layer_norm.default)
_in_fp32(aten.native_layer_norm_backward.default)
_in_fp32(aten._softmax_backward_data.default, input_dtype=torch.float32)
_in_fp32(aten._log_softmax_backward_data.default, input_dtype=torch.float32)


@reference("aten::histc", "aten::histc.out", ignored="out")
def histc(self: Tensor, bins: int, min: float, max: float) -> Tensor:
    """The NPU counts integers too, and gives the counts in the input's type."""
    return torch.histc(self.double(), bins, min, max)


@reference("npu::_npu_dropout", is_random=True)
def npu_dropout(self: Tensor, p: float, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The mask has one bit for each element, lowest bit first, and is padded."""
    is_kept = torch.rand(self.shape, dtype=torch.float32) >= p
    bits = torch.zeros(outputs[1].numel() * 8, dtype=torch.uint8)
    bits[: self.numel()] = is_kept.flatten()
    mask = (bits.view(-1, 8) << torch.arange(8)).sum(1, dtype=torch.uint8)
    return npu_dropout_backward(self, mask, p), mask


@reference("aten::native_dropout", ignored="train", is_random=True)
def native_dropout(input: Tensor, p: float, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """torch_npu launches nothing itself unless it is training with 0 < p < 1."""
    return npu_dropout(input, p, outputs)


@reference("npu::npu_dropout_backward")
def npu_dropout_backward(grad_output: Tensor, mask: Tensor, p: float) -> Tensor:
    return native_dropout_backward(grad_output, mask, 1 / (1 - p) if p < 1 else 0.0)


@reference("aten::native_dropout_backward")
def native_dropout_backward(grad_output: Tensor, mask: Tensor, scale: float) -> Tensor:
    if mask.dtype != torch.uint8 or mask.numel() * 8 < grad_output.numel():
        raise RuntimeError("a dropout mask on the NPU is uint8, with one bit for each element")
    shifted = mask.reshape(-1, 1) >> torch.arange(8, dtype=torch.uint8)
    bits = (shifted & 1).bool().flatten()
    is_kept = bits[: grad_output.numel()].view(grad_output.shape)
    return grad_output * is_kept * scale


def _gradient(name: str, takes: str = "") -> Callable[[Callable[..., Tensor]], None]:
    """Registers a loss's gradient from its slope at each element."""

    def register(slope: Callable[..., Tensor]) -> None:
        @reference(f"npu::{name}_backward", takes=takes)
        def gradient(grad_output: Any, self: Any, target: Any, reduction: int, **how: Any) -> Any:
            slopes = slope(*torch.broadcast_tensors(self.float(), target.float()), **how)
            count = slopes.numel() if reduction == _MEAN else 1
            return grad_output.float() / count * slopes

    return register


@_gradient("l1_loss")
def _l1(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).sign()


@_gradient("kl_div", "log_target")
def _kl_div(x: Tensor, y: Tensor, log_target: bool) -> Tensor:
    return -(y.exp() if log_target else y)


@_gradient("kl_div_target", "log_target")
def _kl_div_by_target(x: Tensor, y: Tensor, log_target: bool) -> Tensor:
    return y.exp() * (y + 1 - x) if log_target else y.log() + 1 - x


@_gradient("npu_binary_cross_entropy_with_logits", "weight_opt pos_weight_opt")
def _binary(x: Tensor, y: Tensor, weight_opt: Any, pos_weight_opt: Any) -> Tensor:
    positive = y if pos_weight_opt is None else y * pos_weight_opt
    slope = (positive + 1 - y) * x.sigmoid() - positive
    return slope if weight_opt is None else slope * weight_opt


@reference("npu::npu_cross_entropy_loss")
def cross_entropy(self: Tensor, target: Tensor, reduction: str, ignore_index: int) -> object:
    in_range = bool(((target >= 0) & (target < self.shape[-1])).all())
    require(in_range, "npu_cross_entropy_loss", "labels in range: a negative one is never ignored")
    log_probabilities = self.float().log_softmax(-1)
    loss = F.nll_loss(log_probabilities, target, ignore_index=ignore_index, reduction=reduction)
    return loss, log_probabilities, None, None  # The last two are for a z-loss.


@reference("npu::npu_cross_entropy_loss_backward", ignored="grad_zloss lse_for_zloss")
def cross_entropy_backward(
    grad_loss: Tensor, log_prob: Tensor, target: Tensor, reduction: str, ignore_index: int
) -> Tensor:
    is_counted = (target != ignore_index).float()
    scale = grad_loss.float() * is_counted
    if reduction == "mean":
        scale = scale / is_counted.sum()
    is_label = torch.arange(log_prob.shape[-1]) == target[:, None]
    return (log_prob.float().exp() - is_label.float()) * scale[:, None]
