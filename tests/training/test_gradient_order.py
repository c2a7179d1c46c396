"""On one rank of many, weights get their gradients in eager's order, whatever was compiled."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import compiled, reporting
from torch import nn
from torch.utils.checkpoint import checkpoint
from training_support import LanguageModel, batches

import torch_ascend_backend as ascend
from torch_ascend_backend._compile import handover


@pytest.fixture(autouse=True)
def one_of_many():
    with mock.patch.object(handover, "ranks", mock.Mock(is_one_of_many=lambda: True)):
        yield


def order_of(model, loss):
    order = []
    hooks = [
        weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
        for name, weight in model.named_parameters()
        if weight.requires_grad
    ]
    loss().backward()
    for hook in hooks:
        hook.remove()
    return order


def check_order(model, fn):
    """Gives the passes that rewrote `fn`."""
    want = order_of(model, fn)
    with reporting() as report:
        assert order_of(model, compiled(fn, disable=["fuse"])) == want  # Kernels play no part.
    assert report().eager_ops
    return {rewrite.pass_name for rewrite in report().rewrites}


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


@pytest.mark.parametrize(
    ("layers", "call", "autocast"),
    [
        (1, nn.Module.__call__, False),
        pytest.param(1, nn.Module.__call__, True, marks=pytest.mark.slow),
        pytest.param(6, nn.Module.__call__, False, marks=pytest.mark.slow),
        pytest.param(4, checkpointed, False, marks=pytest.mark.slow),
    ],
)
def test_a_language_model_with_tied_weights(layers, call, autocast):
    model = LanguageModel(layers, call_block=call)
    model.head.weight = model.embedding.weight
    batch = next(batches())

    def loss():
        with torch.autocast("cpu", enabled=autocast):
            return model(*batch)

    assert ("repeated_layers" in check_order(model, loss)) == (layers > 1)


@pytest.mark.slow
def test_optimize():
    model = LanguageModel(2, call_block=checkpointed)
    batch = next(batches())
    want = order_of(model, lambda: model(*batch))
    ascend.optimize(model, {"strict": True})
    with reporting() as report:
        assert order_of(model, lambda: model(*batch)) == want
    assert report().kernels


def weights(count):
    return nn.ParameterList(torch.randn(4, 4) for _ in range(count))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, first, second, third):
        return x + first + second + third

    @staticmethod
    def backward(ctx, gradient):
        return (gradient,) * 4


@pytest.mark.parametrize("has_a_break", [False, True])
def test_weights_that_one_operator_reads(has_a_break):
    """Eager's order is then that of a heap."""
    w = weights(10)

    def loss():
        x = Product.apply(w[0].sin(), w[1], w[2], w[3])
        if has_a_break:
            torch._dynamo.graph_break()
        joined = torch.cat([w[position] for position in range(4, 10)])
        return F.linear(x, joined).sum()

    check_order(w, loss)


def test_a_weight_that_two_graphs_share():
    w = weights(4)

    def loss():
        x = w[0] @ w[1].sin()
        torch._dynamo.graph_break()
        return (x @ w[2] @ w[3] @ w[0] @ w[1]).sum()

    check_order(w, loss)


def test_a_weight_that_is_first_read_without_a_gradient():
    w = weights(4)

    def loss():
        with torch.no_grad():
            scale = w[2].norm()
        x = w[0] @ w[1] * scale * w[3].detach()
        torch._dynamo.graph_break()
        return (x @ w[2] @ w[3]).sum()

    check_order(w, loss)


@pytest.mark.slow
def test_layers_that_first_run_without_gradients():
    model = LanguageModel(4, call_block=checkpointed)
    batch = next(batches())

    def loss():
        with torch.no_grad():
            reference = model(*batch)
        return model(*batch) * reference

    assert "repeated_layers" in check_order(model, loss)


@pytest.mark.slow
def test_no_seam_parts_adapters_whose_matmuls_are_joined():
    """The least is handed on just before `middle`, whose turn lies between theirs."""
    shapes = [(2, 32), (4, 2), (64, 4), (2, 32), (64, 2)]
    layers = nn.ModuleList(nn.ParameterList(map(torch.randn, shapes)) for _ in range(8))
    start = torch.randn(3, 32)

    def loss():
        x = start
        for first_down, first_up, middle, second_down, second_up in layers:
            first = F.linear(F.linear(F.linear(x, first_down), first_up), middle)
            second = F.linear(F.linear(x, second_down), second_up)
            x = (first * second)[:, :32]
            for _ in range(12):
                x = x.tanh()
        return x.sum()

    assert {"adapters", "repeated_layers"} <= check_order(layers, loss)


@pytest.mark.slow
def test_lora_with_biases():
    from recipe_support import language_model, padded_batch, with_lora

    model = language_model("qwen2", num_hidden_layers=3, use_cache=False)
    model = with_lora(model, target_modules="all-linear", bias="all", r=4)
    batch = padded_batch(6)
    assert {"adapters", "repeated_layers"} <= check_order(model, lambda: model(**batch).loss)
