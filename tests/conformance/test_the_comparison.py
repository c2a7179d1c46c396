"""The comparison that the other tests rely on can fail."""

import pytest
import torch
from support import assert_same


@pytest.mark.parametrize(
    ("dtype", "tol", "size"),
    [(torch.float32, None, 2e-5), (torch.float32, 1e-2, 1e-3), (torch.bfloat16, None, 1e-3)],
)
def test_a_small_gradient_may_not_be_a_quarter_too_large(dtype, tol, size):
    gradient = (torch.randn(20) * size).to(dtype)
    assert_same({"gradients": [gradient.clone()]}, {"gradients": [gradient]}, tol)
    with pytest.raises(AssertionError):
        assert_same({"gradients": [gradient * 1.25]}, {"gradients": [gradient]}, tol)


def test_a_gradient_that_is_only_rounding_passes_beside_a_real_one():
    real = torch.randn(20)
    got, want = ({"gradients": [real, torch.randn(20) * 1e-6]} for _ in range(2))
    assert_same(got, want, tol=1e-3)


def test_zeros_are_not_none():
    """An optimizer decays a weight with a gradient of zeros, and skips one with none."""
    with pytest.raises(AssertionError, match="None"):
        assert_same({"gradients": [torch.zeros(3)]}, {"gradients": [None]})
