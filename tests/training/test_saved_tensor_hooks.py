"""Compiling saves nothing for autograd, so the first call may come inside a checkpoint."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, compiled, leaf, observe, reporting
from torch import nn
from torch.utils.checkpoint import checkpoint


def block(x, q_down, q_up, v_down, v_up):
    q = x + F.linear(F.linear(x, q_down), q_up) / 8
    v = x + F.linear(F.linear(x, v_down), v_up) / 8
    return F.scaled_dot_product_attention(q, x, v, is_causal=True)


def test_a_checkpoint_around_a_compiled_block():
    args = leaf(2, 2, 6, 16), leaf(2, 16), leaf(16, 2), leaf(2, 16), leaf(16, 2)
    run = compiled(block)
    with reporting() as report:
        got = observe(lambda *xs: checkpoint(run, *xs, use_reentrant=False), args)
    assert_same(got, observe(block, args))
    assert "adapters" in {rewrite.pass_name for rewrite in report().rewrites}


def test_hooks_see_the_same_real_tensors_in_the_first_call_as_in_the_second():
    def fn(layers, x):
        for layer in layers:
            y = layer(x)
            y = y * torch.sigmoid(y * 1.7) + y.tanh() * 0.5
            x = x + y * torch.rsqrt(y.square().mean(-1, keepdim=True) + 1) * 0.5
        return x

    def saved_by_a_call():
        saved = []

        def pack(tensor):
            saved.append((type(tensor), tensor.shape))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            run(layers, x).sum().backward()
        return saved

    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(8))
    x = leaf(4, 16)
    run = compiled(fn)
    with reporting() as report:
        first = saved_by_a_call()
    assert first == saved_by_a_call()
    assert "repeated_layers" in {rewrite.pass_name for rewrite in report().rewrites}


@pytest.mark.skipif(torch.__version__ < "2.10", reason="Dynamo always tries its latest graph first")
def test_a_second_run_takes_the_graph_of_the_first_though_a_wider_one_came_between():
    def scaled(x, scale):
        return (x * scale).tanh() * x

    def two_layers(layer):
        def model(x):
            for scale in (0.5, 1.5):  # Dynamo makes it an input of the second graph.
                x = checkpoint(layer, x, scale, use_reentrant=False)
            return x

        return model

    args = (leaf(4, 3),)
    assert_same(
        observe(two_layers(compiled(scaled, dynamic=None)), args), observe(two_layers(scaled), args)
    )
