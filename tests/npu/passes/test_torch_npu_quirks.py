"""Where torch_npu's real results are not what tracing predicts."""

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from device_support import eager_ops, npu_leaf, on_npu, simulated_only
from support import assert_same, check, compiled, observe, reporting

from torch_ascend_backend.simulator import record_launches

FRACTAL_NZ = 29


def check_on_npu(fn, *args, **options):
    return check(fn, *args, eager=None, tune=False, **options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_transposed_input_through_an_eager_operator_into_a_kernel(dynamic):
    def fn(x, y):
        noisy = torch.erfinv(x.t()).flip(0)
        return (noisy * y + 1).tanh(), (noisy.t()[1:] * 2).sum(-1)

    x = (torch.rand(6, 40) - 0.5).to("npu").requires_grad_()
    report = check_on_npu(fn, x, npu_leaf(40, 6), dynamic=dynamic, verify="off")
    assert "erfinv" in eager_ops(report)


def test_the_original_operators_give_the_strides_that_a_kernel_would():
    def fn(x):
        return ((x.t() * 2 + 1).tanh().t().reshape(-1).cumsum(0) * 2).sin()

    check_on_npu(fn, npu_leaf(6, 40), kernels=0, disable=["fuse"], tol=1e-4)


def test_a_result_whose_strides_are_corrected_can_be_updated_in_place():
    def gradient(run):
        x = torch.arange(4.0).view(2, 1, 2).to("npu").permute(2, 1, 0).requires_grad_()
        run(x, torch.tensor(3.0)).mul_(2).sum().backward()
        return x.grad

    fn = lambda x, scale: x[1:] * scale  # noqa: E731
    torch.testing.assert_close(gradient(compiled(fn, disable=["fuse"])), gradient(fn))


def test_matmul_stays_whole_between_kernels():
    report = check_on_npu(
        lambda a, b: ((a * 2 + 1) @ b).tanh() * 2,
        npu_leaf(2, 3, 4, 8),
        npu_leaf(2, 3, 8, 5),
        tol=1e-3,
    )
    assert "matmul_backward" in eager_ops(report)


def test_no_kernel_reads_the_packed_dropout_mask():
    def fn(x):
        torch.manual_seed(3)
        return target(x)

    def model(x):
        return (F.dropout(x.tanh() * 2, 0.4) + 1).square()

    args, target = (npu_leaf(7, 33),), model
    want, target = observe(fn, args), compiled(model, tune=False)
    with reporting() as report:
        assert_same(observe(fn, args), want)
    assert report().kernels and "native_dropout_backward" in eager_ops(report())


@pytest.mark.parametrize("is_causal", [False, True])
def test_default_attention_between_kernels(is_causal):
    def fn(q, k, v):
        q, k, v = ((x * 0.5).tanh().transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal).sigmoid() * 2

    report = check_on_npu(fn, *(npu_leaf(2, 16, 2, 32) for _ in range(3)), tol=1e-3)
    assert any("fusion_attention" in name for name in eager_ops(report))


def test_no_kernel_reads_the_results_of_npu_cross_entropy_loss():
    def fn(logits, labels):
        loss, log_probabilities, *_ = torch_npu.npu_cross_entropy_loss((logits * 2).tanh(), labels)
        return loss * 2, log_probabilities.exp()

    report = check_on_npu(fn, on_npu(8, 32), torch.randint(32, (8,)).to("npu"), tol=1e-4)
    assert {"mul", "exp"} <= set(eager_ops(report))


def test_double_is_really_float():
    def fn(x):
        wide = x.double() * 2
        return wide, (wide.float() + 1).tanh()

    check_on_npu(fn, npu_leaf(6, 40))


def test_empty_tensors_beside_full_ones():
    def fn(x, empty):
        return (torch.cat([empty, x]) * 2).tanh() + empty.sum(0), empty.exp() + 1

    check_on_npu(fn, npu_leaf(6, 40), npu_leaf(0, 40))


def test_kernels_run_on_the_tensors_own_device():
    if torch.npu.device_count() < 2:
        pytest.skip("needs two NPUs")
    x = torch.randn(6, 40).to("npu:1")
    with reporting() as report:
        result = compiled(lambda x: (x * 2 + 1).tanh(), tune=False)(x)
    torch.testing.assert_close(result, (x * 2 + 1).tanh())
    assert len(report().kernels) == 1 and torch.npu.current_device() == 0


@pytest.fixture
def in_private_format():
    was_allowed = torch_npu._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable"
    torch.npu.config.allow_internal_format = True

    def convert(x):
        where = {"dtype": x.dtype, "device": x.device, "acl_format": FRACTAL_NZ}
        tiled = torch_npu.empty_with_format(x.shape, **where)
        if torch_npu.get_npu_format(tiled) != FRACTAL_NZ:
            pytest.skip("this chip has no private formats")
        return tiled.copy_(x)

    yield convert
    torch.npu.config.allow_internal_format = was_allowed


def update(x, y):
    return x.mul_(2).add_(y).tanh()


@pytest.mark.parametrize("verify", ["first", "off"])
def test_private_formats_give_eagers_results(verify, in_private_format):
    fn, y = compiled(update, verify=verify, tune=False), on_npu(32, 48, dtype=torch.float16)
    for convert in (in_private_format, torch.clone, in_private_format):
        x = on_npu(32, 48, dtype=torch.float16)
        given = convert(x)
        torch.testing.assert_close((fn(given, y), given), (update(x, y), x), atol=4e-3, rtol=4e-3)


@simulated_only
def test_no_kernel_is_launched_on_a_private_format(in_private_format):
    fn = compiled(lambda x: (x[1:] * 2 + 1).tanh(), tune=False)
    plain = on_npu(32, 48, dtype=torch.float16)
    tiled = in_private_format(plain)
    for x in (tiled, plain, tiled):
        with record_launches() as names:
            fn(x)
        assert any(name.startswith("fused_") for name in names) == (x is plain)
