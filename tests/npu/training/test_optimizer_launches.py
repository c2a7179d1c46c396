"""Clipping and an optimizer's step take a few launches, through a table on the device."""

from functools import partial

import pytest
import torch
from device_support import notices_given, npu_leaf, simulated_only
from optimizer_stories import STORIES, check_story
from optimizer_support import check_update, tables_in
from torch.optim import SGD, AdamW, NAdam, RMSprop

from torch_ascend_backend.simulator import generated, record_launches

slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make", "types", "tables"),
    [
        (partial(AdamW, lr=0.1), [torch.float32], 2),
        slow(partial(AdamW, lr=0.1, fused=True), [torch.float32], 2),
        slow(partial(AdamW, lr=0.1, foreach=True), [torch.bfloat16, torch.float32], 4),
        slow(partial(SGD, lr=0.1, momentum=0.9), [torch.float16, torch.float32], 4),
    ],
)
def test_steps_as_in_eager(make, types, tables):
    assert len(tables_in(check_update(make, device="npu", types=types))) >= tables


@pytest.mark.parametrize(
    "story", [STORIES[0], *map(slow, STORIES[1:])], ids=lambda story: story.__name__
)
def test_story(story):
    check_story(story, "npu")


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


def spoils_a_row(run_rows, launcher, columns, lengths, scalars):
    columns[-1][0].fill_(7)


def gives_each_core_one_row(run_rows, launcher, columns, lengths, scalars):
    cores = launcher.chip.cores
    first = [[column[:cores] for column in group] for group in (columns, scalars)]
    run_rows(launcher, first[0], lengths[:cores], first[1])


@simulated_only
@pytest.mark.parametrize("bug", [slow(spoils_a_row), gives_each_core_one_row])
def test_a_wrong_table_kernel_is_caught_and_replaced(bug, monkeypatch):
    run_rows = generated._TableLauncher.run_rows
    monkeypatch.setattr(generated._TableLauncher, "run_rows", lambda *args: bug(run_rows, *args))
    weights, step = stepper(70)
    before = [weight.detach().cpu() for weight in weights]
    with notices_given() as texts:
        step()
    assert any("adam_step" in text and "differs from eager" in text for text in texts)
    for weight, old in zip(weights, before):
        torch.testing.assert_close(weight.detach().cpu(), old * (1 - 1e-5) - 1e-3)
