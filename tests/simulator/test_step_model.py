"""The arithmetic that the simulator counts, and the time that it models."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.simulator import record_launches, session, step_model
from torch_ascend_backend.simulator.arithmetic import work_of
from torch_ascend_backend.simulator.step_model import Work, cost_of

on_a_910b2 = pytest.mark.skipif(session.soc() != "Ascend910B2", reason="uses that chip's rates")
BANDWIDTH = 0.6 * 1.6 * 2**40

PRODUCTS = {
    "mm": (torch.mm, (6, 8), (8, 10)),
    "matmul": (torch.matmul, (2, 6, 8), (8, 10)),
    "batched": (torch.matmul, (2, 3, 6, 8), (2, 3, 8, 10)),
    "bmm": (torch.bmm, (2, 6, 8), (2, 8, 10)),
    "baddbmm": (torch.baddbmm, (2, 6, 10), (2, 6, 8), (2, 8, 10)),
    "linear": (F.linear, (2, 6, 8), (10, 8), (10,)),
    "einsum": (lambda a, b: torch.einsum("bik,bjk->bij", a, b), (2, 6, 8), (2, 10, 8)),
    "conv2d": (F.conv2d, (2, 4, 8, 8), (6, 4, 3, 3)),
    "transposed": (F.conv_transpose2d, (2, 4, 8, 8), (4, 6, 3, 3)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_their_gradients_count_as_pytorch_counts_them(name):
    product, *shapes = PRODUCTS[name]

    def step(device):
        operands = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
        product(*operands).sum().backward()

    with FlopCounterMode(display=False) as expected:
        step("cpu")
    with record_launches() as launches:
        step("npu")
    assert launches.flops == expected.get_total_flops() > 0


@pytest.mark.parametrize(("is_causal", "share"), [(False, 1), (True, 0.5)])
def test_causal_attention_counts_half_its_scores(is_causal, share):
    query = torch.randn(2, 3, 32, 16).to("npu", torch.bfloat16).requires_grad_()
    with record_launches() as launches:
        F.scaled_dot_product_attention(query, query, query, is_causal=is_causal).sum().backward()
    assert launches.flops == (4 + 10) * 2 * 3 * 32 * 32 * 16 * share


@pytest.mark.parametrize(
    ("mode", "scores"),
    [
        ({"sparse_mode": 1}, 10 * 10 + 30 * 30),
        ({"sparse_mode": 3}, (10 * 10 + 30 * 30) / 2),
        ({"sparse_mode": 4, "pre_tockens": 10, "next_tockens": 0}, 50 + (450 - 200)),
    ],
)
def test_packed_attention_counts_each_sequence_alone(mode, scores):
    rows = torch.empty(40, 3, 16)
    given = {"query": rows, "key": rows, "input_layout": "TND", "atten_mask": rows, **mode}
    given |= {"actual_seq_qlen": [10, 40], "actual_seq_kvlen": torch.tensor([10, 40])}
    assert work_of("npu_fusion_attention", given, ()).flops == 4 * scores * 3 * 16


@on_a_910b2
def test_an_operator_takes_the_longer_of_its_arithmetic_and_its_bytes():
    product = cost_of(Work("matmul", 300 * 10**9), 1, 10**6, 10**6)
    assert product.seconds() == pytest.approx(1e-3 + 5e-6)
    in_fp32 = cost_of(Work("matmul", 80 * 10**9, is_fp32=True), 1, 10**6, 10**6)
    assert in_fp32.seconds() == pytest.approx(1e-3 + 5e-6)
    narrow = cost_of(Work("matmul", 10**6), 1, 10**9, 10**9)
    assert narrow.seconds() == pytest.approx(2e9 / BANDWIDTH + 5e-6)

    generated = cost_of(Work("generated"), 1, 10**9, 0)
    at_half = (product + generated).seconds(generated_bandwidth=0.5)
    assert at_half == pytest.approx(1e-3 + 2e9 / BANDWIDTH + 7e-6)


@on_a_910b2
def test_small_launches_wait_for_the_host_unless_they_are_replayed():
    x = torch.ones(8).npu()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        for _ in range(100):
            x.add_(x)
    with record_launches() as one_by_one:
        for _ in range(100):
            x.add_(x)
    with record_launches() as replayed:
        graph.replay()
    assert one_by_one.seconds == pytest.approx(100 * 12e-6)
    fills = 2 if torch.__version__ < "2.10" else 0  # Which an older torch_npu adds to a replay.
    assert replayed.seconds == pytest.approx((100 + fills) * 2e-6, rel=0.01)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x @ x

    @staticmethod
    def backward(context, grad):
        (x,) = context.saved_tensors
        return grad @ x.T + x.T @ grad


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("square", [lambda x: torch.mm(x, x), Square.apply])
def test_what_a_checkpoint_repeats_is_told_apart(square, use_reentrant):
    x = torch.randn(64, 64).npu().requires_grad_()
    with record_launches() as forward:
        y = checkpoint(lambda x: square(x).sin(), x, use_reentrant=use_reentrant)
    with record_launches() as backward:
        y.sum().backward()
    assert forward.cost.recomputed_seconds == 0
    assert backward.cost.recomputed_seconds == pytest.approx(forward.cost.matmul_seconds)


def test_a_chip_without_published_rates_gets_no_time(monkeypatch):
    assert find_chip("Ascend910B1").rates is None
    monkeypatch.setattr(session, "soc", lambda: "Ascend910B1")
    monkeypatch.setattr(step_model, "_rates", step_model._rates.__wrapped__)
    with record_launches() as launches:
        torch.ones(4, 4).npu() @ torch.ones(4, 4).npu()
    assert launches.flops == 128 and math.isnan(launches.seconds)
