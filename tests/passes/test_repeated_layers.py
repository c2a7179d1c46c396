"""Identical layers are compiled once, and layers that only look alike are not."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compiled, leaf, observe, reporting
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.utils.checkpoint import checkpoint
from versions import needs_torch

from torch_ascend_backend._compile import stages

DEPTH = 7


class Layer(nn.Module):
    def __init__(self, scale=0.5):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(8, 16), nn.Linear(8, 16), nn.Linear(16, 8)
        self.weight, self.scale = nn.Parameter(torch.rand(8)), scale

    def forward(self, x, mask):
        wide = x.float()
        normed = (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)
        normed = normed * self.weight * mask
        mixed = F.silu(self.gate(normed)) * self.up(normed).tanh() * self.scale
        return x + self.down(mixed)


class Stack(nn.Module):
    def __init__(self, call=lambda layer, *args: layer(*args), make=lambda _: Layer()):
        super().__init__()
        self.layers, self.call = nn.ModuleList(map(make, range(DEPTH))), call

    def forward(self, x):
        mask, states = (x[..., :1] > -1).expand_as(x), []
        for layer in self.layers:
            states.append(x := self.call(layer, x, mask))
        return x.sum(), states[2]


class StackWithHead(nn.Module):
    """The head fills DDP's first bucket."""

    def __init__(self, counts_calls):
        super().__init__()
        self.stack = Stack(checkpointed)
        self.register_buffer("calls", torch.zeros(()) if counts_calls else None)
        self.out = nn.Linear(8, 40_000)

    def forward(self, x):
        total, state = self.stack(x)
        loss = total + self.out(state).tanh().mean()
        if self.calls is not None:
            self.calls += 1
        return loss


def checkpointed(layer, *args):
    return checkpoint(layer, *args, use_reentrant=False)


def shared_by(report):
    found = (own.description for own in report.rewrites if own.pass_name == "repeated_layers")
    return [int(text.split()[4]) for text in found]


def run(model, fn=lambda model, x: model(x), **options):
    """The report, and how many forward graphs were compiled."""
    with (
        mock.patch.object(stages, "compile_graph", wraps=stages.compile_graph) as spy,
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        report = check(fn, model, leaf(3, 5, 8), eager=None, **options)
    return report, sum(call.args[1] == "forward" for call in spy.call_args_list)


def test_a_seam_costs_no_launch():
    report, graphs = run(Stack())
    whole, one = run(Stack(), disable="repeated_layers")
    assert (shared_by(report), graphs, shared_by(whole), one) == ([DEPTH - 1], 3, [], 1)
    assert len(report.kernels) <= len(whole.kernels)


def test_checkpointed_layers_share_one_graph():
    report, graphs = run(Stack(checkpointed))
    assert (shared_by(report), graphs) == ([DEPTH], 3)


def test_one_graph_serves_every_length():
    model = Stack(checkpointed)
    fast = torch.compile(model, backend="ascend", options={"strict": True})
    torch._dynamo.utils.counters.clear()
    for length in (5, 6, 9, 17):
        x = leaf(3, length, 8)
        got, want = (torch.autograd.grad(f(x)[0], [x, *model.parameters()]) for f in (fast, model))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2


@needs_torch("2.13", "eager's own checkpoint raises")
def test_autocast_and_grad_mode_cross_the_seams():
    def fn(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            with torch.no_grad():
                teacher = model(x)[1]
            return model(x)[1] - teacher / 2, teacher

    report, _ = run(Stack(checkpointed), fn, tol=3e-2)
    assert shared_by(report) and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_side_outputs_that_the_loss_does_not_depend_on():
    """Neither zeros for the weights that give them, nor NaN from their slope at zero."""

    def fn(model, sides, x):
        mask = (torch.arange(5) > 0)[:, None]
        votes, sizes = [], []
        for layer, side in zip(model.layers, sides):
            votes.append(side(x))
            x = layer(x, mask) * mask
            sizes.append(x.square().mean(-1).sqrt())
        return x.square().mean(), torch.stack(votes).argmax(-1), torch.stack(sizes).detach()

    args = Stack(), nn.ModuleList(nn.Linear(8, 2) for _ in range(DEPTH)), leaf(3, 5, 8)
    with reporting() as report:
        got = observe(compiled(fn), args)
    assert shared_by(report())
    assert_same(got, observe(fn, args))
    assert sum(gradient is None for gradient in got["gradients"]) == 2 * DEPTH


def test_layers_that_differ_in_a_number_are_not_shared():
    report, graphs = run(Stack(checkpointed, lambda depth: Layer(scale=1 / (depth + 2))))
    assert (shared_by(report), graphs) == ([], 1)


def test_a_frozen_layer_gets_a_graph_of_its_own():
    model = Stack(checkpointed)
    model.layers[-1].requires_grad_(False)
    assert shared_by(run(model)[0]) == [DEPTH - 1]


def test_a_layer_that_changes_its_input_keeps_the_graph_whole():
    def in_place(layer, x, mask):
        return checkpointed(layer, x + 0, mask) + x.mul_(0.9)

    report, graphs = run(Stack(in_place), lambda model, x: model(x + 1))
    assert (shared_by(report), graphs) == ([], 1)


@pytest.mark.parametrize("call", [checkpointed, Stack().call])
def test_each_layer_draws_its_own_dropout(call):
    model = Stack(lambda layer, x, mask: call(lambda x: F.dropout(layer(x, mask), 0.3), x))

    def seeded(fn):
        torch.manual_seed(1)
        return torch.autograd.grad(fn(x)[0], [x, *model.parameters()])

    x = leaf(3, 5, 8)
    fast = torch.compile(model, backend="ascend", options={"strict": True})
    torch.testing.assert_close(seeded(fast), seeded(model), rtol=1e-4, atol=1e-4)


def graphs_under_ddp(tmp_path, backend="ascend", counts_calls=False, **settings):
    """How many graphs the backend gets, and the report. The gradients must be eager's."""
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model, x = StackWithHead(counts_calls), leaf(3, 5, 8)
        want = torch.autograd.grad(model(x), list(model.parameters()))
        wrapped = nn.parallel.DistributedDataParallel(model)
        spy = mock.patch.object(stages, "before_autograd", wraps=stages.before_autograd)
        with reporting() as report, spy as graphs:
            torch.compile(wrapped, backend=backend, **settings)(x).backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close([p.grad for p in model.parameters()], want, rtol=1e-4, atol=1e-4)
    return graphs.call_count, report()


def test_identical_layers_take_the_place_of_ddps_buckets(tmp_path):
    graphs, report = graphs_under_ddp(tmp_path, options={"strict": True})
    assert graphs == 1
    assert shared_by(report) == [DEPTH]


def test_layers_are_shared_inside_a_bucket_if_the_whole_graph_changes_an_input(tmp_path):
    graphs, report = graphs_under_ddp(tmp_path, counts_calls=True, options={"strict": True})
    assert graphs == 2
    assert shared_by(report) == [DEPTH]


def test_ddp_still_cuts_a_graph_that_would_stay_whole(tmp_path):
    graphs, _ = graphs_under_ddp(tmp_path, options={"disable": ["repeated_layers", "fuse"]})
    assert graphs == 2


def test_ddp_still_cuts_the_graphs_of_another_backend(tmp_path):
    counter = CompileCounter()
    graphs_under_ddp(tmp_path, backend=counter)
    assert counter.frame_count == 2


def test_the_first_layer_is_shared_though_it_shows_two_sizes_to_be_one():
    def fn(model, x, mask):
        for layer in model.layers:
            x = checkpointed(layer, x, mask)
        return x

    args = Stack(), leaf(3, 5, 8), torch.rand(3, 5, 1)
    run = torch.compile(fn, backend="ascend", options={"strict": True})
    run(args[0], leaf(3, 4, 8), torch.rand(3, 4, 1))
    with reporting() as report:
        assert_same(observe(run, args), observe(fn, args))
    assert set(shared_by(report())) == {DEPTH}


def test_layers_whose_weights_are_views_of_one_buffer_are_shared():
    """As under ZeRO-2, where all gradients would otherwise be alive at once."""
    model = Stack(checkpointed)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    assert model.layers[1].weight.storage_offset()
    x = leaf(3, 5, 8)
    with reporting() as report:
        loss = compiled(model)(x)[0]
    assert shared_by(report()) == [DEPTH]
    got, want = (torch.autograd.grad(y, list(model.parameters())) for y in (loss, model(x)[0]))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_weight_in_a_buffer_that_a_layer_changes_keeps_the_graph_whole():
    def clamping(layer, x, mask):
        with torch.no_grad():
            layer.weight.clamp_(max=0.5)
        return layer(x, mask)

    model = Stack(clamping)
    flat = nn.utils.parameters_to_vector(model.parameters()).detach()
    nn.utils.vector_to_parameters(flat, model.parameters())
    with reporting() as report:
        compiled(model, disable=["fuse"])(leaf(3, 5, 8))
    assert shared_by(report()) == []
    assert max(layer.weight.max() for layer in model.layers) == 0.5
