import pytest
import torch

from torch_ascend_backend._compile import stages
from torch_ascend_backend.kernels.ir.checker import violations
from torch_ascend_backend.kernels.ir.printer import text_of

pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def every_kernel_is_well_formed(monkeypatch):
    generate, found = stages.generate, []

    def checking(*args):
        program = generate(*args)
        for plan in program.kernels:
            found.extend(f"{text}:\n{text_of(plan.kernel)}" for text in violations(plan.kernel))
        return program

    monkeypatch.setattr(stages, "generate", checking)
    yield
    assert not found, found[0]  # Here, since the backend would contain an exception.


@pytest.fixture(autouse=True)
def fresh_compiler_and_seed():
    torch._dynamo.reset()
    torch.manual_seed(0)
