"""The graph cache as a property: change one thing, and the result is still eager's."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, compiled, observe
from torch._dynamo.utils import counters
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from torch_ascend_backend._compile import graph_cache
from torch_ascend_backend._torch_private import features

pytestmark = pytest.mark.skipif(
    not features.GRAPH_CACHE.is_available, reason="needs bundled_autograd_cache as in torch 2.13"
)
CHANGES = {}  # Each runs a program one way or, given 1, with one thing changed.
NEVER_STORED = set()
SLOW = (
    "limit_inside_a_checkpoint",
    "choice_of_attention",
    "autocast_type",
    "size_that_comes_to_one",
)


def change(fn):
    CHANGES[fn.__name__] = fn
    return fn


def unstorable(fn):
    NEVER_STORED.add(fn.__name__)
    return change(fn)


def ramp(*shape):
    return torch.linspace(-3, 3, torch.Size(shape).numel()).reshape(shape)


def agree(fn, *calls, **options):
    run = compiled(fn, **options)
    for args in calls:
        assert_same(observe(run, args), observe(fn, args))


@unstorable
def clamp_limit(way):
    calls = [(ramp(8).requires_grad_(), limit + way) for limit in (0.25, 0.5, 0.75)]
    agree(lambda x, limit: x.sigmoid() * x.clamp(-limit, limit), *calls, dynamic=None)


@unstorable
def step_size_read_back(way):
    def update(count, weight, slope):
        size = 0.1 / (1 - 0.8 ** count.add_(1).item())
        weight.addcdiv_(slope, (slope.abs() / size).sqrt() + 1, value=-size)

    calls = [(torch.tensor(step + 4.0 * way), ramp(6), ramp(6)) for step in range(4)]
    agree(update, *calls, dynamic=None)


@unstorable
def limit_inside_a_checkpoint(way):
    def fn(x, limit):
        return checkpoint(lambda y: F.hardtanh(y * limit, -limit, limit), x, use_reentrant=False)

    agree(fn, *((ramp(8).requires_grad_(), number + way) for number in (0.5, 0.75)), dynamic=True)


@change
def float_that_stays_an_input(way):
    agree(lambda x, rate: x * rate, *((ramp(4), rate + way) for rate in (0.1, 0.2)), dynamic=True)


@torch.compiler.allow_in_graph
def helper(x):
    raise NotImplementedError


def _with_helper(way, fn):
    body = [lambda x: x.tanh(), lambda x: F.softplus(x)][way]
    helper.__code__ = body.__code__
    agree(fn, (ramp(4).requires_grad_(),))


@unstorable
def body_of_a_helper(way):
    _with_helper(way, lambda x: helper(x * 2))


@unstorable
def body_of_a_helper_in_a_checkpoint(way):
    _with_helper(way, lambda x: checkpoint(lambda y: helper(y * 2), x, use_reentrant=False))


@change
def gradient_of_a_users_function(way):
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * (3 + way)

    agree(lambda x: Scaled.apply(x).sin(), (ramp(4).requires_grad_(),))


@change
def captured_constant(way):
    @torch.compiler.assume_constant_result
    def table():
        return ramp(4) + way

    agree(lambda x: x * table(), (ramp(4),))


@unstorable
def overlap_of_an_updated_input(way):
    one, other = ramp(8), ramp(8) + 100
    calls = [(one[:4], one[2:6]), (one[:4], other[2:6]), (one[:4], one[1:5])]
    for args in calls[::-1] if way else calls:
        torch._dynamo.reset()
        agree(lambda a, b: b + a.mul_(2), args)


@change
def sharing_of_a_viewed_input(way):
    one, other = ramp(8), ramp(8) + 100
    agree(lambda a, b: (a + 1, b[1:]), (one[:4], (other if way else one)[4:]))


@change
def strides(way):
    agree(lambda x: x.flatten() * 2, (ramp(4, 4).t() if way else ramp(4, 4),))


@change
def need_of_a_gradient(way):
    agree(lambda x, y: x * y, (ramp(4).requires_grad_(), ramp(4).requires_grad_(bool(way))))


@change
def size_that_comes_to_one(way):
    args = (ramp(3, 4), ramp(5, 4)) if way else (ramp(11, 4), ramp(5, 4))
    agree(lambda x, y: y * x[: x.shape[0] // 2] + 1, args, dynamic=True)


@change
def default_type(way):
    torch.set_default_dtype(torch.bfloat16 if way else torch.float32)
    try:
        agree(lambda x: x / 3, (torch.arange(4),))
    finally:
        torch.set_default_dtype(torch.float32)


@change
def autocast_type(way):
    with torch.autocast("cpu", torch.float16 if way else torch.bfloat16):
        agree(lambda x: x @ x * 2, (ramp(4, 4),))


@change
def choice_of_attention(way):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x) * 2

    with sdpa_kernel(SDPBackend.MATH) if way else contextlib.nullcontext():
        agree(attend, (ramp(1, 1, 4, 8),))


def hits():
    return counters["aot_autograd"]["autograd_cache_hit"]


def run(name, way):
    """How many graphs were served."""
    torch._dynamo.reset()  # As in a new process, only the disk remembers.
    before = hits()
    with mock.patch.object(graph_cache, "_SMALLEST", 0):
        CHANGES[name](way)
    return hits() - before


@pytest.fixture(autouse=True)
def no_stored_graphs(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.getbasetemp() / "graph key"  # Shared, so that kernels are built once.
    shutil.rmtree(folder / "graphs", ignore_errors=True)
    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(folder))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.slow) if n in SLOW else n for n in CHANGES]
)
def test_one_change_in_one_process(name):
    run(name, 0)
    served = run(name, 1)
    if name not in NEVER_STORED:
        assert served == (name == "float_that_stays_an_input")
        assert run(name, 0) == 1  # Or the cache would be right by serving nothing.


@pytest.mark.slow
def test_one_change_between_processes():
    def served(way):
        script = f"from test_graph_key import *; print({{n: run(n, {way}) for n in CHANGES}})"
        paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
        command = [sys.executable, "-c", script]
        return eval(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}))

    served(0)
    served(1)
    assert all(count == 1 for name, count in served(0).items() if name not in NEVER_STORED)
