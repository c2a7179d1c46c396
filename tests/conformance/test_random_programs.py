"""Seeded random programs through the C emitter."""

import pytest
from random_programs import Input, Program, check_seeds, compare

from torch_ascend_backend.kernels.ir import ops


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_random_programs(first):
    check_seeds(range(first, first + 10))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(40, 2000, 40))
def test_many_random_programs(first):
    check_seeds(range(first, first + 40))


def test_a_wrong_kernel_is_noticed(monkeypatch):
    monkeypatch.setitem(ops.OPS, "tanh", ops.Op("1.0001f * tanh_f({0})", None))
    inputs = [Input((3, 17), "f32", "dense", has_specials=False, requires_grad=False)]
    failure, _ = compare(Program(0, inputs, "def program(a0): return [a0.tanh()]"))
    assert "output 0" in failure
