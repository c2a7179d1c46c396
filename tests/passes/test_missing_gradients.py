"""An output that gets no gradient costs no zeros, and changes no other gradient."""

from unittest import mock

import pytest
import torch
from head_cases import assert_agrees, results_of
from support import compiled, leaf
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ascend_backend._compile import graph_cache, pruned_backward, stages
from torch_ascend_backend._torch_private import features


class Zeros(TorchDispatchMode):
    """Notes the size of each tensor of zeros that is made in eager."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if "zero" in op.__name__ or "full" in op.__name__:
            self.sizes.append(result.numel())
        return result


def zeros_made(output):
    upstream = torch.ones_like(output)
    with Zeros() as zeros:
        output.backward(upstream)
    return zeros.sizes


def loss_and_features(x, w):
    hidden = (x @ w).tanh()
    return hidden.square().mean(), hidden, (hidden.t() @ x).relu().half()


def result_and_cache(x, w):
    keys = x @ w
    return (keys.sin() @ w.t()).exp(), keys.t()


class AddsOne(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sum(), x * 2

    @staticmethod
    def backward(ctx, first, second):
        return first * (second + 1).cos()


def not_linear(x, w):
    return AddsOne.apply(x @ w)


def halves(x, w):
    first, second = (x @ w).split(2, -1)
    return first.sum(), second * 2


@pytest.mark.parametrize("fn", [loss_and_features, result_and_cache, not_linear, halves])
def test_any_outputs_may_get_gradients(fn):
    step = compiled(fn, dynamic=None)
    for rows in (3, 5):
        inputs = [leaf(rows, 6), leaf(6, 4)]
        for roots in (slice(1), slice(None), slice(1, 2)):
            report = assert_agrees(step, fn, inputs, roots)
            is_pruned = "missing_gradients" in {rewrite.pass_name for rewrite in report.rewrites}
            assert is_pruned == (roots != slice(None))


@pytest.mark.parametrize("fn", [loss_and_features, result_and_cache])
def test_no_zeros_are_made(fn):
    inputs = [leaf(3, 6), leaf(6, 4)]
    assert zeros_made(compiled(fn)(*inputs)[0]) == []
    torch._dynamo.reset()
    assert 12 in zeros_made(compiled(fn, disable=["missing_gradients"])(*inputs)[0])


def two_heads(x, w, v):
    return (x @ w).square().mean(), (x @ v).tanh()


def two_losses(x, w, v):
    return (x @ w).square().mean(), (x @ v).tanh().sum()


def no_loss(x, w, v):
    return (x @ w).sin(), (x @ v).relu().flip(0)


def views_of_one_result(x, w, v):
    product = x @ w
    other = x @ v
    return product[:, :2], product[:, 2:], other[:1], other[1:]


def infinite_slope(x, w, v):
    y = (x * (torch.arange(len(x)) > 0)[:, None]) @ w
    return y.square().mean(), y.square().mean(-1).sqrt().mean() * v.sum()


def infinite_slope_behind_a_choice(x, w, v):
    y = (x * (torch.arange(len(x)) > 0)[:, None]) @ w
    return y.square().mean(), y.square().sqrt().where(y > 0, 0).cumsum(0) + v[0]


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm()


def nan_of_a_zero_gradient(x, w, v):
    y = x @ w
    return y.sin().sum(), Normalised.apply(y + v[0])


@pytest.mark.parametrize(
    "fn",
    [
        two_heads,
        two_losses,
        no_loss,
        views_of_one_result,
        infinite_slope,
        infinite_slope_behind_a_choice,
        nan_of_a_zero_gradient,
    ],
)
def test_an_unused_output_gives_neither_zeros_nor_nan(fn):
    inputs = [leaf(3, 6), leaf(6, 4), leaf(6, 4)]
    got = results_of(compiled(fn, fullgraph=True), inputs, slice(1))
    assert got["gradient 2"] is None
    torch.testing.assert_close(got, results_of(fn, inputs, slice(1)))


def test_none_passes_through_an_earlier_graph():
    def fn(x, w, v):
        side = (x @ v).sqrt()
        torch._dynamo.graph_break()
        return (x @ w).sin().sum(), side.cos()

    inputs = [leaf(3, 6), leaf(6, 4), leaf(6, 4)]
    got = results_of(compiled(fn), inputs, slice(1))
    assert got["gradient 2"] is None
    torch.testing.assert_close(got, results_of(fn, inputs, slice(1)), equal_nan=True)


def test_an_input_that_is_changed_and_then_unused():
    def fn(x, w, state):
        state.mul_(w)
        return x.sin().sum()

    x, w = leaf(4), leaf(4)
    compiled(fn)(x, w, leaf(4) * 1).backward()
    assert w.grad is None
    torch.testing.assert_close(x.grad, x.cos())


def test_very_many_sets_of_missing_gradients_run_in_eager(monkeypatch):
    monkeypatch.setattr(pruned_backward, "_MOST_FUSED", 1)
    inputs = [leaf(3, 6), leaf(6, 4), leaf(6, 4)]
    step = compiled(two_heads)
    assert_agrees(step, two_heads, inputs, slice(1))
    with pytest.warns(UserWarning, match="different sets of a graph's outputs"):
        report = assert_agrees(step, two_heads, inputs, slice(1, 2))
    assert {kernel.phase for kernel in report.kernels} == {"forward"}


def test_an_input_that_is_passed_through_keeps_its_own_backward():
    first = torch.compile(lambda x: (x * 2, x * 3), backend="aot_eager")

    def fn(x):
        return x.contiguous(), x.sum(), x.sin()

    x = leaf(4)
    compiled(fn)(first(x)[0])[1].backward()
    assert torch.equal(x.grad, torch.full((4,), 2.0))


@pytest.mark.skipif(not features.GRAPH_CACHE.is_available, reason="this torch stores no graphs")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_from_the_cache_can_still_be_pruned(dynamic, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(graph_cache, "_SMALLEST", 1)
    inputs = [leaf(3, 6), leaf(6, 4), leaf(6, 4)]
    assert_agrees(compiled(two_heads, dynamic), two_heads, inputs, slice(1))
    torch._dynamo.reset()
    with mock.patch.object(stages, "compile_graph", wraps=stages.compile_graph) as compiling:
        step = compiled(two_heads, dynamic)
        assert_agrees(step, two_heads, inputs, slice(1))
        assert compiling.call_count == 0
        assert results_of(step, inputs, slice(1, 2))["gradient 1"] is None
        assert_agrees(step, two_heads, inputs, slice(1, 2))
        assert [call.args[1] for call in compiling.call_args_list] == ["backward"]
