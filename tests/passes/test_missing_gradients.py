"""An output that gets no gradient costs no zeros, and one that gets a gradient is still right."""

from unittest import mock

import pytest
import torch
from head_cases import assert_agrees, results_of
from support import compiled, leaf
from torch.utils._python_dispatch import TorchDispatchMode

from torch_ascend_backend import _stages, _torch_private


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
            is_lean = "missing_gradients" in {rewrite.pass_name for rewrite in report.rewrites}
            assert is_lean == (roots == slice(1))


@pytest.mark.parametrize("fn", [loss_and_features, result_and_cache])
def test_no_zeros_are_made(fn):
    inputs = [leaf(3, 6), leaf(6, 4)]
    assert zeros_made(compiled(fn)(*inputs)[0]) == []
    torch._dynamo.reset()
    assert 12 in zeros_made(compiled(fn, disable=["missing_gradients"])(*inputs)[0])


def test_a_weight_that_only_feeds_such_an_output_gets_zeros():
    """As under any `torch.compile`: DDP expects a gradient for all that a graph reads."""

    def fn(x, w):
        return x.square().sum(), (x @ w).sigmoid()

    results = results_of(compiled(fn), [leaf(3, 6), leaf(6, 4)], slice(1))
    assert torch.equal(results["gradient 1"], torch.zeros(6, 4))


def test_an_input_that_is_passed_through_keeps_its_own_backward():
    first = torch.compile(lambda x: (x * 2, x * 3), backend="aot_eager")

    def fn(x):
        return x.contiguous(), x.sum(), x.sin()

    x = leaf(4)
    compiled(fn)(first(x)[0])[1].backward()
    assert torch.equal(x.grad, torch.full((4,), 2.0))


@pytest.mark.slow
@pytest.mark.skipif(not _torch_private.CAN_CACHE_GRAPHS, reason="this torch stores no graphs")
def test_both_backwards_come_from_the_cache():
    def fn(x, w):
        for _ in range(50):  # A smaller graph is not stored.
            x = x.sin()
        return loss_and_features(x, w)

    inputs = [leaf(3, 6), leaf(6, 4)]
    compiled(fn)(*inputs)
    torch._dynamo.reset()
    with mock.patch.object(_stages, "compile_graph", side_effect=AssertionError):
        step = compiled(fn)
        assert zeros_made(step(*inputs)[0]) == []
        assert_agrees(step, fn, inputs)
