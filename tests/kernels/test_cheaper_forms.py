"""Arithmetic that the schedule respells, and the host's loops over short rows."""

import pytest
import torch
from support import check, compiled, kernels_of

from torch_ascend_backend.kernels import ir
from torch_ascend_backend.kernels.host.target import HostTarget


def full_size_operators(function, *arguments):
    (kernel,) = kernels_of(function, *arguments, target=HostTarget())
    values = [value for nest in kernel.nests() for value in nest.all_values()]
    return sorted(v.op for v in values if isinstance(v, ir.Apply) and len(v.axes) == 2)


@pytest.mark.parametrize(
    ("function", "operators"),
    [
        (lambda a, b, row: a * row + (-b) * row, ["mul", "mul", "sub"]),
        (lambda a, b, row: row * (a * 2) / 4, ["mul", "mul"]),
        (lambda a, b, row: (a + 0) - b * row, ["mul", "sub"]),
        (lambda a, b, row: row * (a * 3) / 5, ["div", "mul", "mul"]),
        (lambda a, b, row: a * row + 0, ["add", "mul"]),
    ],
    ids=["negation", "powers of two", "zero", "other numbers", "a zero that shows"],
)
def test_respelled_arithmetic_gives_the_same_numbers(function, operators):
    arguments = torch.randn(5, 9), torch.randn(5, 9), torch.randn(5, 1)
    assert full_size_operators(function, *arguments) == operators
    assert torch.equal(compiled(function)(*arguments), function(*arguments))


def centred(x):
    return (x * 2).relu() - (x * 2).relu().mean(-1, keepdim=True)


@pytest.mark.parametrize(
    ("function", "length", "steps_back"),
    [
        (centred, 17, True),
        (centred, 126, True),
        (centred, 128, False),
        (lambda x: x.add_(x.sum(-1, keepdim=True)), 126, False),
    ],
)
def test_a_short_row_ends_in_a_whole_vector(function, length, steps_back):
    x = torch.randn(3, length)
    check(function, x, kernels=1)
    (kernel,) = kernels_of(function, x, target=HostTarget())
    last_loop = HostTarget().source(kernel).rpartition("#pragma omp simd")[2]
    assert ("- STRIP" in last_loop) == steps_back


def statistics_of(x):
    return x.sum(-1), x.amax(-1), x.amin(-1), (1 + x.float() / 1024).prod(-1)


@pytest.mark.parametrize(
    ("dtype", "length", "fold"),
    [
        (torch.float32, 37, "FOLD_1"),
        (torch.float32, 2112, "FOLD_1"),
        (torch.bfloat16, 96, "FOLD_2"),
        (torch.int64, 48, "FOLD_1"),
        (torch.bool, 70, "FOLD_4"),
    ],
    ids=str,
)
def test_every_lane_of_a_strip_reaches_the_result(dtype, length, fold):
    """Each row has its one large element, or its NaN, in another place."""
    x = torch.eye(length).to(dtype)[-70:]
    if dtype.is_floating_point:
        x = torch.cat([x - 2, 2 - x, x.masked_fill(x == 1, torch.nan)])
    check(statistics_of, x, kernels=1)
    (kernel,) = kernels_of(statistics_of, x, target=HostTarget())
    assert fold in HostTarget().source(kernel)
