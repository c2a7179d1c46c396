"""Seeded random training programs, on the host. tests/npu has others."""

import pytest
import torch
from fuzz_training import check_seeds, compare, shrunk
from random_training import Program

from torch_ascend_backend._update import formulas


def test_random_training_programs():
    assert {"adapters", "head_and_loss", "clip kernel"} <= check_seeds([3])


@pytest.mark.slow
@pytest.mark.parametrize("first", range(100, 140, 10))
def test_many_random_training_programs(first):
    check_seeds(range(first, first + 10))


@pytest.mark.slow
def test_a_wrong_update_is_noticed_and_its_program_shrunk(monkeypatch):
    monkeypatch.setattr(formulas, "_clipped", lambda grad, *numbers: grad * 1.0)
    program = Program(0, loss="entropy", update="clip and step", listing="two groups")
    assert "clipped gradient" in compare(program)[0]
    small = shrunk(program).choices()
    assert "update" in small and "listing" not in small


@pytest.mark.skipif(torch.__version__ < "2.9", reason="a checkpoint is not stopped early")
def test_a_checkpointed_block_whose_late_result_is_a_view():
    """The side output is a linear layer's, which is computed after the forward's pause."""
    choices = {"side": "votes", "side_use": "in the loss", "checkpoints": "non-reentrant"}
    text, fired = compare(Program(0, **choices, way="by block"))
    assert not text and "early_stop" in fired, text


def test_a_random_program_whose_padding_is_skipped():
    choices = {"attention": "boolean_mask", "mask": "padded", "padding": "left", "adapters": "both"}
    choices |= {"loss": "two_masks", "logits": "returned", "skip_padding": True}
    text, fired = compare(Program(0, **choices))
    assert not text and "padding in the layers" in fired, text
