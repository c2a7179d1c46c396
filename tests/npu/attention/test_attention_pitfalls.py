"""Programs in which fusing attention is easy to get wrong. Each must give what eager gives."""

import pytest
import torch
from attention_support import heads, seen
from device_support import simulated_only
from support import assert_same, compiled
from torch.nn.functional import scaled_dot_product_attention as called

pytestmark = [simulated_only, pytest.mark.slow]


def written_out(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


def require_eagers_results(fn):
    operands = [heads(2, 4, 8, width=8) for _ in range(3)]
    assert_same(seen(compiled(fn), *operands), seen(fn, *operands))


def weights_without_gradient(q, k, v):
    with torch.no_grad():
        weights = (q @ k.mT).softmax(-1)
    return (weights @ v.detach()) * k


def scaled_without_gradient(q, k, v):
    scores = q @ k.mT
    with torch.no_grad():
        scores.mul_(0.5)
    return scores.softmax(-1) @ v


def key_repeated_without_gradient(q, k, v):
    k = k[:, :1].sin()
    with torch.no_grad():
        repeated = k.expand_as(q)
    return called(q, repeated, v[:, :1].expand_as(q))


def result_transposed_without_gradient(q, k, v):
    result = called(q, k, v)
    with torch.no_grad():
        transposed = result.transpose(1, 2)
    return transposed.contiguous() * v.transpose(1, 2)


def under_inference_mode(q, k, v):
    with torch.inference_mode():
        result = called(q, k, v)
    return result.clone() * v


def query_transposed_afterwards(q, k, v):
    q = q.detach().sin()
    return called(q, k.detach(), v.detach()), q.transpose_(1, 2)


def one_head_changed_through_an_alias(q, k, v):
    result = written_out(q[:, :1], k[:, :1], v[:, :1]).transpose(1, 2)
    first, second = result.contiguous(), result.flatten(2)
    first.mul_(2)
    return second.sin()


def weights_rounded_on_purpose(q, k, v):
    weights = (q.detach() @ k.detach().mT).softmax(-1)
    return weights.bfloat16().float() @ v


def einsum_viewed(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return torch.einsum("bhkd,bhqk->bhdq", v, weights).view(8, 64).sin()


@pytest.mark.parametrize(
    "fn",
    [
        weights_without_gradient,
        scaled_without_gradient,
        key_repeated_without_gradient,
        result_transposed_without_gradient,
        under_inference_mode,
        query_transposed_afterwards,
        one_head_changed_through_an_alias,
        weights_rounded_on_purpose,
        einsum_viewed,
    ],
)
def test_it_gives_eagers_results(fn):
    require_eagers_results(fn)


def add_to(x, other):
    return x.add_(other.view_as(x))


@pytest.mark.parametrize("add", [add_to, torch.compiler.disable(add_to)], ids=["graph", "caller"])
def test_a_result_without_gradient_may_be_added_to(add):
    def fn(q, k, v):
        with torch.no_grad():
            whole = called(q, k, v)
            joined = called(q, k, v).transpose(1, 2).flatten(2)
            flat = written_out(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
        return add(whole, v), add(joined, v), add(flat, v)

    require_eagers_results(fn)
