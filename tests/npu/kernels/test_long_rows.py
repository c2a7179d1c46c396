"""Each form that a long row takes on the NPU: that it is chosen, and gives eager's result."""

from dataclasses import dataclass

import pytest
import torch
from guarded_npu import CHIP, GuardedNpu, launched
from support import assert_same, check, compiled, observe, use_target
from torch.nn import functional
from triton_cases import w, x

from torch_ascend_backend.kernels.ascend.chips import Chip
from torch_ascend_backend.kernels.ascend.emit.forms import (
    PatchStore,
    PickedLoad,
    RowPiece,
    RunningMax,
)

INF = torch.inf
SMALL = Chip(CHIP.name, cores=3, buffer_bytes=24_576)


@dataclass(frozen=True)
class CheapLaunches(GuardedNpu):
    launch_bytes = 1 << 10


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    launched.clear()


def uses(kind):
    nests = [nest for program in launched for nest in program.nests]
    found = [item for nest in nests for item in (*nest.all_values(), *nest.all_writes(), nest.lane)]
    return any(isinstance(item, kind) for item in found)


def extreme_rows(length):
    rows = 30 * torch.randn(9, length)
    rows[0], rows[1, : length - 3], rows[2, 5], rows[3, -1] = -INF, -INF, INF, torch.nan
    rows[4], rows[5] = rows[4] - 5e3, torch.linspace(-900, 900, length)
    rows[6] = torch.finfo(torch.float32).min
    return rows


def test_a_wide_row_is_held_in_pieces_unless_they_would_take_long_to_compile():
    with use_target(GuardedNpu(SMALL)):
        check(lambda *a: functional.layer_norm(a[0], [900], *a[1:]), w(7, 900), w(900), w(900))
    forward, backward, _ = launched
    assert uses(RowPiece) and "for start" not in forward.body
    assert "for start" in backward.body  # In pieces it would have too many loads and stores.


def test_a_piece_may_be_updated_in_place():
    with use_target(GuardedNpu(SMALL)):
        check(lambda a: a.sub_(a.mean(-1, keepdim=True)).amax(-1), x(4, 1900), kernels=1)
    assert uses(RowPiece)


def weighted_mean(a, b):
    weight = (a - a.amax(-1, keepdim=True)).exp()
    return (weight * b).sum(-1) / weight.sum(-1)


@pytest.mark.parametrize(
    ("function", "loads"),
    [
        (lambda a, _: (a * 2).logsumexp(-1), 1),
        (lambda a, _: (a * 2).softmax(-1), 2),
        (weighted_mean, 2),
    ],
    ids=["logsumexp", "softmax", "weighted"],
)
def test_the_maximum_and_the_sum_take_one_pass(function, loads):
    with use_target(GuardedNpu(SMALL)):
        check(function, extreme_rows(6500), x(9, 6500), kernels=1)
    ((nest,),) = (program.nests for program in launched)
    assert (
        sum(value in nest.loads() for loop in nest.reduction_loops for value in loop.values)
        == loads
    )


def test_a_weight_that_needs_the_maximum_takes_its_own_pass():
    def entropy(a):
        shifted = a - a.amax(-1, keepdim=True)
        return (shifted.exp() * shifted).sum(-1)

    with use_target(GuardedNpu(SMALL)):
        check(entropy, x(4, 6500), kernels=1)
    assert launched and not uses(RunningMax)


def test_a_label_picks_one_cell():
    labels = torch.randint(4100, (25,))
    labels[:3] = torch.tensor([0, 4099, -100])
    with use_target(GuardedNpu(SMALL)):
        check(lambda *args: functional.cross_entropy(*args), w(25, 4100), labels, eager=None)
    assert uses(PickedLoad) and uses(PatchStore)


def at_label(a, labels):
    return torch.arange(a.shape[1], dtype=torch.int32) == labels[:, None]


@pytest.mark.parametrize(
    ("function", "picks"),
    [
        (lambda a, labels: a.exp().where(at_label(a, labels), 0).sum(-1) + a.sum(-1), True),
        (lambda a, labels: (a.where(at_label(a, labels), 0) - a.exp(), a.sum(-1)), True),
        (lambda a, labels: a.where(at_label(a, labels), 1).sum(-1), False),
        (lambda a, labels: a.where(at_label(a, labels), 0).amax(-1), False),
        (lambda a, labels: a.copy_(a.where(at_label(a, labels), 0) + a.sum(-1, True)), False),
    ],
    ids=["sum", "store", "not zero elsewhere", "maximum", "in place"],
)
def test_labels_outside_the_row_pick_nothing(function, picks):
    labels = torch.tensor([-1, 0, 4099, 4100, 2**31 - 1, -(2**31)], dtype=torch.int32)
    with use_target(GuardedNpu(SMALL)):
        check(function, x(6, 4100), labels, eager=None)
    assert launched and uses(PickedLoad) == picks


@pytest.mark.parametrize(
    ("function", "argument", "launches"),
    [
        (lambda a: (a * 2).softmax(-1), lambda: extreme_rows(6500)[1:6:4], 2),
        (lambda a: (a * 2).logsumexp(-1), lambda: extreme_rows(6500)[0:3:2], 2),
        (lambda a: (a + 100).std(), lambda: x(31, 333), 3),
        (lambda a: a.div_(a.square().sum()), lambda: x(9001), 2),
        (lambda a: (a * 2).argmax(), lambda: x(9001), 3),
        (lambda a: (a * 2).softmax(0), lambda: x(900, 16), 2),
        (lambda a: a - a.mean((0, 2), keepdim=True), lambda: x(21, 2, 700), 2),
    ],
    ids=["softmax", "logsumexp", "std", "in place", "argmax", "columns", "two axes"],
)
def test_a_few_long_rows_are_shared_between_cores(function, argument, launches):
    with use_target(CheapLaunches(SMALL)):
        check(function, argument(), kernels=1)
    assert len(launched) == launches and launched[0].grid == SMALL.cores
    assert launched[1].name.endswith("_pass2")


def test_shared_rows_follow_symbolic_sizes():
    def function(a):
        return (a * 2).softmax(-1)

    with use_target(CheapLaunches(SMALL)):
        fused = compiled(function, dynamic=True)
        for rows, length, launches in ((2, 9001, 2), (2, 8193, 2), (3, 5, 1), (20, 3000, 1)):
            launched.clear()
            assert_same(observe(fused, [a := x(rows, length)]), observe(function, [a]))
            assert len(launched) == launches


def test_what_tiles_share_is_loaded_outside_their_loop():
    def function(scores, hidden):
        return (scores + hidden).softmax(-1)

    with use_target(GuardedNpu(SMALL)):
        check(function, x(5, 7, 512), x(7, 512), kernels=1)
    before, _ = launched[0].body.split("for tile in")
    assert "for group in" in before and before.count("tl.load") == 1
