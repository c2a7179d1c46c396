"""Code under `nested_compile_region` is compiled like any other."""

import pytest
import torch
from support import check, leaf
from torch._higher_order_ops.invoke_subgraph import mark_compile_region
from torch.utils.checkpoint import checkpoint
from versions import needs_torch

region = getattr(torch.compiler, "nested_compile_region", mark_compile_region)


def layer(x, w):
    return x + (x @ w).tanh() * 0.5


def checkpointed(fn):
    return lambda *args: checkpoint(fn, *args, use_reentrant=False)


@pytest.mark.parametrize(
    "call",
    [
        pytest.param(region(layer), id="plain"),
        pytest.param(checkpointed(region(layer)), id="in a checkpoint", marks=pytest.mark.slow),
        pytest.param(
            region(checkpointed(layer)),
            id="around a checkpoint",
            marks=[pytest.mark.slow, needs_torch("2.9", "its Dynamo cannot compare two such")],
        ),
    ],
)
def test_only_the_matmuls_stay_in_eager(call):
    def fn(x, weights):
        for weight in weights:
            x = call(x, weight)
        return x

    report = check(fn, leaf(3, 4), [leaf(4, 4) for _ in range(3)], eager=["mm"])
    assert "inline_regions" in {rewrite.pass_name for rewrite in report.rewrites}
