"""Programs that must be exactly one kernel, on every target. Each builds a function and inputs."""

import torch
import torch.nn.functional as F


def _difference(grad, y, dim):
    return grad - (grad * y).sum(dim, keepdim=True)


SOFTMAX_SPELLINGS = {
    "(s*y)*d": lambda g, y, s, dim: (s * y) * _difference(g, y, dim),
    "(y*d)*s": lambda g, y, s, dim: (y * _difference(g, y, dim)) * s,
    "(d*y)*s": lambda g, y, s, dim: (_difference(g, y, dim) * y) * s,
    "s*(y*d)": lambda g, y, s, dim: s * (y * _difference(g, y, dim)),
    "s*(d*y)": lambda g, y, s, dim: s * (_difference(g, y, dim) * y),
    "(d*s)*y": lambda g, y, s, dim: (_difference(g, y, dim) * s) * y,
    "y*g in the sum": lambda g, y, s, dim: y * (g - (y * g).sum(dim, keepdim=True)) * s,
    "distributed": lambda g, y, s, dim: (g * y - y * (g * y).sum(dim, keepdim=True)) * s,
    "scale distributed": lambda g, y, s, dim: s * g * y - s * y * (g * y).sum(dim, keepdim=True),
    "unsqueeze": lambda g, y, s, dim: y * (g - (g * y).sum(dim).unsqueeze(dim)) * s,
    "reshape": lambda g, y, s, dim: y * (g - (g * y).sum(dim).reshape(_kept(y, dim))) * s,
    "no scale": lambda g, y, s, dim: y * _difference(g, y, dim),
    "number": lambda g, y, s, dim: 0.125 * y * _difference(g, y, dim),
    "divisor": lambda g, y, s, dim: y * _difference(g, y, dim) / 8,
    "tensor divisor": lambda g, y, s, dim: y * _difference(g, y, dim) / s,
    "autograd": lambda g, y, s, dim: torch.ops.aten._softmax_backward_data(g, y, dim, y.dtype) * s,
}


def _kept(x, dim):
    return [1 if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]


def softmax_inputs(shape, dim, dtype=torch.float32):
    """A gradient, a softmax and a scale that broadcasts."""
    y, scale = torch.randn(shape).softmax(dim), torch.rand(shape[-2], 1) + 0.5
    return [x.to(dtype) for x in (torch.randn(shape), y, scale)]


def concat_of_unit_reshapes():
    def run(*pieces):
        columns = [(x * (n + 2)).reshape(22, 150).reshape(22, 150, 1) for n, x in enumerate(pieces)]
        return torch.cat(columns, -1) + 1

    return run, [torch.randn(1, 22, 150) for _ in range(4)]


def concat_from_a_split():
    def run(x):
        columns = [(part * (n + 2)).reshape(22, 150, 1) for n, part in enumerate(x.split(1))]
        return torch.cat(columns, -1) + 1

    return run, [torch.randn(4, 22, 150)]


def _concat_of_widths(left, right):
    def run(a, b):
        return torch.cat([a.exp(), b * 2], -1)

    return run, [torch.randn(19, left), torch.randn(19, right)]


def concat_of_single_columns():
    return _concat_of_widths(1, 1)


def concat_of_odd_widths():
    return _concat_of_widths(37, 50)


def merge_after_a_broadcast():
    return lambda x, b: (x + b).reshape(35, 9).exp(), [torch.randn(5, 7, 9), torch.randn(7, 1)]


def group_norm_written_out():
    def run(x, weight):
        groups = x.reshape(x.shape[0], 4, -1)
        centred = groups - groups.mean(-1, keepdim=True)
        normal = centred * torch.rsqrt(centred.pow(2).mean(-1, keepdim=True) + 1e-5)
        return F.silu(normal.reshape(x.shape) * weight[:, None, None])

    return run, [torch.randn(3, 12, 6, 7), torch.randn(12)]


RESHAPE_CASES = (
    concat_of_unit_reshapes,
    concat_from_a_split,
    concat_of_single_columns,
    concat_of_odd_widths,
    merge_after_a_broadcast,
    group_norm_written_out,
)
