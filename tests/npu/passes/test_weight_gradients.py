"""A linear layer's backward is its matmuls and nothing else."""

import pytest
import torch
import torch.nn.functional as F
from device_support import npu_leaf, simulated_only
from support import compiled

from torch_ascend_backend.simulator import record_launches


def gradients(fn, *args):
    output = fn(*args)
    upstream = torch.arange(output.numel()).view(output.shape).cos().to("npu")
    return [
        x.cpu() for x in torch.autograd.grad(output, [x for x in args if x.requires_grad], upstream)
    ]


@simulated_only
@pytest.mark.parametrize(("is_trained", "launches"), [(True, 2), (False, 1)])
def test_no_gradient_is_copied_and_none_made_for_a_frozen_weight(is_trained, launches):
    x, weight = npu_leaf(2, 5, 16), npu_leaf(8, 16).requires_grad_(is_trained)
    run = compiled(F.linear, dynamic=True)
    torch.testing.assert_close(gradients(run, x, weight), gradients(F.linear, x, weight))
    output = run(x, weight)
    upstream = torch.ones_like(output)
    with record_launches() as names:
        output.backward(upstream)
    assert names == ["aclnnMm"] * launches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fn", "shape"),
    [
        (lambda x, w: x.transpose(0, 1) @ w.t(), (8, 16)),
        (lambda x, w: x @ w.t() + x @ w.t().contiguous(), (8, 16)),
        (lambda x, w: x @ (w.view(16, 8).t() * 2).t(), (128,)),
        (lambda x, w: x @ w.mT, (2, 8, 16)),
        (lambda x, w: x[0, 0] @ w.t(), (8, 16)),
        (lambda x, w: x[:0] @ w.t(), (8, 16)),
    ],
)
def test_other_spellings_and_near_misses(fn, shape):
    args = npu_leaf(2, 5, 16), npu_leaf(*shape)
    torch.testing.assert_close(gradients(compiled(fn), *args), gradients(fn, *args))
