"""Tuning, and the vendor operators that it weighs and that serve when Triton is missing."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from device_support import clock_model, eager_ops, notices_given, npu_leaf, on_npu, simulated_only
from support import assert_same, check, compiled, in_float64, observe, reporting

import torch_ascend_backend as ascend
from torch_ascend_backend._runtime import npu_device
from torch_ascend_backend.kernels.ascend.target import NpuTarget
from torch_ascend_backend.simulator import record_launches

VENDOR_OPS = ["npu_rms_norm", "npu_rms_norm_backward"]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(tmp_path))


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setattr(NpuTarget, "unavailable", lambda _: "triton-ascend is not installed")


def chain(x):
    return (x * 2 + 1).tanh()


def rstd(x, epsilon=1e-6):
    return torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + epsilon)


def llama_norm(x, weight):
    wide = x.float()
    return weight * (wide * rstd(wide)).to(x.dtype)


def launches_of_a_later_step(fn, *args):
    observe(fn, args)
    with record_launches() as names:
        output = fn(*args)
        if output.requires_grad:
            torch.autograd.grad(output, args, output.detach())
    return names


def test_the_choice_is_shown_and_the_result_is_right(empty_cache):
    x, fn = on_npu(8, 64), compiled(chain)
    text = " ".join(ascend.explain(fn, x).details().split())
    assert "uning chose" in text and "the kernel" in text and "the original operators" in text
    torch.testing.assert_close(fn(x), chain(x))


@simulated_only
@pytest.mark.parametrize(
    ("generated_us", "tune", "count"), [(1, True, 1), (99, True, 3), (99, False, 1)]
)
def test_the_fastest_is_kept(generated_us, tune, count, empty_cache):
    with clock_model(launch_us=10, generated_launch_us=generated_us):
        names = launches_of_a_later_step(compiled(chain, tune=tune), on_npu(8, 64))
    assert len(names) == count
    assert all(name.startswith("fused_" if count == 1 else "aclnn") for name in names)


@simulated_only
def test_the_choice_is_read_back_from_disk(empty_cache):
    x = on_npu(8, 64)
    with clock_model(generated_launch_us=99):
        compiled(chain)(x)
    torch._dynamo.reset()
    with mock.patch.object(npu_device, "microseconds", wraps=npu_device.microseconds) as timer:
        assert len(launches_of_a_later_step(compiled(lambda y: chain(y)), x)) == 3
        assert timer.call_count == 0
        assert len(launches_of_a_later_step(compiled(chain), on_npu(9, 64))) == 1
        assert timer.call_count > 0


def test_timing_changes_no_input(empty_cache):
    x = on_npu(8, 64)
    expected = chain(x)
    with reporting() as report:
        compiled(lambda x: x.copy_(chain(x)), verify="off")(x)
    torch.testing.assert_close(x, expected)
    assert "uning chose" in str(report())


@simulated_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_vendor_operators_win_when_they_are_fastest(dtype, empty_cache):
    args, fn = (npu_leaf(4, 32, 256, dtype=dtype), npu_leaf(256, dtype=dtype)), compiled(llama_norm)
    with clock_model(generated_launch_us=30), reporting() as report:
        assert launches_of_a_later_step(fn, *args)[:2] == ["aclnnRmsNorm", "aclnnRmsNormGrad"]
    assert {op.reason.split()[2] for op in report().eager_ops} == set(VENDOR_OPS)
    assert_same(observe(fn, args), observe(llama_norm, args), precise=in_float64(llama_norm, args))


@simulated_only
def test_a_vendor_operator_that_is_wrong_is_not_chosen(empty_cache):
    op = torch.ops.npu.npu_rms_norm.default
    wrong = mock.patch.object(op, "_op", lambda x, w, eps, real=op._op: real(x, w, 1.0))
    with wrong, clock_model(generated_launch_us=30):
        report = check(llama_norm, on_npu(8, 64), on_npu(64), kernels=1)
    assert "npu_rms_norm" not in report.kernels[0].choice


SPELLINGS = {
    "functional": lambda x, w: F.rms_norm(x, (64,), w, 1e-5),
    "llama": llama_norm,
    "gemma": lambda x, w: (x.float() * rstd(x.float()) * (1 + w.float())).type_as(x),
    "squared by mul": lambda x, w: w * (torch.rsqrt((x * x).mean(2, True) + 1e-6) * x),
    "with a residual": lambda x, w: llama_norm(total := x * 2 + 1, w) + total,
    "frozen weight": lambda x, w: llama_norm(x, w.detach()),
    "transposed": lambda x, w: llama_norm(x.transpose(0, 1), w),
    "twice": lambda x, w: llama_norm(llama_norm(x, w), w),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_without_triton_rms_norm_is_still_fused(spelling, dtype, no_triton):
    args = npu_leaf(2, 5, 64, dtype=dtype), npu_leaf(64, dtype=dtype)
    with notices_given() as notices:
        report = check(SPELLINGS[spelling], *args, kernels=0, eager=None, strict=False)
    assert set(VENDOR_OPS) <= set(eager_ops(report)) and "rsqrt" not in eager_ops(report)
    assert len(notices) == 1 and "triton-ascend is not installed" in notices[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_vendor_operators_take_mixed_types_and_dynamic_sizes(dynamic, no_triton):
    args = npu_leaf(2, 5, 64, dtype=torch.bfloat16), npu_leaf(64)
    with notices_given(), reporting() as report:
        got = observe(compiled(llama_norm, dynamic, strict=False), args)
    assert_same(got, observe(llama_norm, args), tol=2**-7)  # The vendor skips one rounding.
    assert set(VENDOR_OPS) <= set(eager_ops(report()))


NOT_RMS_NORM = {
    "another axis": lambda x, w: x * torch.rsqrt(x.pow(2).mean(0, True) + 1e-6) * w,
    "a sum of squares": lambda x, w: x * torch.rsqrt(x.pow(2).sum(-1, True) + 1e-6) * w,
    "a fourth power": lambda x, w: x * torch.rsqrt(x.pow(4).mean(-1, True) + 1e-6) * w,
    "another tensor": lambda x, w: x.sin() * rstd(x) * w,
    "a weight for each row": lambda x, w: x * rstd(x) * w[:, None],
    "one dimension": lambda x, w: llama_norm(x[0], w),
    "rounded on purpose": lambda x, w: (x * rstd(x)).half().float() * w,
}


@pytest.mark.parametrize("case", NOT_RMS_NORM)
def test_what_only_resembles_rms_norm_is_left_alone(case, no_triton):
    with notices_given():
        args = npu_leaf(64, 64), npu_leaf(64)
        report = check(NOT_RMS_NORM[case], *args, kernels=0, eager=None, strict=False)
    assert not set(VENDOR_OPS) & set(eager_ops(report))


def test_an_unknown_chip_gets_one_notice_and_plain_operators():
    older = mock.patch.object(torch.npu, "get_device_name", return_value="Ascend910B")
    with older, notices_given() as notices:
        for fn in (llama_norm, SPELLINGS["gemma"]):
            report = check(fn, npu_leaf(8, 64), npu_leaf(64), kernels=0, eager=None, strict=False)
    assert len(notices) == 1 and "Ascend910B is not a supported chip" in notices[0]
    assert "rsqrt" in eager_ops(report)


@simulated_only
@pytest.mark.parametrize("second_us", [0.5, 50])
def test_a_close_second_tiling_is_timed_too(second_us, empty_cache, monkeypatch):
    load, ran = NpuTarget.load, []

    def load_either(target, kernels):  # The simulator refuses a candidate, which it cannot time.
        def noted(launch, is_tuning_candidate):
            return lambda *args: (ran.append(is_tuning_candidate), launch(*args))

        plain = load(
            target, [dataclasses.replace(kernel, is_tuning_candidate=False) for kernel in kernels]
        )
        return [noted(launch, kernel.is_tuning_candidate) for launch, kernel in zip(plain, kernels)]

    def microseconds(call, *_):
        ran.clear()
        call()
        return {(): 99, (False,): 1, (True,): second_us}[tuple(ran)]

    monkeypatch.setattr(NpuTarget, "load", load_either)
    monkeypatch.setattr(npu_device, "microseconds", microseconds)
    x, fn = on_npu(2, 16_384), compiled(lambda x: (x * 2).softmax(-1))
    fn(x)
    ran.clear()
    torch.testing.assert_close(fn(x), (x * 2).softmax(-1))
    assert ran == [second_us < 1]
