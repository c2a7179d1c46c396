"""Tensors that reach a kernel without passing any of Dynamo's guards."""

import pytest
import torch
from support import compiled, leaf, reporting
from torch.testing._internal.two_tensor import TwoTensor

from torch_ascend_backend._runtime import support as runtime

CPU = torch.device("cpu")


def wave(x):
    return x.sin() * 2


def gradients_agree(differentiate, fn, kernels=2, unfit=0, **options):
    with reporting() as report:
        got = differentiate(compiled(fn, **options))
    torch.testing.assert_close(got, differentiate(fn))
    report = report()
    assert len(report.kernels) == kernels, str(report)
    assert sum("one of its tensors" in op.reason for op in report.eager_ops) == unfit


def spread_out(x):
    return x.new_zeros(*x.shape, 3)[..., 1].copy_(x)


HOOKS = {
    "contiguous": torch.Tensor.contiguous,
    "spread_out": spread_out,
    "negated_by_a_flag": lambda x: torch._neg_view(-x),
    "wider": torch.Tensor.double,
}


@pytest.mark.parametrize(
    ("hook", "dynamic"), [*((name, False) for name in HOOKS), ("spread_out", True)]
)
def test_a_saved_tensor_may_come_back_in_any_form(hook, dynamic):
    x, weight = torch.randn(6, 4).t().requires_grad_(), leaf(4, 6)

    def differentiate(call):
        with torch.autograd.graph.saved_tensors_hooks(HOOKS[hook], lambda saved: saved):
            out = call(x, weight)
        return torch.autograd.grad(out.sum(), (x, weight))

    gradients_agree(differentiate, lambda x, weight: (x * weight).sin(), dynamic=dynamic)


def test_a_saved_tensor_that_is_viewed_in_eager_gets_its_layout_back():
    x, weight = leaf(2, 3, 4), leaf(4, 5)

    def differentiate(call):
        with torch.autograd.graph.saved_tensors_hooks(lambda s: s.mT.contiguous().mT, lambda s: s):
            out = call(x, weight)
        return torch.autograd.grad(out.sum(), (x, weight))

    gradients_agree(differentiate, lambda x, weight: (x @ weight).sin())


def test_a_gradient_with_the_negative_bit():
    x, grad = leaf(5), torch._neg_view(torch.randn(5))
    gradients_agree(lambda call: torch.autograd.grad(call(x), x, grad), wave)


def test_a_gradient_of_zeros_that_has_no_memory():
    x = leaf(50)
    gradients_agree(lambda call: torch.autograd.grad(call(x).sgn().sum(), x), wave)


def test_a_batch_of_gradients_runs_in_eager_through_every_later_kernel():
    x, weight = torch.randn(2, 5), torch.randn(5, 5)

    def jacobian(call):
        return torch.autograd.functional.jacobian(call, x, vectorize=True)

    gradients_agree(jacobian, lambda x: wave(wave(x) @ weight), kernels=4, unfit=2)


@torch.library.custom_op("gate_test::negated", mutates_args=())
def negated(x: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(x.clone())


negated.register_fake(torch.empty_like)


def test_an_eager_result_with_a_flag_that_its_fake_kernel_omits():
    x = torch.randn(7)
    gradients_agree(lambda call: call(x), lambda x: negated(x + 1).exp())


def freed():
    x = torch.ones(2, 3)
    x.untyped_storage().resize_(0)
    return x


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (freed, "has no memory"),
        (lambda: torch.ones(2, 3).to_sparse(), "sparse"),
        (lambda: TwoTensor(torch.ones(2, 3), torch.ones(2, 3)), "subclass"),
    ],
)
def test_what_no_copy_can_fix_is_refused(make, why):
    with pytest.raises(runtime.Unfit, match=why):
        runtime.admit(make(), (2, 3), (3, 1), torch.float32, CPU)


def test_a_tensor_that_fits_is_not_copied_and_one_to_be_written_never_is():
    x = torch.ones(1, 3)
    assert runtime.admit(x, (1, 3), (7, 1), torch.float32, CPU, is_written=True) is x
    with pytest.raises(runtime.Unfit, match="laid out"):
        runtime.admit(x, (1, 3), (7, 2), torch.float32, CPU, is_written=True)
    with pytest.raises(runtime.Unfit, match="is on cpu"):
        runtime.admit(x, (1, 3), (3, 1), torch.float32, torch.device("meta"))
