"""Seeded random programs through the Triton emitter, against eager on the CPU."""

import pytest
from fuzz import check_seeds


def test_random_programs():
    check_seeds(range(16), "npu")


@pytest.mark.slow
@pytest.mark.parametrize("first", range(16, 616, 30))
def test_many_random_programs(first):
    check_seeds(range(first, first + 30), "npu")
