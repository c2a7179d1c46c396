"""`mode="reduce-overhead"`: graphs captured with NPUGraph give what eager gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from device_support import notices_given, npu_leaf, on_npu, simulated_only
from support import compiled, reporting
from torch import nn
from torch.testing import assert_close

import torch_ascend_backend as ascend
from torch_ascend_backend.simulator import record_launches
from torch_ascend_backend.simulator.graphs import REPLAY_LAUNCH

CLOSE = {"atol": 1e-4, "rtol": 1e-3}
BOTH = ["forward", "backward"]


def replaying(fn, **options):
    return compiled(fn, replay=True, tune=False, **options)


def replayed(report):
    return [replay.phase for replay in report().replays if replay.replayed]


def chain(x):
    return (x * 2 + 1).tanh().cumsum(-1)


def network(*middle):
    return nn.Sequential(
        nn.Linear(16, 32), nn.LayerNorm(32), nn.SiLU(), *middle, nn.Linear(32, 16)
    ).to("npu")


def train(model, step, steps=5, compile_=replaying):
    """Trains a compiled and an eager copy alike, and reports on the last step."""
    twin = copy.deepcopy(model)
    runs = [
        (version, fn, torch.optim.SGD(version.parameters(), 0.01))
        for version, fn in ((model, compile_(model)), (twin, twin))
    ]
    losses = [], []
    for number in range(steps):
        with reporting() as report:
            for (_, fn, optimizer), kept in zip(runs, losses):
                torch.manual_seed(number)
                kept.append(step(fn, optimizer).detach())
    assert_close(*losses, **CLOSE)
    assert_close(model.state_dict(), twin.state_dict(), **CLOSE)
    return report


def plain_step(fn, optimizer):
    optimizer.zero_grad()
    loss = fn(on_npu(8, 16)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


@simulated_only
def test_each_direction_is_one_launch():
    model, x, upstream = network(), on_npu(8, 16), on_npu(8, 16)
    fn = torch.compile(model, backend="ascend", mode="reduce-overhead")
    for _ in range(3):
        model.zero_grad()
        with record_launches() as names:
            fn(x).backward(upstream)
    assert names == [REPLAY_LAUNCH] * 2


def test_training_on_new_batches_with_batch_norm():
    assert replayed(train(network(nn.BatchNorm1d(32)), plain_step)) == BOTH


def test_a_torch_that_leaves_counting_references_to_torch_npu(monkeypatch):
    """As a CPU build of torch 2.7 does."""
    name = "_storage_Use_Count"
    if count := getattr(torch._C, name, None):
        monkeypatch.setattr(torch_npu._C, name, count, raising=False)
        monkeypatch.delattr(torch._C, name)
    assert replayed(train(network(), plain_step)) == BOTH


def test_gradients_accumulate():
    def step(fn, optimizer):
        optimizer.zero_grad(set_to_none=False)
        for _ in range(3):
            (loss := fn(on_npu(8, 16)).square().mean()).backward()
        optimizer.step()
        return loss

    assert replayed(train(network(), step)) == BOTH * 3


def test_a_forward_runs_twice_before_its_backward():
    def step(fn, optimizer):
        optimizer.zero_grad()
        with reporting() as report:
            first = fn(on_npu(8, 16))
            outcomes.append(replayed(report))
        loss = (first * fn(on_npu(8, 16))).mean()
        loss.backward(retain_graph=True)
        (loss + fn(on_npu(8, 16)).mean()).backward()
        optimizer.step()
        return loss

    outcomes = []
    report = train(network(), step)
    assert outcomes[-2] == ["forward"]
    assert "an earlier call still needs" in " ".join(str(report()).split())


def test_layers_that_share_one_graph_each_keep_their_parameters():
    def by_block(model):
        for block in model:
            block.compile(backend="ascend", options={"replay": True, "tune": False, "strict": True})
        return model

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = network()

        def forward(self, x):
            return x + self.inner(x)

    report = train(nn.Sequential(*(Block() for _ in range(3))), plain_step, compile_=by_block)
    assert replayed(report) == ["forward"] * 3 + ["backward"] * 3


def test_results_that_the_caller_keeps_are_never_overwritten():
    fn, inputs = replaying(chain), [on_npu(4, 40) for _ in range(6)]
    with reporting() as report:
        results = [fn(x) for x in inputs]
    assert_close(results, [chain(x) for x in inputs], **CLOSE)
    assert replayed(report)


def test_a_result_is_fed_back_in():
    fn, x = replaying(lambda x: (x * 0.9 + 0.1).sin()), on_npu(4, 40)
    expected = x
    for _ in range(6):
        with reporting() as report:
            x, expected = fn(x), (expected * 0.9 + 0.1).sin()
    assert_close(x, expected, **CLOSE)
    assert replayed(report)


def test_results_alias_each_other_and_the_input_given():
    def views(x, mask):
        y = (x * 2).tanh() * mask
        return y, y[1:].t(), x[2]

    fn, kept = replaying(views), []
    for _ in range(4):
        x, mask = on_npu(9, 40)[3:], on_npu(40).expand(6, 40)
        with reporting() as report:
            kept.append((fn(x, mask), views(x, mask)))
        whole, part, row = kept[-1][0]
        assert (part.data_ptr(), row.data_ptr()) == (whole[1].data_ptr(), x[2].data_ptr())
    assert_close(*zip(*kept), **CLOSE)
    assert replayed(report)


def test_a_parameter_whose_data_is_swapped():
    model, x = network(), on_npu(8, 16)
    fn = replaying(model)
    for number in range(6):
        if number % 2:
            model[0].weight.data = on_npu(32, 16)
        with torch.no_grad(), reporting() as report:
            assert_close(fn(x), model(x), **CLOSE)
    assert replayed(report)


def test_inputs_that_are_changed_in_place():
    def bump(total, x):
        total.mul_(0.5).add_(x)

    fn, totals = replaying(bump), [on_npu(4, 40) for _ in range(2)]
    expected = [total.clone() for total in totals]
    for number in range(8):
        with reporting() as report:
            fn(totals[number % 2], x := on_npu(4, 40))
        bump(expected[number % 2], x)
    assert_close(totals, expected, **CLOSE)
    assert replayed(report)


def test_each_shape_has_its_own_capture_up_to_a_limit():
    fn, outcomes = replaying(chain, dynamic=True), []
    for rows in [*range(2, 12)] * 3:
        x = npu_leaf(rows, 40)
        with reporting() as report:
            got = torch.autograd.grad(fn(x).sum(), x)
        assert_close(got, torch.autograd.grad(chain(x).sum(), x), **CLOSE)
        outcomes.append(len(replayed(report)))
    assert outcomes[:10] == [0] * 10 and outcomes[20:] == [2] * 8 + [0] * 2
    assert "8 other sets of sizes" in report().replays[0].reason


@pytest.mark.parametrize("kind", [int, float, torch.tensor], ids=["int", "float", "cpu tensor"])
def test_no_replay_uses_a_stale_scalar(kind):
    def scaled(x, scale):
        return (x * scale + 1).tanh().cumsum(-1) * scale

    fn, x = replaying(scaled, dynamic=True), on_npu(4, 40)
    for value in (2.0, 2.0, 2.0, 3.0, 5.0, 3.0, 2.0, 3.0):
        with reporting() as report:
            assert_close(fn(x, kind(value)), scaled(x, kind(value)), **CLOSE)
    assert replayed(report)


def test_dropout_draws_anew_and_its_gradient_uses_the_same_mask():
    fn, masks = replaying(lambda x: F.dropout(x.exp() * 2, 0.5)), set()
    for _ in range(6):
        x = npu_leaf(8, 40)
        with reporting() as report:
            (y := fn(x)).backward(torch.ones_like(x))
        assert_close(x.grad, y.detach(), **CLOSE)
        masks.add(tuple((y == 0).flatten().tolist()))
    assert len(masks) == 6 and replayed(report) == BOTH


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_attention_and_its_gradient_agree(dropout):
    def attend(q, v):
        return F.scaled_dot_product_attention(q * 0.5, q, v, is_causal=True, dropout_p=dropout)

    fn, q, sums = replaying(attend), on_npu(2, 2, 16, 32), set()
    for _ in range(5):
        v = torch.ones_like(q, requires_grad=True)
        with notices_given(), reporting() as report:
            (total := fn(q, v).sum()).backward()
        assert_close(v.grad.sum(), total.detach(), **CLOSE)  # Attention is linear in `v`.
        sums.add(total.item())
    assert len(sums) == (5 if dropout else 1)
    assert ("dropout seed" in " ".join(str(report()).split())) == bool(dropout)


def test_inference_mode_and_other_streams_get_their_own_buffers():
    fn, stream = replaying(chain), torch.npu.Stream()
    for context in (torch.inference_mode, torch.no_grad, lambda: torch.npu.stream(stream)):
        for x in [on_npu(4, 40) for _ in range(3)]:
            torch.npu.synchronize()
            with context(), reporting() as report:
                assert_close(fn(x), chain(x), **CLOSE)
        assert replayed(report)


@torch.library.custom_op("replay_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


counted.register_fake(torch.empty_like)

OBSTACLES = {
    "TASK_QUEUE_ENABLE=2": chain,
    "copies between the CPU and the NPU": lambda x: chain(x.cpu().sin().to(x.device)),
    "wait for a value from the device": lambda x: chain(x[x > 0]),
    "may do more than launch kernels": lambda x: chain(counted(x)),
    'verify="always"': chain,
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_graph_that_cannot_be_captured_runs_and_says_why(obstacle, monkeypatch):
    on_npu(1)  # torch_npu has read its settings by now.
    if obstacle.startswith("TASK"):
        monkeypatch.setenv("TASK_QUEUE_ENABLE", "2")
    eager = OBSTACLES[obstacle]
    fn = replaying(eager, fullgraph=True, verify="always" if "always" in obstacle else None)
    with notices_given() as notices:
        report = ascend.explain(fn, on_npu(4, 40))
        for x in [on_npu(4, 40) for _ in range(3)]:
            assert_close(fn(x), eager(x), **CLOSE)
    assert obstacle in report.replays[0].reason and obstacle in " ".join(str(report).split())
    assert len(notices) == 1 and obstacle in notices[0]


def test_a_capture_that_fails_leaves_the_device_usable():
    def refuse(*args, **kwargs):
        if torch.npu.is_current_stream_capturing():
            raise RuntimeError("this operator cannot be captured")
        return real(*args, **kwargs)

    op, stream = torch.ops.aten.cumsum.default, torch.npu.current_stream()
    real, total, x = op._op, torch.zeros(4, 40, device="npu"), on_npu(4, 40)
    fn = replaying(lambda total, x: total.add_(chain(x)))
    with pytest.MonkeyPatch.context() as patch, notices_given() as notices:
        patch.setattr(op, "_op", refuse)
        for _ in range(3):
            fn(total, x)
    assert_close(total, chain(x) * 3, **CLOSE)
    assert len(notices) == 1 and "capturing it failed: this operator cannot" in notices[0]
    assert torch.npu.current_stream() == stream


def test_a_capture_that_cann_refuses_leaves_dropout_and_the_allocator_usable():
    def fork(*args, **kwargs):
        if torch.npu.is_current_stream_capturing():
            second.wait_stream(torch.npu.current_stream())
        return real(*args, **kwargs)

    op = torch.ops.aten.cumsum.default
    real = op._op
    second = torch.npu.Stream()
    x = on_npu(4, 40)
    fn = replaying(chain)
    with pytest.MonkeyPatch.context() as patch, notices_given() as notices:
        patch.setattr(op, "_op", fork)
        results = [fn(x) for _ in range(3)]
    assert_close(results, [chain(x)] * 3, **CLOSE)
    assert len(notices) == 1 and "107025" in notices[0]
    assert 0 < F.dropout(torch.ones(100, device="npu")).count_nonzero() < 100
    torch.npu.empty_cache()


def test_no_capture_is_started_that_the_older_attention_would_spoil():
    def attend(x):
        return torch.ops.npu.npu_fusion_attention(x, x, x, 2, "BNSD")[0] * 2

    fn = replaying(attend)
    with notices_given() as notices:
        for x in [npu_leaf(1, 2, 16, 16) for _ in range(3)]:
            got, expected = (torch.autograd.grad(f(x).sum(), x) for f in (fn, attend))
            assert_close(got, expected, **CLOSE)
    assert all("sync=True" in text for text in notices)


def test_inside_the_callers_own_capture():
    fn, x, graph = replaying(chain), on_npu(4, 40), torch.npu.NPUGraph()
    fn(x), fn(x)
    with torch.npu.graph(graph):
        result = fn(x)
    x.copy_(on_npu(4, 40))
    graph.replay()
    assert_close(result, chain(x), **CLOSE)


def test_on_the_cpu_the_mode_changes_nothing():
    fn, x = torch.compile(chain, backend="ascend", mode="reduce-overhead"), torch.randn(4, 40)
    with notices_given() as notices:
        reports = [ascend.explain(version, x) for version in (fn, fn, chain)]
    assert reports[1] == reports[2] and reports[1].kernels and not notices
