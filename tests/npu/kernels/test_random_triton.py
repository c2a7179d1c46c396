"""Seeded random programs through the Triton emitter, against eager on the CPU."""

import pytest
from fuzz import check_seeds, compare
from random_programs import Input, Program


def test_random_programs():
    check_seeds(range(16), "npu")


@pytest.mark.slow
@pytest.mark.parametrize("first", range(16, 616, 30))
def test_many_random_programs(first):
    check_seeds(range(first, first + 30), "npu")


FOUND = {
    "a dynamic flip of the lanes": ("f32", (3, 5), "(a0 * 2).flip(1) + 1"),
    "a dynamic sum of integers": ("i32", (3, 5), "(a0 * 2).sum(1) * 0.5"),
    "a constant in a scalar maximum": ("f32", (1,), "torch.maximum(a0.clone().fill_(1.5), a0)"),
}


@pytest.mark.parametrize("name", FOUND)
def test_what_random_programs_have_found(name):
    dtype, shape, step = FOUND[name]
    inputs = [Input(shape, dtype, "dense", has_specials=False, requires_grad=False)]
    failure, report = compare(Program(0, inputs, [f"v0 = {step}"], ["v0"], dynamic=True), "npu")
    assert not failure
    assert report.kernels
