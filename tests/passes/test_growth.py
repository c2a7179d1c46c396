"""The cost of compiling, counted in calls of our own functions, grows no faster than the graph."""

import cProfile
import os

import pytest
import torch
from support import check, compiled, reporting
from torch.fx.experimental.proxy_tensor import make_fx

import torch_ascend_backend
from torch_ascend_backend._compile.stages import compile_graph
from torch_ascend_backend._options import Options

PACKAGE = os.path.dirname(torch_ascend_backend.__file__) + os.sep


def concat(n):
    pieces = [torch.randn(4, 8) for _ in range(n)]
    return lambda *pieces: torch.cat([piece * 2 for piece in pieces]).relu(), pieces


def concat_of_longer_pieces(n):
    def fn(x):
        return torch.cat([((piece * 2).tanh() + 1).exp().neg() for piece in x.split(2, 1)], 1)

    return fn, [torch.randn(4, 2 * n)]


def unbind_stack(n):
    return lambda x: torch.stack([row.sin() for row in x.unbind()]), [torch.randn(n, 8)]


def sinkhorn(n):
    def fn(x):
        for _ in range(n):
            x = x / x.sum(1, keepdim=True)
            x = x / x.sum(0, keepdim=True)
        return x

    return fn, [torch.rand(16, 16)]


def our_calls(profile):
    return sum(
        callee.callcount
        for caller in profile.getstats()
        for callee in caller.calls or ()
        if any(getattr(x.code, "co_filename", "").startswith(PACKAGE) for x in (caller, callee))
    )


def cost(fn, args):
    """The calls, and the kernels."""
    module, profile = make_fx(fn, tracing_mode="fake")(*args), cProfile.Profile(builtins=False)
    program = profile.runcall(compile_graph, module, "forward", Options(strict=True))
    return our_calls(profile), len(program.kernels)


@pytest.mark.slow
def test_adamw_over_ten_times_the_parameters(tmp_path, monkeypatch):
    def calls(count):
        parameters = [torch.nn.Parameter(torch.randn(8, 4 + n % 5)) for n in range(count)]
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter)
        optimizer, profile = (
            torch.optim.AdamW(parameters, foreach=True),
            cProfile.Profile(builtins=False),
        )
        optimizer.step()  # Makes its state.
        torch._dynamo.reset()
        with reporting() as report:
            profile.runcall(compiled(lambda: optimizer.step()))
        assert report().kernels
        return our_calls(profile)

    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(tmp_path))
    calls(2)  # So that imports are not counted.
    assert calls(100) <= 13 * calls(10)


@pytest.mark.parametrize(
    ("program", "kernels"),
    [
        (concat, (1, 3)),
        (unbind_stack, (1, 2)),
        pytest.param(concat_of_longer_pieces, (1, 6), marks=pytest.mark.slow),
        pytest.param(sinkhorn, (11, 101), marks=pytest.mark.slow),
    ],
)
def test_ten_times_the_pieces_cost_at_most_thirteen_times_as_much(program, kernels):
    (small, few), (large, many) = cost(*program(10)), cost(*program(100))
    print(f"{large / small:.1f} times the calls")
    assert large <= 13 * small
    assert (few, many) == kernels


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_long_stack_is_right_in_parts(dynamic):
    def fn(x):
        return torch.stack([x * n + 1 for n in range(64)], -1)

    report = check(fn, torch.randn(3, 5), kernels=2, eager=["cat"], dynamic=dynamic)
    assert "64 pieces are joined in 2 parts" in [rewrite.description for rewrite in report.rewrites]


def test_pieces_that_no_kernel_makes_are_joined_in_one_step():
    report = check(
        lambda *xs: torch.cat(xs) * 2,
        *(torch.randn(2) for _ in range(64)),
        kernels=1,
        eager=["cat"],
    )
    assert not report.rewrites
