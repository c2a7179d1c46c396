"""Seeded random programs through the C emitter."""

import pytest
from fuzz import check_seeds, compare, shrunk
from random_programs import Input, Program

from torch_ascend_backend.kernels.ir import ops


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_random_programs(first):
    check_seeds(range(first, first + 10))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(30, 430, 40))
def test_many_random_programs(first):
    check_seeds(range(first, first + 40))


def test_a_wrong_kernel_is_noticed_and_its_program_shrunk(monkeypatch):
    monkeypatch.setitem(ops.OPS, "tanh", ops.Op("1.0001f * tanh_f({0})", None))
    inputs = [Input((3, 4), "f32", "transposed", has_specials=False, requires_grad=False)]
    program = Program(0, inputs, ["v0 = a0.flip(0)", "v1 = v0.tanh()", "v2 = -a0"], ["v1", "v2"])
    assert "output 0" in compare(program)[0]
    small = shrunk(program)
    assert (small.lines, small.returned) == (["v1 = a0.tanh()"], ["v1"])
    assert (small.inputs[0].shape, small.inputs[0].layout) == ((2, 2), "dense")
