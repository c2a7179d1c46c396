"""A budget trades matmuls for memory, and changes no result."""

import copy

import pytest
import torch
from support import check, compiled, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_ascend_backend._common import notices

ROW = 4 * 32  # Bytes.
ROWS = 512


class Stack(nn.Module):
    def __init__(self, is_checkpointed=False, dropout=0.0):
        super().__init__()
        block = [nn.Linear(32, 128), nn.Tanh(), nn.Dropout(dropout), nn.Linear(128, 32)]
        self.blocks = nn.ModuleList(nn.Sequential(*copy.deepcopy(block)) for _ in range(4))
        self.is_checkpointed = is_checkpointed

    def forward(self, x):
        for block in self.blocks:
            x = x + (
                checkpoint(block, x, use_reentrant=False) if self.is_checkpointed else block(x)
            )
        return x.square().mean()


def repeated_matmuls(model, budget):
    report = check(lambda m, x: m(x), model, leaf(ROWS, 32), eager=None, activation_memory=budget)
    return sum(op.op == "aten.addmm" and op.phase == "backward" for op in report.eager_ops)


@pytest.mark.parametrize("budget", [2**30, pytest.param("auto", marks=pytest.mark.slow)])
def test_with_room_a_checkpoint_repeats_no_matmul(budget):
    assert repeated_matmuls(Stack(is_checkpointed=True), budget) == 0


@pytest.mark.slow
def test_with_no_budget_a_checkpoint_is_as_it_was():
    assert repeated_matmuls(Stack(is_checkpointed=True), None) == 4


@pytest.mark.slow
def test_without_checkpoints_the_cheapest_matmuls_are_repeated():
    assert 0 < repeated_matmuls(Stack(), 26 * ROWS * ROW) <= 4


@pytest.mark.slow
def test_too_little_gives_one_warning_with_the_least():
    notices._given.clear()
    with pytest.warns(UserWarning, match=r"needs at least \d\.\d\d MiB") as caught:
        assert repeated_matmuls(Stack(), 1000) >= 3
    assert sum("activation_memory" in str(own.message) for own in caught) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*activation_memory")
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_keeps_its_mask(is_checkpointed):
    model, x, found = Stack(is_checkpointed, dropout=0.5), leaf(ROWS, 32), []
    for run in (model, compiled(model, activation_memory=1000)):
        torch.manual_seed(0)
        found.append(torch.autograd.grad(run(x), [x, *model.parameters()]))
    torch.testing.assert_close(*found)


@pytest.mark.slow
def test_a_batch_that_would_not_fit_gets_a_new_plan():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    run, graphs = compiled(Stack(), dynamic=True, activation_memory=26 * ROWS * ROW), []
    for rows in (ROWS // 8, ROWS // 2, ROWS):
        run(leaf(rows, 32)).backward()
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert graphs == [1, 1, 2]
