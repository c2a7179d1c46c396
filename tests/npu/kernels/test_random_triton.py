"""Seeded random programs through the Triton emitter, against eager on the CPU."""

import pytest
from random_programs import check_seeds

from torch_ascend_backend import _targets


@pytest.fixture(autouse=True)
def every_group_is_a_kernel(monkeypatch):
    monkeypatch.setattr(_targets, "FUSION_MUST_PAY", False)


def check_on_npu(seeds):
    check_seeds(seeds, "npu", most_cells=3000, verify="off", tune=False)


def test_random_programs():
    check_on_npu(range(16))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(16, 616, 30))
def test_many_random_programs(first):
    check_on_npu(range(first, first + 30))
