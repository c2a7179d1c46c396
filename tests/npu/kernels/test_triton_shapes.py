"""Every shape of kernel, lowered from PyTorch and run as Triton between guard cells."""

import pytest
import torch
from guarded_npu import CHIP, SMALL_CHIP, GuardedNpu, launched
from support import assert_same, check, compiled, observe, use_target
from triton_cases import DYNAMIC, DYNAMIC_SIZES, FUSED_WHOLE, SHAPES


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    launched.clear()


@pytest.mark.parametrize(
    "chip", [SMALL_CHIP, pytest.param(CHIP, marks=pytest.mark.slow)], ids=["small", "real"]
)
@pytest.mark.parametrize("name", SHAPES)
def test_shape_matches_eager(name, chip):
    function, arguments = SHAPES[name]
    with use_target(GuardedNpu(chip)):
        report = check(function, *arguments(), kernels=1 if name in FUSED_WHOLE else None)
    assert len(launched) >= len(report.kernels)
    if chip is SMALL_CHIP and name.endswith(("held", "looped")):
        assert any("for start" in program.body for program in launched) == name.endswith("looped")


@pytest.mark.parametrize("name", DYNAMIC)
def test_symbolic_sizes_match_eager(name):
    function, arguments = DYNAMIC[name]
    with use_target(GuardedNpu(SMALL_CHIP)):
        fused = compiled(function, dynamic=True)
        for sizes in DYNAMIC_SIZES:
            inputs = arguments(*sizes)
            assert_same(observe(fused, inputs), observe(function, inputs))
            assert launched and all("n0" in program.signature for program in launched)
            launched.clear()


@pytest.mark.parametrize("name", ["elu", "selu", "relu6", "hardswish"])
def test_gradients_that_the_host_leaves_in_eager(name):
    # Whole vectors: at NaN, eager's scalar tails disagree with its vector loops.
    x = torch.tensor([torch.nan, -100, -2.5, -0.25, 0.25, 1, 7.25, 100] * 8, requires_grad=True)
    with use_target(GuardedNpu(CHIP)):
        check(lambda x: getattr(torch.nn.functional, name)(x), x, kernels=2)


def test_softmax_of_infinities_and_nan_is_as_in_eager():
    scores = torch.randn(4, 50)
    scores[0], scores[1, :20], scores[2, 3], scores[3, -1] = (
        -torch.inf,
        -torch.inf,
        torch.inf,
        torch.nan,
    )
    with use_target(GuardedNpu(CHIP)):
        check(lambda x: (x * 2).softmax(-1), scores, kernels=1)
    assert len(launched) == 1


@pytest.mark.parametrize("label", [9, -1, 2**32 + 1])
def test_a_label_out_of_range_makes_the_loss_nan(label):
    with use_target(GuardedNpu(CHIP)):
        loss = compiled(torch.nn.functional.cross_entropy)(
            torch.randn(2, 9), torch.tensor([0, label])
        )
    assert launched and loss.isnan()
