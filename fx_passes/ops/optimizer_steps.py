"""The steps of Adam and SGD, each as one operator over any number of parameters.

A *row* is what belongs to one parameter. `updated` and `read` list `rows` rows one after the other,
`settings` are tensors of one number that all share, and the results are the new values of
`updated`. Each formula is written once, in float32, for tensors and for tensor expressions:
`math` has the `sqrt` and the `maximum` for them.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...kernels.ir.expr import Expr
from . import define

X = TypeVar("X", Tensor, Expr)
T = TypeVar("T")
Flags = list[bool]


def _adam(math: Any, updated: list[X], read: list[X], settings: list[X], flags: Flags) -> list[X]:
    parameter, mean, square = updated[:3]
    grad, correction1, root_correction2 = read
    rate, decay, share1, share2, eps = settings  # A share is 1 - beta.
    maximize, decoupled = flags
    grad = -grad if maximize else grad
    if decoupled:
        parameter = parameter * (1.0 - rate * decay)
    else:
        grad = grad + parameter * decay
    mean = mean + (grad - mean) * share1
    square = square * (1.0 - share2) + grad * grad * share2
    largest = math.maximum(updated[3], square) if updated[3:] else square
    denominator = math.sqrt(largest) * (1.0 / root_correction2) + eps
    stepped = parameter - mean * (rate / correction1) / denominator
    return [stepped, mean, square, largest][: len(updated)]


def _sgd(math: Any, updated: list[X], read: list[X], settings: list[X], flags: Flags) -> list[X]:
    parameter, grad = updated[0], read[0]
    rate, decay, momentum = settings
    maximize, nesterov = flags
    grad = (-grad if maximize else grad) + parameter * decay
    if len(updated) == 1:
        return [parameter - grad * rate]
    velocity = updated[1] * momentum + grad
    grad = grad + velocity * momentum if nesterov else velocity
    return [parameter - grad * rate, velocity]


def rows_of(items: Sequence[T], rows: int) -> Iterator[list[T]]:
    width = len(items) // rows
    return (list(items[row * width : (row + 1) * width]) for row in range(rows))


def _compute(formula: Callable[..., list[Tensor]], *args: Any) -> list[Tensor]:
    (updated, read, settings, rows, flags), results = args, []
    for old, others in zip(rows_of(updated, rows), rows_of(read, rows)):
        wide = ([x.float() for x in own] for own in (old, others, settings))
        new = formula(torch, *wide, flags)
        results += [torch.empty_like(x).copy_(value) for x, value in zip(old, new)]
    return results


def _infer(updated: list[Tensor], read: list[Tensor], _: object, rows: int, __: Flags) -> object:
    for (parameter, *state), (grad, *_) in zip(rows_of(updated, rows), rows_of(read, rows)):
        # Comparing also ties symbolic sizes to the parameter's.
        if any(x.shape != parameter.shape for x in (*state, grad)):
            raise RuntimeError("an optimizer's state must have the shape of its parameter")
    return [torch.empty_like(x) for x in updated]


_SCHEMA = "(Tensor[] updated, Tensor[] read, Tensor[] settings, int rows, bool[] flags) -> Tensor[]"
FORMULAS: dict[object, Callable[..., list[Expr]]] = {
    define(name + _SCHEMA, partial(_compute, formula), _infer): formula
    for name, formula in (("adam_step", _adam), ("sgd_step", _sgd))
}
