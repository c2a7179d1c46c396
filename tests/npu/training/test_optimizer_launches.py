"""Clipping and an optimizer's step take a few launches, through a table on the device."""

from functools import partial

import pytest
import torch
from device_support import notices_given, npu_leaf, simulated_only
from optimizer_support import check_update, tables_in
from torch.optim import SGD, AdamW, NAdam, RMSprop

from torch_ascend_backend.kernels.ascend.table import TableLauncher
from torch_ascend_backend.simulator import record_launches

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make", "types", "tables"),
    [
        (partial(AdamW, lr=0.1), [torch.float32], 2),
        slow(partial(AdamW, lr=0.1, fused=True), [torch.float32], 3),
        slow(partial(AdamW, lr=0.1, foreach=True), [torch.bfloat16, torch.float32], 5),
        slow(partial(SGD, lr=0.1, momentum=0.9), [torch.float16, torch.float32], 4),
    ],
)
def test_steps_as_in_eager(make, types, tables):
    assert len(tables_in(check_update(make, device="npu", types=types))) >= tables


@pytest.mark.slow
@pytest.mark.parametrize("kind", [RMSprop, NAdam])
def test_other_optimizers(kind):
    check_update(partial(kind, lr=0.1), graphs=None, device="npu", steps=2, copies=1)


def stepper(count, **options):
    weights = [npu_leaf(4 + n % 3, 8) for n in range(count)]
    optimizer = AdamW(weights)

    def step():
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    run = torch.compile(step, backend="ascend", options=options)

    def with_new_gradients():
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        with record_launches() as names:
            run()
        return list(names)

    return weights, with_new_gradients


@simulated_only
@pytest.mark.parametrize("count", [5, 70])
def test_launches_do_not_grow_with_the_tensors(count):
    _, step = stepper(count, strict=True)
    step()
    assert len(step()) == 5


@simulated_only
@pytest.mark.slow
def test_a_wrong_table_kernel_is_caught_and_replaced(monkeypatch):
    monkeypatch.setattr(
        TableLauncher, "run_rows", lambda self, columns, *_: columns[-1][0].fill_(7)
    )
    weights, step = stepper(5)
    before = [weight.detach().cpu() for weight in weights]
    with notices_given() as texts:
        step()
    assert any("adam_step" in text and "differs from eager" in text for text in texts)
    for weight, old in zip(weights, before):
        torch.testing.assert_close(weight.detach().cpu(), old * (1 - 1e-5) - 1e-3)
