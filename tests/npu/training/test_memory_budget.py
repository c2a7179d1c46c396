"""By the device's own count, a step stays within `activation_memory`, and "auto" always fits."""

import contextlib

import pytest
import torch
from budget_support import WIDTH, Stack, with_budget
from device_support import notices_given, npu_leaf
from recipe_support import language_model, padded_batch, with_checkpointing
from versions import needs_torch

from torch_ascend_backend.simulator import record_launches

pytestmark = [pytest.mark.slow, needs_torch("2.9", "a checkpoint around a graph cannot be seen")]

MIB = 2**20
DEPTH = 6
WAYS = [("plain", "line"), ("plain", "optimize"), ("reentrant", "optimize")]


def on_device(checkpoints, way, budget):
    model = Stack(checkpoints, DEPTH).to("npu")
    return model if way == "eager" else with_budget(model, way, budget, verify="off", tune=False)


def third_step(model):
    """Its peak, its arithmetic, its gradients, and all warnings so far."""
    torch.manual_seed(0)
    x = npu_leaf(1024, WIDTH)
    with notices_given() as texts:
        for _ in range(3):
            model.zero_grad()
            x.grad = None
            before = torch.npu.memory_allocated()
            torch.npu.reset_peak_memory_stats()
            with record_launches() as launches:
                model(x).backward()
    peak = torch.npu.max_memory_allocated() - before
    return peak, launches.flops, [p.grad.cpu() for p in model.parameters()], texts


@pytest.mark.parametrize(("checkpoints", "way"), [*WAYS, (None, "line"), (None, "optimize")])
def test_the_peak_is_within_the_budget_and_more_room_is_less_work(checkpoints, way):
    saving_all, least_work, wanted, _ = third_step(on_device(None, "eager", None))
    _, most_work, _, (text,) = third_step(on_device(checkpoints, way, 1000))
    least = (float(text.partition("at least ")[2].split()[0]) + 0.01) * MIB
    assert least < 0.5 * saving_all

    work = []
    for budget in (least, least + 2 * MIB, 100 * MIB):
        peak, flops, grads, texts = third_step(on_device(checkpoints, way, budget))
        assert peak <= budget and not texts
        torch.testing.assert_close(grads, wanted, rtol=1e-3, atol=1e-3)
        work.append(flops)
    assert most_work >= work[0] > work[1] > work[2] == least_work


def test_experts_are_multiplied_once():
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = language_model("qwen3_moe", num_hidden_layers=1, use_cache=False, **sizes)
    model = with_checkpointing(model).to("npu", torch.bfloat16)
    with_budget(model, "optimize", "auto", verify="off", tune=False)
    products = []
    gradients = []
    for _ in range(2):  # The first step keeps nothing.
        model.zero_grad()
        with record_launches() as launches:
            model(**padded_batch(9, device="npu")).loss.backward()
        products.append(sum("GroupedMatmul" in name for name in launches))
        gradients.append([p.grad.cpu() for p in model.parameters()])
    assert products[0] >= 8 and products[1] == 6  # The first step also tries the operator.
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@contextlib.contextmanager
def device_of(size):
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    torch.npu.set_per_process_memory_fraction(size / torch.npu.mem_get_info()[1])
    try:
        yield
    finally:
        torch.npu.set_per_process_memory_fraction(1.0)


def hard_job(model):
    """The arithmetic of each step. The rows are small, but for a head that runs in eager."""

    def step(rows, forwards=1):
        with record_launches() as launches:
            losses = [model(npu_leaf(rows, WIDTH)) for _ in range(forwards)]
            logits = torch.empty(rows, 512, device="npu")
            del logits
            sum(losses).backward()
        return launches.flops

    work = [step(4096), step(4100)]
    optimizer_state = torch.empty(64 * MIB, dtype=torch.uint8, device="npu")
    work += [step(4096), step(4096, forwards=6), step(32768), step(32768), step(4096)]
    del optimizer_state
    return work


@pytest.mark.parametrize(("checkpoints", "way"), WAYS)
def test_auto_fits_wherever_no_budget_does(checkpoints, way):
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    without = hard_job(on_device(checkpoints, way, None))
    with device_of(torch.npu.max_memory_reserved() + MIB):
        work = hard_job(on_device(checkpoints, way, "auto"))
    assert work[2] < without[2] and work[3] < without[3] and work[5] == without[5]


def test_that_job_does_not_fit_if_all_is_kept():
    torch.npu.empty_cache()
    torch.npu.reset_peak_memory_stats()
    hard_job(on_device("plain", "optimize", None))
    size = torch.npu.max_memory_reserved() + MIB
    with device_of(size), pytest.raises(RuntimeError, match="out of memory"):
        hard_job(on_device("plain", "optimize", 2**40))
