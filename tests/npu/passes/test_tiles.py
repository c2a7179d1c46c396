"""Padded tiles on an NPU."""

import pytest
import torch
from support import compiled, leaf, reporting
from tile_cases import ANY_TAIL, TOKENS, check_mhc_pre
from tile_support import UNTOUCHED, Counting, assert_agrees, on_tiles, padded
from torch.utils._pytree import tree_leaves

import torch_ascend_backend as ascend
from torch_ascend_backend._tiles.tile import CAN_TRACE

pytestmark = pytest.mark.skipif(not CAN_TRACE, reason="this torch runs tiles in eager")
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch._dynamo.reset()


def on_npu(fn):
    return lambda *args: [x.cpu() for x in tree_leaves(fn(*[x.to("npu") for x in args]))]


def store_reshaped(tile, out):
    ascend.assemble(ascend.reshape((tile * 2).exp(), [8, 4, 4]), [0, 0, 0], out)


def test_the_reported_case_is_one_kernel_for_every_tail():
    backend = Counting()
    step = torch.compile(store_reshaped, backend=backend, fullgraph=True)
    for rows in (2, 0, 1, 8):
        x, out = torch.randn(rows, 16), torch.full((8, 4, 4), float(UNTOUCHED), device="npu")
        with reporting() as report:
            step(padded(x.to("npu"), [8, 16]), out)
        torch.testing.assert_close(out.cpu()[:rows], (x * 2).exp().view(rows, 4, 4))
        assert (out.cpu()[rows:] == UNTOUCHED).all()
        assert (len(report().kernels), report().eager_ops) == (1, [])
    assert backend.graphs == 1


def test_a_box_that_does_not_fit_writes_nothing():
    out = torch.zeros(2, 4, 4, device="npu")
    with pytest.raises(ascend.ValidShapeError, match="does not fit"):
        compiled(store_reshaped)(padded(torch.ones(3, 16, device="npu"), [8, 16]), out)
    assert not out.cpu().any()


@pytest.mark.parametrize("name", ANY_TAIL)
def test_operators_in_eager(name):
    fn, args = ANY_TAIL[name], (leaf(3, 7), leaf(3, 7), leaf(12, 12))
    assert_agrees(on_npu(on_tiles(fn, [8, 12], [8, 12])), on_npu(fn), args)


@pytest.mark.parametrize(
    "name", ["mean", *(pytest.param(name, marks=slow) for name in ("attention", "layer_norm"))]
)
def test_operators_compiled(name):
    fn = ANY_TAIL[name]
    tiled = on_npu(on_tiles(compiled(fn, fullgraph=True), [8, 12], [8, 12]))
    with reporting() as report:
        for valid in [(3, 7), (8, 12)]:
            assert_agrees(tiled, fn, (leaf(*valid), leaf(*valid), leaf(12, 12)))
    assert report().kernels


def test_mhc_pre_in_eager():
    check_mhc_pre(None, TOKENS, "npu")


@pytest.mark.parametrize("counts", [[77], pytest.param(TOKENS, marks=slow)])
def test_mhc_pre_compiled(counts):
    with reporting() as report:
        check_mhc_pre(lambda fn: compiled(fn, dynamic=None, fullgraph=True), counts, "npu")
    assert {kernel.phase for kernel in report().kernels} == {"forward", "backward"}
