"""Operands and masks for the attention tests, and a record of the fused operator's calls."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import torch
from support import assert_same, compiled, observe, reporting
from torch.utils._pytree import tree_map_only

from torch_ascend_backend.simulator.references.evaluation import Evaluation


def heads(batch, count, length, width=16, dtype=torch.float32):
    return torch.randn(batch, count, length, width).to("npu", dtype).requires_grad_()


def padding(batch, length, side):
    """True for real tokens, as (batch, 1, 1, length). The first sequence is whole."""
    real = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    real = {"right": real, "left": real.flip(1), "none": torch.ones_like(real)}[side]
    return real[:, None, None].npu()


def seen(fn, *args, seed=1):
    torch.manual_seed(seed)
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, observe(fn, args))


@contextlib.contextmanager
def fused_calls():
    """The arguments of each forward call of the simulated operator, as CANN would get them."""
    calls, fill = [], Evaluation.fill

    def noting(self, given, *rest):
        if self.op._opname in ("npu_fusion_attention", "npu_fusion_attention_v3"):
            calls.append(SimpleNamespace(**self.defaults | given))
        return fill(self, given, *rest)

    with mock.patch.object(Evaluation, "fill", noting):
        yield calls


def readings_in(launches):
    """How often a dense mask was read, which takes two of these launches and one wait."""
    return launches.count("aclnnAmax") // 2


def check_attention(fn, *args, tol=None, **options):
    """Require eager's values and gradients. Gives the fused operator's calls, and the report."""
    with reporting() as report, fused_calls() as calls:
        got = seen(compiled(fn, fullgraph=True, verify="off", tune=False, **options), *args)
    assert_same(got, seen(fn, *args), tol)
    return calls, report()
