"""The device's own count of memory stays within `activation_memory`."""

import pytest
import torch
from device_support import notices_given, on_npu
from support import compiled
from torch import nn

MIB = 2**20


def peak_of(run, model, x):
    for _ in range(2):  # The first call also verifies and tunes.
        model.zero_grad()
        before = torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        run(x).backward()
    return torch.npu.max_memory_allocated() - before, [p.grad.cpu() for p in model.parameters()]


@pytest.mark.slow
def test_the_peak_is_within_the_budget_and_the_least_is_enough():
    blocks = [
        nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.SiLU(), nn.Linear(128, 32))
        for _ in range(6)
    ]
    model, x = nn.ModuleList(blocks).to("npu"), on_npu(2, 512, 32)

    def loss(x):
        for block in model:
            x = x + block(x)
        return x.square().mean()

    def within(budget):
        torch._dynamo.reset()
        with notices_given() as texts:
            peak, grads = peak_of(compiled(loss, activation_memory=int(budget)), model, x)
        torch.testing.assert_close(grads, wanted, rtol=1e-4, atol=1e-5)
        return peak, texts

    eager, wanted = peak_of(loss, model, x)
    peak, texts = within(0.6 * eager)
    assert peak <= 0.6 * eager and not texts
    _, (text,) = within(1000)
    least = (float(text.partition("at least ")[2].split()[0]) + 0.01) * MIB
    peak, texts = within(least)
    assert 0.8 * least < peak <= least < 0.4 * eager and not texts
