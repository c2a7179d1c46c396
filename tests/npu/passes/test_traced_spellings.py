"""Operators that the user never wrote, but that Dynamo, autocast or tracing put in the graph."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from device_support import eager_ops, npu_leaf, on_npu
from support import assert_same, check, observe
from torch import nn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_updates_with_a_coefficient_are_one_kernel(dtype):
    def fn(square, grad, rate):
        square = (square.abs() + 1).addcmul_(grad, grad, value=0.1)
        return (grad * 2).addcdiv_(grad, square.sqrt(), value=-0.3).add_(square, alpha=rate)

    args = on_npu(8, 64, dtype=dtype), on_npu(8, 64, dtype=dtype), torch.tensor(0.25)
    check(fn, *args, kernels=1, tune=False)


def test_the_casts_of_autocast_join_their_neighbours():
    def fn(x):
        with torch.autocast("npu", torch.bfloat16):
            return (x * 2).softmax(-1) + 1

    report = check(fn, npu_leaf(8, 64, dtype=torch.bfloat16), kernels=2, tune=False)
    assert any(op.endswith("npu_dtype_cast") for op in report.kernels[0].ops)


@pytest.mark.parametrize("disable", [[], ["fuse"]])
def test_instance_norm_stays_on_the_npu(disable):
    norm, x = nn.InstanceNorm2d(4, affine=True).npu(), npu_leaf(2, 4, 8, 8)
    options = {"kernels": 0} if disable else {}
    report = check(
        lambda norm, x: norm(x).relu(), norm, x, eager=None, tol=1e-4, disable=disable, **options
    )
    assert not [op for op in report.eager_ops if "on the CPU" in op.reason]
    assert ("native_batch_norm" in eager_ops(report)) == bool(disable)


@pytest.mark.parametrize("approximate, is_left", [(1, False), (0, True)])
def test_geglu_has_the_values_and_gradients_of_its_formula(approximate, is_left):
    def fused(x):
        return torch_npu.npu_geglu(x * 2, -1, approximate, is_left)[0].tanh() + 1

    def formula(x):
        value, gate = (x * 2).chunk(2, -1)[:: -1 if is_left else 1]
        return (value * F.gelu(gate, approximate="tanh" if approximate else "none")).tanh() + 1

    x = npu_leaf(2, 8, 32)
    want = observe(lambda x: formula(x.cpu()).npu(), [x])
    assert_same(observe(fused, [x]), want, tol=1e-3)
    assert "npu_geglu_grad" in eager_ops(check(fused, x, eager=None, tune=False))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_histc_counts_integers(dtype):
    experts = torch.randint(8, (64,), dtype=dtype)
    counts = torch.histc(experts.npu(), bins=8, min=0, max=7)
    assert counts.dtype == dtype and counts.tolist() == experts.bincount(minlength=8).tolist()
