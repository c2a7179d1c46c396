"""`_foreach_*` operators become one operator a tensor, and then fuse."""

import pytest
import torch
from support import assert_same, check, compiled, kernels_of, reporting

from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.kernels.ascend.target import NpuTarget


def tensors(dtype=torch.float32):
    return [(torch.rand(shape) + 1).to(dtype) for shape in ((3, 17), (5,), (2, 2, 9))]


def chain(xs, ys):
    scaled = torch._foreach_mul(torch._foreach_add(xs, ys, alpha=2), [0.5, 2.0, 3.0])
    mixed = torch._foreach_addcdiv(scaled, xs, torch._foreach_sqrt(ys), -0.5)
    return torch._foreach_maximum(torch._foreach_lerp(mixed, ys, 0.25), 1.5)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_chain_is_one_kernel_a_tensor(dynamic):
    check(chain, tensors(), tensors(), kernels=3, dynamic=dynamic)


def test_norms_and_updates_in_place():
    def clip(xs):
        total = torch.stack(torch._foreach_norm(xs, 2)).norm()
        torch._foreach_mul_(xs, 1 / total)

    check(clip, tensors())


def test_types_that_no_kernel_takes_stay_in_one_call():
    doubles = tensors(torch.float64)
    report = check(lambda xs: torch._foreach_neg(xs), doubles, kernels=0, eager=["_foreach_neg"])
    assert len(report.eager_ops) == 1


def test_on_an_npu_only_a_chain_is_split():
    npu = {"target": NpuTarget(find_chip("Ascend910B1")), "must_pay": True}
    assert len(kernels_of(chain, tensors(), tensors(), **npu)) == 1  # Its three share a launch.
    [lone] = kernels_of(lambda xs: [x + 1 for x in torch._foreach_neg(xs)], tensors(), **npu)
    assert lone.name == "fused_add_0"  # The `neg` stays one launch of torch_npu's.


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.AdamW(weights, lr=0.1, foreach=True),
        lambda weights: torch.optim.SGD(weights, lr=0.1, momentum=0.9, foreach=True),
    ],
    ids=["AdamW", "SGD"],
)
def test_optimizer_steps(make):
    def train(wrap):
        torch.manual_seed(0)
        weights = [x.requires_grad_() for x in tensors()]
        step = wrap(make(weights).step)
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return {"weights": [weight.detach() for weight in weights]}

    torch._dynamo.reset()
    with reporting() as report:
        got = train(compiled)
    assert_same(got, train(lambda step: step))
    assert report().kernels and not report().eager_ops, str(report())
