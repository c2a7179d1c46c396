"""The checker that every other test relies on can itself fail."""

import handmade_ir
import pytest
import sympy

from torch_ascend_backend.kernels import ir
from torch_ascend_backend.kernels.ir.checker import violations


def first_loop(kernel):
    return kernel.stages[0][0].reduction_loops[0]


DAMAGE = {
    "workers": lambda kernel: setattr(kernel.stages[0][0], "workers", 0),
    "not defined": lambda kernel: first_loop(kernel).values.clear(),
    "not an argument": lambda kernel: setattr(kernel, "buffers", kernel.buffers[1:]),
    "accessed as int32": lambda kernel: setattr(first_loop(kernel).values[0], "dtype", "int32"),
    "exactly the axes": lambda kernel: setattr(kernel.stages[1][0].writes[0], "at", ir.Affine()),
    "in the stage": lambda kernel: kernel.stages[0].extend(kernel.stages.pop()),
    "neither a number": lambda kernel: setattr(
        first_loop(kernel), "axes", (ir.Axis(9, sympy.Symbol("s0")),)
    ),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damage_is_found(words):
    kernel = handmade_ir.column_reduction("sum", "float32", 100, 8, workers=4)
    assert violations(kernel) == []
    DAMAGE[words](kernel)
    assert any(words in text for text in violations(kernel))
