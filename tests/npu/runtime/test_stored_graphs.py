"""The graph cache and the gate, with tensors on an NPU."""

import pytest
import torch
from device_support import npu_leaf, on_npu
from recipe_support import language_model, one_step, padded_batch, with_checkpointing, with_lora
from support import assert_same, compiled, reporting
from torch._dynamo.utils import counters

from torch_ascend_backend._common import cache
from torch_ascend_backend._compile import graph_cache
from torch_ascend_backend._torch_private import features

needs_cache = pytest.mark.skipif(not features.GRAPH_CACHE.is_available, reason="needs torch 2.13")


@pytest.fixture
def stored(monkeypatch):
    """Graphs are kept here. The usual folder stays, since the simulator lives in it."""
    graphs, read, write = {}, cache.read, cache.write
    monkeypatch.setattr(graph_cache, "_SMALLEST", 0)
    monkeypatch.setattr(
        cache, "read", lambda kind, key: graphs.get(key) if kind == "graphs" else read(kind, key)
    )
    monkeypatch.setattr(
        cache,
        "write",
        lambda kind, *entry: graphs.update([entry]) if kind == "graphs" else write(kind, *entry),
    )
    counters.clear()
    return counters["aot_autograd"]


@needs_cache
def test_a_stored_graph_follows_the_current_device(stored):
    if torch.npu.device_count() < 2:
        pytest.skip("needs two devices")
    batch = torch.randn(8, 8)
    for index in (0, 1, 0):
        torch._dynamo.reset()
        with torch.npu.device(index):
            got = compiled(lambda x: x.to("npu").sin() + 1, tune=False)(batch)
        assert got.device.index == index
        torch.testing.assert_close(got.cpu(), batch.sin() + 1)
    assert stored["autograd_cache_hit"] == 1


@needs_cache
@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_every_piece_of_a_fine_tuned_model_is_served(stored, dynamic):
    def step():
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = with_lora(with_checkpointing(language_model(num_hidden_layers=2))).npu()
        options = {"strict": True, "tune": False, "verify": "off"}
        model.compile(backend="ascend", dynamic=dynamic, options=options)
        return one_step(model, batch)

    batch = padded_batch(16, device="npu")
    first, graphs = step(), stored["ok"]  # Not the attempts that Dynamo restarted.
    assert_same(step(), first, tol=0)
    assert stored["autograd_cache_hit"] == graphs > 0


def test_tensors_that_were_saved_on_the_cpu():
    def gradients(call):
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            out = call(x, weight)
        return torch.autograd.grad(out.sum(), (x, weight))

    def fn(x, weight):
        return (x * weight).sin() + 1

    x, weight = on_npu(6, 4).t().requires_grad_(), npu_leaf(4, 6)
    with reporting() as report:
        got = gradients(compiled(fn, tune=False))
    torch.testing.assert_close(got, gradients(fn))
    assert [kernel.phase for kernel in report().kernels] == ["forward", "backward"]
