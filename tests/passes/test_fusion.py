import pytest
import torch
import torch.nn.functional as F
from support import check, compiled, kernels_of, leaf

from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.target import NpuTarget

ONE_KERNEL_EACH_WAY = {
    "softmax": lambda x, w: (x * w).softmax(-1),
    "softmax down columns": lambda x, w: (x * w.detach()).softmax(0),
    "log softmax": lambda x, w: (x + w).log_softmax(1),
    "layer norm": lambda x, w: F.layer_norm(x + 1, x.shape[1:], w, w * 2).relu(),
    "rms norm": lambda x, w: F.rms_norm(x, x.shape[1:], w),
    "gelu": lambda x, w: F.gelu(x + w) + F.gelu(x, approximate="tanh"),
    "silu": lambda x, w: F.silu(x * w),
    "row sums": lambda x, w: (x * w).exp().sum(1).log(),
    "column sums": lambda x, w: (x * x).sum(0).sqrt() * w.detach(),
    "full sum": lambda x, w: (x - w.detach()).pow(2).sum().sqrt(),
    "several outputs": lambda x, w: ((y := x.tanh() * w), y.sum(1), y * 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ONE_KERNEL_EACH_WAY)
def test_fuses_with_its_gradient(name, dynamic):
    report = check(ONE_KERNEL_EACH_WAY[name], leaf(300, 70), leaf(70), dynamic=dynamic)
    assert [kernel.phase for kernel in report.kernels] == ["forward", "backward"], str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(reduction, dtype):
    labels = torch.tensor([3, -100, 0, 36, 7] * 8)

    def loss(x, labels):
        return F.cross_entropy(x * 2, labels, reduction=reduction)

    check(loss, leaf(40, 37, dtype=dtype), labels, kernels=2)


@pytest.mark.parametrize("label", [5, -1, 2**32 + 1])
def test_a_label_out_of_range_is_an_error(label):
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(F.cross_entropy)(torch.randn(2, 5), torch.tensor([1, label]))


LAYOUTS = {
    "transposed": lambda: torch.randn(130, 70).t(),
    "offset": lambda: torch.randn(75, 140)[5:, 7:137],
    "stepped": lambda: torch.randn(140, 390)[::2, ::3],
    "expanded rows": lambda: torch.randn(130).expand(70, 130),
    "expanded columns": lambda: torch.randn(70, 1).expand(70, 130),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_any_strides(name, dynamic):
    def run(x, y):
        z = x * y
        return z.exp(), (z - z.amax(1, keepdim=True)) * 2

    check(run, LAYOUTS[name](), torch.randn(70, 130), kernels=1, dynamic=dynamic)


def test_a_storage_offset_may_change_between_calls():
    fused, flat = compiled(lambda x: x[1:] * 2 + x[:-1]), torch.randn(40)
    for start in (0, 3, 17):
        x = flat[start : start + 20]
        torch.testing.assert_close(fused(x), x[1:] * 2 + x[:-1])


def test_updates_are_made_in_place():
    def step(weight, momentum, grad):
        momentum.mul_(0.9).add_(grad)
        weight.sub_(momentum / momentum.pow(2).mean(1, keepdim=True).sqrt(), alpha=0.1)

    check(step, *(torch.randn(9, 33) for _ in range(3)), kernels=1)


@pytest.mark.parametrize(
    "update",
    [
        lambda x: x.copy_(x.t() * 2),
        lambda x: x[1:].copy_(x[:-1] + 1),
        lambda x: x.sub_(x[0].clone()),
        lambda x: x.div_(x.sum()),
        lambda x: x.copy_(x.flip(1)),
    ],
)
def test_an_update_never_reads_what_it_has_written(update):
    check(update, torch.rand(33, 33), eager=None)


def test_an_operator_with_no_lowering_leaves_the_rest_fused():
    report = check(lambda x: (x.exp() + 1).cumsum(0).log() * 2, leaf(9, 4), eager=["cumsum"])
    assert [kernel.ops for kernel in report.kernels[:2]] == [
        ["aten.exp", "aten.add"],
        ["aten.log", "aten.mul"],
    ]


def test_other_types_run_in_eager_and_say_so():
    report = check(lambda x: (x.exp() * 2).double().sin(), torch.randn(5), eager=None, tol=1e-6)
    assert {op.reason for op in report.eager_ops} == {"kernels do not compute in float64"}


def test_costly_work_on_a_small_tensor_is_not_repeated_for_a_large_one():
    report = check(
        lambda x, t: x * t.sin().exp(), torch.randn(512, 1024), torch.randn(1024), kernels=2
    )
    assert "would repeat work" in report.kernels[0].ends_because[0]


def test_a_changing_float_is_an_argument():
    def scale(x, factor):
        return (x * factor + 1).tanh()

    fused, x = compiled(scale, dynamic=None), torch.randn(7)
    for factor in (0.5, 0.25):
        fused(x, factor)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(fused(x, -3.5), scale(x, -3.5))


def test_long_sums_stay_accurate():
    x = torch.rand(1 << 22) + 1
    for fn in (torch.sum, lambda x: x.view(2, -1).sum(1), lambda x: x.view(-1, 16).sum(0)):
        torch.testing.assert_close(compiled(fn)(x).double(), fn(x.double()), rtol=2e-6, atol=0)


def test_bits_do_not_depend_on_the_thread_count():
    fused, x = compiled(lambda x: (x.exp().sum(0), x.sin().sum())), torch.randn(3000, 300)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(fused(x))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@torch.library.custom_op("fusion_test::transposed_result", mutates_args=())
def transposed_result(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


@torch.library.custom_op("fusion_test::short_result", mutates_args=())
def short_result(x: torch.Tensor) -> torch.Tensor:
    return x[:1].clone()


transposed_result.register_fake(torch.empty_like)
short_result.register_fake(torch.empty_like)


def test_wrongly_traced_strides_are_corrected():
    check(lambda x: transposed_result(x + 1).exp() * x, torch.randn(5, 7), kernels=2, eager=None)


def test_a_wrongly_traced_shape_is_never_read():
    with pytest.raises(RuntimeError, match="its fake kernel promised"):
        compiled(lambda x: short_result(x) * 2)(torch.randn(5, 7))


def test_the_c_names_the_users_line():
    report = check(lambda x, w: (x * w).sum(1), torch.randn(8, 64), torch.randn(64), kernels=1)
    comment, include = report.kernels[0].source.splitlines()[:2]
    assert "test_fusion.py" in comment and include == '#include "c_math.h"'


def test_what_a_target_declines_alone_may_fuse_with_its_producer():
    npu = NpuTarget(find_chip("Ascend910B2"))
    [kernel] = kernels_of(lambda x: (x > 0).sum(-1) + 1, torch.randn(4, 9), target=npu)
    assert "add" in kernel.name
    before, after = kernels_of(lambda x: x.exp().pow(x).tanh(), torch.randn(9), target=npu)
    assert (before.name, after.name) == ("fused_exp_0", "fused_tanh_1")
