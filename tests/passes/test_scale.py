"""Growth is judged by counting calls and bytes, which a busy machine does not change."""

import cProfile
import gc
import pstats
import sys
import tracemalloc

import pytest
import torch
from support import check, compiled, leaf
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.profiler import profile

from torch_ascend_backend._compile.stages import compile_graph
from torch_ascend_backend._options import Options
from torch_ascend_backend.fx_passes.fusion.groups import MAX_UNITS


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.narrow(nn.functional.gelu(self.widen(self.norm(x)))).softmax(-1)


def stack(layers, width=16):
    return nn.Sequential(*(Layer(width) for _ in range(layers)))


def training_graph(layers):
    model = stack(layers)

    def step(parameters, x):
        loss = torch.func.functional_call(model, parameters, x).sum()
        return torch.autograd.grad(loss, list(parameters.values()))

    return make_fx(step, tracing_mode="fake")(dict(model.named_parameters()), torch.randn(8, 16))


def chain(operators):
    def run(x, y):
        for _ in range(operators // 4):
            x = (x * y + 1).tanh() * 0.9
        return x

    return run


def chain_graph(operators):
    return make_fx(chain(operators), tracing_mode="fake")(torch.randn(8, 16), torch.randn(8, 16))


def effort(module):
    """The calls that our passes and emitters make, and the most memory that they hold."""

    def build():
        for plan in compile_graph(module, "forward", Options(strict=True)).kernels:
            plan.target.source(plan.kernel)

    profiler = cProfile.Profile()
    tracemalloc.start()
    profiler.runcall(build)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return pstats.Stats(profiler).total_calls, peak


@pytest.mark.slow
@pytest.mark.parametrize(("graph_of", "size"), [(training_graph, 4), (chain_graph, 500)])
def test_ten_times_the_graph_takes_ten_times_the_effort(graph_of, size):
    small, large = effort(graph_of(size)), effort(graph_of(10 * size))
    print(f"calls grow {large[0] / small[0]:.1f}x and memory {large[1] / small[1]:.1f}x")
    assert large[0] < 13 * small[0]
    assert large[1] < 13 * small[1]


@pytest.mark.parametrize("operators", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_long_chain_is_split(operators):
    launches = -(-operators // MAX_UNITS)
    report = check(chain(operators), torch.randn(8, 16), torch.rand(8, 16), kernels=launches)
    assert "too large" in report.kernels[0].ends_because[0]


@pytest.mark.slow
def test_more_than_2_to_the_31_elements():
    def run(x):
        return ~x, x.sum(), x.view(4, -1)[:, -1] & x[-1], x.view(-1, 4).any(1)

    x = torch.zeros(2**31 + 1024, dtype=torch.bool)
    x[[5, 2**31 - 1, 2**31, -1]] = True
    for dynamic in (False, True):
        flipped, total, corners, rows = compiled(run, dynamic=dynamic)(x)
        assert flipped.logical_xor_(x).all()
        assert (total.item(), corners.tolist()) == (4, [False, False, False, True])
        assert rows.nonzero()[:, 0].tolist() == [1, 2**29 - 1, 2**29, len(rows) - 1]


def peak_bytes(step):
    with profile(profile_memory=True) as recorded:
        step()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return torch.tensor([event.nbytes() for event in events]).cumsum(0).max().item()


def stepper(model, x):
    def step():
        model(x).square().sum().backward()
        model.zero_grad()

    step()
    return step


def test_peak_memory_is_no_more_than_eagers():
    model, x = stack(4, width=64), torch.randn(512, 64)
    assert 0 < peak_bytes(stepper(compiled(model), x)) <= peak_bytes(stepper(model, x))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert"])
def test_peak_memory_of_the_models(name):
    import workloads

    workload = getattr(workloads, name)()
    workload.step(function := compiled(workload.function))
    ours, eager = peak_bytes(lambda: workload.step(function)), peak_bytes(workload.step)
    print(f"{name}: {ours / 2**20:.0f} MiB against {eager / 2**20:.0f} MiB")
    assert 0 < ours <= eager


@pytest.mark.slow
def test_a_thousand_steps_leak_nothing():
    step = stepper(compiled(stack(2)), leaf(8, 16))

    def held_after(steps):
        for _ in range(steps):
            step()
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 attribute names alive.
        tensors = sum(type(item) is torch.Tensor for item in gc.get_objects())
        return tensors, tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    before, after = held_after(50), held_after(1000)
    tracemalloc.stop()
    assert after[0] == before[0]
    assert after[1] - before[1] < 16 * 1000
