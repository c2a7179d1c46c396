"""Operators that run on the CPU while the rest of the graph stays on the NPU."""

import pytest
import torch
import torch.nn.functional as F
from device_support import eager_ops, notices_given, npu_leaf, on_npu
from support import check, compiled, reporting

from torch_ascend_backend.fx_passes.npu import place

pytestmark = pytest.mark.filterwarnings("ignore:ascend backend. these operators run on the CPU")


def moved(report, phase="forward"):
    reasons = (place.NO_KERNEL, place.ASKED_FOR)
    return [op.op[5:] for op in report.eager_ops if op.reason in reasons and op.phase == phase]


def transfers(report):
    return eager_ops(report, "forward").count("_to_copy")


def check_mixed(fn, *args, **options):
    return check(fn, *args, eager=None, tune=False, **options)


@pytest.mark.parametrize("dynamic", [False, True])
def test_neighbours_share_one_transfer_each_way(dynamic):
    def fn(x):
        first = torch.lgamma(x.abs() + 1)
        return (torch.i0(first.t()[1:]) * 2).tanh()

    with notices_given() as notices:
        report = check_mixed(fn, npu_leaf(6, 8), dynamic=dynamic)
    assert (moved(report), transfers(report)) == (["lgamma", "i0"], 2)
    assert moved(report, "backward")
    assert len(notices) == 1 and "aten.i0, aten.lgamma" in notices[0]
    assert "The rest of the model stays on the NPU" in notices[0]


def test_a_result_that_both_sides_read_comes_back_too():
    def fn(x):
        inner = torch.lgamma(x)
        return torch.i0(inner), (inner + 1).tanh(), torch.hypot(x, inner)

    assert transfers(check_mixed(fn, on_npu(6, 8).abs() + 1)) == 4


@pytest.mark.parametrize("name", ["sort", "aten.sort", torch.sort, torch.ops.aten.sort])
def test_cpu_ops_moves_an_operator_with_several_results(name):
    def fn(x):
        values, indices = (x * 2 + 1).sort(-1)
        return values.tanh() * 2, indices

    assert moved(check_mixed(fn, npu_leaf(6, 8), cpu_ops=[name])) == ["sort"]


def test_operators_with_an_npu_kernel_stay():
    def fn(x):
        return F.gelu(x * 2).sort().values.cumsum(0).argmax(0), F.pixel_shuffle(x.view(4, 3, 4), 2)

    with notices_given() as notices:
        report = check_mixed(fn, on_npu(6, 8), tol=2e-3)
    assert not moved(report) and not notices


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["log_softmax", "layer_norm", "max_pool2d"])
def test_a_gradient_follows_its_operator(name, dtype):
    def fn(x, weight):
        normalised = F.layer_norm(x.log_softmax(-1) * 0.25 + x, (8,), weight)
        return F.max_pool2d(normalised[None], 1 + (dtype == torch.float32)).tanh() * 2

    args = npu_leaf(2, 6, 8, dtype=dtype), npu_leaf(8, dtype=dtype)
    report = check_mixed(fn, *args, cpu_ops=[name])
    assert [name in op for phase in ("forward", "backward") for op in moved(report, phase)] == [
        1,
        1,
    ]


def test_dropout_on_the_cpu_uses_one_mask_in_both_directions():
    x = npu_leaf(16, 16)
    with reporting() as report:
        y = compiled(lambda x: torch.native_dropout(x, 0.5, True)[0], cpu_ops=["native_dropout"])(x)
        y.backward(torch.ones_like(y))
    assert moved(report()) == ["native_dropout"] and 0 < (y == 0).sum() < 256
    torch.testing.assert_close(x.grad, (y != 0) * 2.0)


def test_an_input_is_changed_in_place_on_the_npu():
    def fn(x, y):
        x[1:].lgamma_()
        return (x + y).tanh()

    assert moved(check_mixed(fn, on_npu(6, 8).abs() + 1, on_npu(8))) == ["lgamma"]


def test_factories_and_scalars_end_up_on_the_npu():
    def fn(x):
        return (x * torch.lgamma(x.abs().sum()) + torch.linspace(0, 1, 8, device=x.device)).tanh()

    report = check_mixed(fn, on_npu(6, 8), cpu_ops=["linspace"])
    assert "lgamma" in moved(report)


def test_a_size_that_depends_on_data():
    def fn(x):
        return (x.nonzero().float() * 2 + 1).tanh()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = check_mixed(fn, on_npu(6, 8) > 0, cpu_ops=["nonzero"], fullgraph=True)
    assert moved(report) == ["nonzero"]


def test_an_operator_of_the_users_with_only_a_cpu_kernel():
    @torch.library.custom_op("fallback_test::reverse", mutates_args=(), device_types="cpu")
    def reverse(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy()[::-1].copy())

    reverse.register_fake(torch.empty_like)
    report = check_mixed(lambda x: reverse(reverse(x * 2 + 1)).tanh() * 2, on_npu(6, 8))
    assert (len(moved(report)), transfers(report)) == (2, 2)


def test_cpu_ops_changes_nothing_for_cpu_tensors():
    check(lambda x: (x * 2).tanh(), torch.randn(6, 8), kernels=1, cpu_ops=["tanh"])
