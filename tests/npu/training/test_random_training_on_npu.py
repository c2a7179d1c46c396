"""Seeded random training programs, on the device."""

import pytest
from fuzz_training import check_seeds


def test_random_training_programs():
    assert {"attention", "written_out_attention"} <= check_seeds([107, 110], "npu")


@pytest.mark.slow
@pytest.mark.parametrize("first", range(120, 160, 10))
def test_many_random_training_programs(first):
    check_seeds(range(first, first + 10), "npu")
