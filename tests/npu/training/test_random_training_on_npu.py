"""Seeded random training programs, on the device."""

import pytest
from fuzz_training import check_seeds, compare
from random_training import Program


def test_random_training_programs():
    assert {"attention", "written_out_attention"} <= check_seeds([107, 110], "npu")


@pytest.mark.slow
@pytest.mark.parametrize("first", range(120, 160, 10))
def test_many_random_training_programs(first):
    check_seeds(range(first, first + 10), "npu")


@pytest.mark.slow
def test_a_long_row_whose_stride_is_symbolic():
    """Unrolling it would need an offset that is a multiple of that stride."""
    program = Program(seed=6004, scores="normalised", loss="masked_token_losses")
    text, fired = compare(program, "npu")
    assert not text and "head_and_loss" in fired, text
