"""The same work on many tensors is one kernel; work that depends on its order is left alone."""

import itertools

import pytest
import torch
from optimizer_support import tables_in
from support import check

from torch_ascend_backend.kernels.ascend.table import cut

SHAPES = ((3, 17), (5,), (2, 2, 9), (40,), (4, 6))


def tensors(dtype=torch.float32):
    return [torch.randn(shape).to(dtype) for shape in SHAPES]


def average(means, xs, share):
    for mean, x in zip(means, xs):
        mean.copy_(mean + (x.tanh() - mean) * share)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loop_written_by_hand(dynamic):
    report = check(average, tensors(), tensors(), torch.tensor(0.25), kernels=1, dynamic=dynamic)
    assert len(tables_in(report)) == 1


def test_tensors_are_walked_in_the_order_of_memory():
    means, xs = ([torch.randn(3, 4 + n).t() for n in range(5)] for _ in range(2))
    xs[-1] = xs[-1].contiguous()  # So this pair has no order in common.
    assert len(tables_in(check(average, means, xs, torch.tensor(0.25)))) == 1


@pytest.mark.parametrize("order", [1, 2, torch.inf])
def test_each_norm_can_be_read(order):
    def norms(xs):
        found = [torch.linalg.vector_norm(x * 2, order) for x in xs]
        return torch.stack(found[::-1]), found[1] + 1

    assert tables_in(check(norms, tensors(), eager=None)) == [
        ["aten.mul", "aten.linalg_vector_norm"]
    ]


def gapped(xs):
    return [torch.randn(*x.shape, 2)[..., 0] for x in xs]


def shifted(xs):
    for x, following in itertools.pairwise(xs):
        x.add_(following)


def doubled(xs):
    for x in xs:
        x.mul_(2)


@pytest.mark.parametrize(
    ("fn", "xs"),
    [(shifted, list(torch.randn(6, 4).unbind())), (doubled, gapped(tensors()))],
    ids=["a row reads what another updates", "gaps"],
)
def test_near_misses(fn, xs):
    xs = [x.clone() if x.is_contiguous() else x for x in xs]
    assert not tables_in(check(fn, xs, eager=None))


def test_other_readers_see_the_old_values():
    def fn(xs):
        total = xs[0].sum() + xs[1].exp().sum()
        doubled(xs)
        return total, xs[2] + 1

    assert len(tables_in(check(fn, tensors(), eager=None))) == 1


@pytest.mark.parametrize("lengths", [(1,), (0, 5, 0), (1000, 3, 64, 65), (7,) * 50, (2**33,)])
def test_pieces_cover_each_tensor_once_and_share_the_work(lengths):
    pieces, ends, tiles = cut(lengths, 16, 6), [0] * len(lengths), [0] * 6
    for piece in pieces:
        assert piece.start == ends[piece.row] and piece.length > 0
        ends[piece.row] += piece.length
        tiles[piece.core] += -(-piece.length // 16)
    assert ends == list(lengths) and max(tiles) - min(tiles) <= 1
    assert [piece.core for piece in pieces] == sorted(piece.core for piece in pieces)
