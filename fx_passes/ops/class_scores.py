"""The operators to which a loss over many classes is reduced. Each computes in float32.

Classes lie along `dim`. A *label* has extent 1 there. `start` is the first class of a slice.
"""

import torch
from torch import Tensor

from . import define

_FLOAT = torch.float32


def _moments(scores: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """The maximum, and with `d = scores - maximum` the sums of `exp(d)` and of `exp(d) * d`.

    The first sum is 1 where the maximum is infinite, so that `maximum + log(sum)` is right.
    """
    peak = scores.amax(dim, keepdim=True).float()
    centred = scores - peak
    weights = centred.exp()
    total = weights.sum(dim, keepdim=True).masked_fill_(peak.isinf(), 1)
    moment = weights.mul_(centred).sum(dim, keepdim=True)
    return peak.contiguous(), total.contiguous(), moment.contiguous()


def _pick(scores: Tensor, label: Tensor, dim: int, start: int) -> Tensor:
    """Each row's score for its label, or 0 if that is not among these classes."""
    position = (label - start).clamp(0, scores.size(dim) - 1)
    picked = scores.gather(dim, position).float()
    return picked.masked_fill_(position != label - start, 0).contiguous()


def _place(value: Tensor, label: Tensor, dim: int, start: int, classes: int) -> Tensor:
    """Each row's value at its label, and 0 at the other classes."""
    positions = torch.arange(start, start + classes, device=label.device)
    later_dims = label.dim() - dim - 1
    positions = positions.view(-1, *[1] * later_dims)
    return torch.where(positions == label, value, 0).contiguous()


def _counted(label: Tensor, classes: int, ignored: int | None) -> Tensor:
    """0 for the ignored label and 1 for a class. Any other raises, or on a device gives NaN."""
    is_class = (label >= 0) & (label < classes)
    counts = torch.ones_like(is_class) if ignored is None else label != ignored
    is_bad = counts & ~is_class
    if label.is_cpu and is_bad.any():
        raise IndexError("Target is out of bounds.")
    return counts.float().masked_fill_(is_bad, torch.nan).contiguous()


def _matmul_into(whole: Tensor, a: Tensor, b: Tensor, start: int) -> Tensor:
    """Write `a @ b` over the rows of `whole` from `start` on."""
    torch.mm(a, b, out=whole[start : start + a.size(0)])
    return whole


def _along(x: Tensor, dim: int, extent: int = 1) -> Tensor:
    """An empty float32 tensor of the shape of `x`, but for its extent along `dim`."""
    return x.new_empty([*x.shape[:dim], extent, *x.shape[dim + 1 :]], dtype=_FLOAT)


MOMENTS = define(
    "softmax_moments(Tensor scores, int dim) -> (Tensor, Tensor, Tensor)",
    _moments,
    lambda scores, dim: tuple(_along(scores, dim) for _ in range(3)),
)
# `scores - peak`. It has a name of its own so that the scores can be found in the backward.
CENTRED = define("centred(Tensor scores, Tensor peak) -> Tensor", Tensor.__sub__, Tensor.__sub__)
PICK = define(
    "pick(Tensor scores, Tensor label, int dim, int start) -> Tensor",
    _pick,
    lambda scores, label, dim, start: _along(label, dim),
)
PLACE = define(
    "place(Tensor value, Tensor label, int dim, int start, SymInt classes) -> Tensor",
    _place,
    lambda value, label, dim, start, classes: _along(label, dim, classes),
)
COUNTED = define(
    "counted(Tensor label, SymInt classes, int? ignored) -> Tensor",
    _counted,
    lambda label, classes, ignored: label.new_empty(label.shape, dtype=_FLOAT),
)
MATMUL_INTO = define(
    "matmul_into(Tensor(a!) whole, Tensor a, Tensor b, int start) -> Tensor(a!)",
    _matmul_into,
    lambda whole, a, b, start: whole,
)
