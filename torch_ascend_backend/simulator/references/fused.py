"""torch_npu's fused operators, within CANN's documented limits."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.ascend.chips import find_chip
from .. import session
from ..errors import SimulatorError
from .evaluation import FLOATS, reference, require

# What the groups of a grouped matmul split: its `group_type`.
_ROWS = 0
_SUMS = 2


def _normalised_axes(name: str, x: Tensor, gamma: Tensor) -> list[int]:
    require(2 <= x.dim() <= 8, name, "an input of 2 to 8 dimensions")
    require(x.dtype in FLOATS, name, "float32, float16 or bfloat16")
    require(gamma.dtype in (x.dtype, torch.float32), name, "gamma in the input's type or float32")
    require(x.shape[-gamma.dim() :] == gamma.shape, name, "gamma shaped as the input's last axes")
    return list(range(-gamma.dim(), 0))


@reference("npu::npu_rms_norm")
def rms_norm(self: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    axes = _normalised_axes("npu_rms_norm", self, gamma)
    x = self.float()
    rstd = (x.square().mean(axes, keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


@reference("npu::npu_rms_norm_backward")
def rms_norm_backward(dy: Tensor, self: Tensor, gamma: Tensor, rstd: Tensor) -> tuple[Tensor, ...]:
    name = "npu_rms_norm_backward"
    axes = _normalised_axes(name, self, gamma)
    require(rstd.dtype == torch.float32, name, "rstd in float32")
    require((dy.shape, dy.dtype) == (self.shape, self.dtype), name, "a gradient like the input")
    rstd = rstd.reshape(*self.shape[: -len(axes)], *[1] * len(axes))
    unit = self * rstd
    scaled = dy.float() * gamma
    along_unit = (scaled * unit).mean(axes, keepdim=True)
    x_grad = (scaled - unit * along_unit) * rstd
    gamma_grad = (dy * unit).sum_to_size(gamma.shape)
    return x_grad, gamma_grad


@reference("npu::npu_add_rms_norm")
def add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    require(x1.numel() > 0, "npu_add_rms_norm", "a non-empty input")
    require((x1.shape, x1.dtype) == (x2.shape, x2.dtype), "npu_add_rms_norm", "matching inputs")
    total = x1 + x2
    return *rms_norm(total, gamma, epsilon), total


def _gate_and_up(name: str, packed: Tensor, dim: int) -> tuple[Tensor, ...]:
    require(1 <= packed.dim() <= 8, name, "an input of 1 to 8 dimensions")
    require(packed.dtype in FLOATS, name, "float32, float16 or bfloat16")
    require(packed.numel() > 0 and packed.is_contiguous(), name, "a contiguous, non-empty input")
    require(packed.shape[dim] % 2 == 0, name, "an even extent along `dim`")
    return packed.float().chunk(2, dim)


@reference("npu::npu_swiglu")
def swiglu(self: Tensor, dim: int) -> Tensor:
    gate, up = _gate_and_up("npu_swiglu", self, dim)
    return F.silu(gate) * up


@reference("npu::npu_swiglu_backward")
def swiglu_backward(grad_output: Tensor, self: Tensor, dim: int) -> Tensor:
    gate, up = _gate_and_up("npu_swiglu_backward", self, dim)
    gate_grad = torch.ops.aten.silu_backward(grad_output * up, gate)
    return torch.cat((gate_grad, grad_output * F.silu(gate)), dim)


def _geglu_parts(name: str, x: Tensor, dim: int, approximate: int, activate_left: bool) -> Any:
    """The value, the gate, and the form of GELU."""
    require(approximate in (0, 1), name, "`approximate` to be 0, for erf, or 1, for tanh")
    left, right = _gate_and_up(name, x.contiguous(), dim)
    form = "tanh" if approximate else "none"
    return (right, left, form) if activate_left else (left, right, form)


@reference("npu::npu_geglu", takes="dim approximate activate_left")
def geglu(self: Tensor, **how: Any) -> tuple[Tensor, Tensor]:
    value, gate, form = _geglu_parts("npu_geglu", self, **how)
    activated = F.gelu(gate, approximate=form)
    return value * activated, activated


@reference("npu::npu_geglu_grad", takes="dim approximate activate_left")
def geglu_grad(grad_output: Tensor, self: Tensor, gelu: Tensor, **how: Any) -> Tensor:
    value, gate, form = _geglu_parts("npu_geglu_grad", self, **how)
    gate_grad = torch.ops.aten.gelu_backward(grad_output * value, gate, approximate=form)
    grads = grad_output.float() * gelu, gate_grad
    return torch.cat(grads[::-1] if how["activate_left"] else grads, how["dim"])


def _check_rotary(name: str, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> None:
    if mode not in ("half", "interleave"):
        raise SimulatorError(f"the simulator's {name} does not model the mode {mode!r}")
    require(x.dim() in (3, 4) and cos.dim() == x.dim(), name, "operands all of 3 or 4 dimensions")
    require({x.dtype, cos.dtype, sin.dtype} <= set(FLOATS), name, "float32, float16 or bfloat16")
    width = x.shape[-1]
    require(width < 896 and width % 2 == 0, name, "an even last extent below 896")
    is_whole = cos.shape == sin.shape and cos.shape[-1] == width
    require(is_whole, name, "cos and sin of equal, full width")
    sizes = list(zip(cos.shape, x.shape))
    require(all(of_cos in (1, size) for of_cos, size in sizes), name, "cos and sin to broadcast")
    # The layout is not stated, but axes that cos and sin share must be batch or heads.
    shared = [size for of_cos, size in sizes if of_cos != size]
    require(all(size < 1000 for size in shared), name, "batch and head counts below 1000")
    if mode == "interleave":
        varying = sum(extent > 1 for extent in cos.shape[:-1])
        require(varying <= 1, name, "interleaved cos and sin that vary only along the sequence")
        require(x.numel() < 1000 * max(cos.numel(), 1), name, "batch times heads below 1000")


def _quarter_turn(x: Tensor, mode: str) -> Tensor:
    if mode == "half":
        first, second = x.chunk(2, -1)
        return torch.cat((-second, first), -1)
    even = x[..., ::2]
    odd = x[..., 1::2]
    return torch.stack((-odd, even), -1).flatten(-2)


@reference("npu::npu_rotary_mul")
def rotary_mul(self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    _check_rotary("npu_rotary_mul", self, r1, r2, rotary_mode)
    x = self.float()
    return x * r1 + _quarter_turn(x, rotary_mode) * r2


@reference("npu::npu_rotary_mul_backward")
def rotary_backward(grad: Tensor, self: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> object:
    _check_rotary("npu_rotary_mul_backward", self, r1, r2, rotary_mode)
    grad = grad.float()
    x = self.float()
    x_grad = grad * r1 - _quarter_turn(grad * r2, rotary_mode)
    if not (r1.requires_grad or r2.requires_grad):
        # torch_npu leaves these unwritten. NaN shows up whoever reads them.
        return x_grad, torch.full_like(r1, torch.nan), torch.full_like(r2, torch.nan)
    cos_grad = grad * x
    sin_grad = grad * _quarter_turn(x, rotary_mode)
    return x_grad, cos_grad.sum_to_size(r1.shape), sin_grad.sum_to_size(r2.shape)


@reference("npu::npu_grouped_matmul", takes="split_item group_type group_list_type")
def grouped_matmul(x: list[Tensor], weight: list[Tensor], group_list: Tensor, **mode: int) -> Any:
    """On one tensor of rows and one of weights, with no quantisation."""
    name = "npu_grouped_matmul"
    group_type = mode["group_type"]
    is_single = len(x) == len(weight) == 1 and mode["split_item"] in (2, 3)
    require(is_single and group_type in (_ROWS, _SUMS), name, "single tensors, as simulated")
    a = x[0]
    b = weight[0]
    require(a.dtype == b.dtype and a.dtype in FLOATS, name, "one floating type")
    chip = find_chip(session.soc())
    require(chip is not None, name, "a 910B, a 910_93 or a 950")
    require(not (chip and chip.is_950 and a.dtype == torch.float32), name, "a half type on the 950")

    require(group_list.dtype == torch.int64 and len(group_list) <= 1024, name, "int64 groups")
    has_sizes = mode["group_list_type"] == 1  # And not ends.
    ends = group_list.cumsum(0).tolist() if has_sizes else group_list.tolist()
    groups = [slice(start, end) for start, end in pairwise([0, *ends])]
    rows = a.size(0 if group_type == _ROWS else 1)
    is_ordered = ends == sorted(ends) and ends[0] >= 0 and ends[-1] <= rows
    require(is_ordered, name, "ordered groups")

    if group_type == _SUMS:
        require(a.T.is_contiguous() and b.is_contiguous(), name, "x transposed, and not weight")
        return [torch.stack([a[:, group].float() @ b[group].float() for group in groups])]
    is_plain = a.is_contiguous() and (b.is_contiguous() or b.mT.is_contiguous())
    require(is_plain and len(b) == len(ends), name, "x as it is, and a weight for each group")
    result = torch.full((rows, b.size(2)), torch.nan)  # Rows in no group are not written.
    for group, matrix in zip(groups, b):
        result[group] = a[group].float() @ matrix.float()
    return [result]
