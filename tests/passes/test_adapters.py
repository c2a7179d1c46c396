"""Adapters that read one tensor share a matmul; cheap values are redone, and not stored."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compiled, leaf, observe
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint


def rewrites(report, name):
    return [rewrite.description for rewrite in report.rewrites if rewrite.pass_name == name]


def pairs(*ranks):
    return [(leaf(rank, 32), leaf(8 * rank, rank)) for rank in ranks]


def adapted(x, adapters):
    return torch.cat([F.linear(F.linear(x.float(), a), b) * 0.5 for a, b in adapters], -1)


def checkpointed(x, adapters):
    return checkpoint(adapted, x, adapters, use_reentrant=False)


@pytest.mark.parametrize(
    ("fn", "shape", "dtype", "dynamic"),
    [
        (adapted, (2, 5, 32), torch.float32, False),
        (checkpointed, (2, 5, 32), torch.bfloat16, True),
        pytest.param(adapted, (1, 32), torch.float32, False, marks=pytest.mark.slow),
    ],
)
def test_three_adapters_are_one_first_matmul(fn, shape, dtype, dynamic):
    adapters = [tuple(map(torch.nn.Parameter, pair)) for pair in pairs(4, 2, 3)]
    report = check(fn, leaf(*shape, dtype=dtype), adapters, eager=None, dynamic=dynamic)
    assert rewrites(report, "adapters") == ["3 adapters share their first matmul"]
    assert sum(op.op == "aten.mm" and op.phase == "forward" for op in report.eager_ops) == 4


def changed_between(x, adapters):
    x = x.sin()
    first = adapted(x.mul_(1).detach(), adapters[:1]).detach()
    return first + adapted(x.mul_(2), adapters[1:])


def one_without_gradient(x, adapters):
    with torch.no_grad():
        first = adapted(x, adapters[:1])
    return first.sin() + adapted(x, adapters[1:])


def narrow_result_read(x, adapters):
    narrow = [F.linear(x, a) for a, _ in adapters]
    return sum(F.linear(rows, b) + rows.view(-1)[0] for rows, (_, b) in zip(narrow, adapters))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "ranks"),
    [
        (changed_between, (2, 2)),
        (one_without_gradient, (2, 2)),
        (narrow_result_read, (2, 2)),
        (adapted, (2, 16)),
    ],
)
def test_near_misses(fn, ranks):
    assert not rewrites(check(fn, leaf(5, 32), pairs(*ranks), eager=None), "adapters")


def one_detached(x, adapters):
    return F.mse_loss(adapted(x, adapters[:1]), adapted(x, adapters[1:]).detach())


def one_only_returned(x, adapters):
    return adapted(x, adapters[:1]).sin().sum(), adapted(x, adapters[1:])


def one_detached_outside_a_checkpoint(x, adapters):
    def both(x):
        return adapted(x, adapters[:1]), adapted(x, adapters[1:])

    first, second = checkpoint(both, x, use_reentrant=False)
    return F.mse_loss(first, second.detach())


@pytest.mark.parametrize("fn", [one_detached, one_only_returned, one_detached_outside_a_checkpoint])
def test_an_adapter_that_the_loss_does_not_depend_on_gets_no_gradient(fn):
    adapters = pairs(2, 2)
    tree_leaves(compiled(fn)(leaf(5, 32), adapters))[0].backward()
    has_gradient = [weight.grad is not None for pair in adapters for weight in pair]
    assert has_gradient == [True, True, False, False]


def adapter(x, weights):
    return F.linear(F.linear(x, weights[0]), weights[1])


def copy_changed(x, first, second):
    copy = x.clone()
    copy[:, 0] = 0
    return adapter(x, first) * adapter(copy, second)


def source_changed(x, first, second):
    x = x.sin()
    copy = x.clone()
    x.mul_(2)
    return adapter(x, first) * adapter(copy, second)


def view_without_gradient(x, first, second):
    with torch.no_grad():
        view = x.view_as(x)
    return adapter(view, first) * adapter(x, second)


def result_reshaped_in_place(x, first, second):
    return adapter(x, first).unsqueeze_(-1) * adapter(x, second)[..., None]


def frozen_result_added_to(x, first, second):
    with torch.no_grad():
        result, other = adapter(x, first), adapter(x, second)
    result += x[..., :16]
    return result * other


def frozen_result_added_to_by_the_caller(x, first, second):
    with torch.no_grad():
        result, other = adapter(x, first), adapter(x, second)
    return torch.compiler.disable(lambda a, b: a.add_(b))(result, x[..., :16]) * other


def input_in_float8(x, first, second):
    x = x.detach().to(torch.float8_e4m3fn).float()
    return adapter(x, first) * adapter(x, second)


def under_inference_mode(x, first, second):
    with torch.inference_mode():
        result = adapter(x, first) * adapter(x, second)
    return result.clone() * x[..., :16]


@pytest.mark.slow
@pytest.mark.parametrize(
    "fn",
    [
        copy_changed,
        source_changed,
        view_without_gradient,
        result_reshaped_in_place,
        frozen_result_added_to,
        frozen_result_added_to_by_the_caller,
        input_in_float8,
        under_inference_mode,
    ],
)
def test_writes_and_modes_around_adapters_keep_eagers_results(fn):
    args = leaf(2, 5, 32), *pairs(2, 2)
    assert_same(observe(compiled(fn), args), observe(fn, args))


class Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate):
        return x * gate

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2, None


def test_an_adapter_to_which_a_function_gives_no_gradient_keeps_none():
    def fn(x, first, second, gate):
        return Gated.apply(adapted(x, [first, second]), adapted(x, [gate]))

    x = leaf(2, 5, 32)
    first, second, gate = pairs(2, 2, 4)
    report = check(fn, x, first, second, gate, eager=None)
    assert rewrites(report, "adapters") == ["2 adapters share their first matmul"]
    compiled(fn)(x, first, second, gate).sum().backward()
    assert [weight.grad for weight in gate] == [None, None]


def test_a_cast_is_done_again_after_a_matmul():
    def fn(x, weight):
        wide = x.float()
        return (wide.exp() @ weight) * wide

    report = check(fn, torch.randn(8, 8).bfloat16(), torch.randn(8, 8), kernels=2, eager=["mm"])
    assert [kernel.ops.count("aten._to_copy") for kernel in report.kernels] == [1, 1]


def test_a_sum_of_many_tensors_is_stored():
    def fn(x, y, z, weight):
        total = x + y + z
        return (total.exp() @ weight) * total

    report = check(fn, *torch.randn(4, 8, 8).unbind(), kernels=2, eager=["mm"])
    assert not rewrites(report, "recompute")
