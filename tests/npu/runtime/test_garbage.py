"""What Dynamo leaves behind holds no device memory once the backward has begun."""

import gc
import weakref

import torch
from device_support import npu_leaf
from support import compiled

from torch_ascend_backend._runtime import garbage


def test_a_cycle_that_tracing_left_is_collected_before_the_backward(monkeypatch):
    monkeypatch.setattr(garbage, "_WORTH_COLLECTING", 1)
    cycle = [torch.ones(4, device="npu")]
    cycle.append(cycle)
    held = weakref.ref(cycle[0])
    loss = compiled(lambda x: x.sum())(npu_leaf(4))
    gc.disable()
    try:
        del cycle
        assert held() is not None
        loss.backward()
        assert held() is None
    finally:
        gc.enable()
