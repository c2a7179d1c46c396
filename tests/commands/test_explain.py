import copy
import dataclasses
import json
import random
import re
import sys
import time
import warnings

import expecttest
import pytest
import torch
from support import compiled, leaf
from torch import nn
from torch.utils.checkpoint import checkpoint
from versions import needs_torch

import torch_ascend_backend as ascend
from torch_ascend_backend._common import notices, progress
from torch_ascend_backend._tracing import remedies


def sample(x, weight):
    scores = (x @ weight * 0.5).softmax(-1)
    print(end="")
    return scores.cumsum(0) + 1


def test_the_details_read_well(monkeypatch, request):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(request.path.parent)
    report = ascend.explain(sample, torch.randn(4, 8), leaf(8, 8))
    text = re.sub(r"\.py:\d+", ".py", report.details())
    expecttest.assert_expected_inline(
        text.partition("\n\nGraph breaks")[0],
        """\
6 operators in 5 kernels, 4 in eager, 1 graph break

Kernels
  fused_mul_softmax_0 (forward, c)
    runs mul, _softmax
    at test_explain.py: scores = (x @ weight * 0.5).softmax(-1)
    ends here: its result leaves the graph
  fused_add_0 (forward, c)
    runs add
    at test_explain.py: return scores.cumsum(0) + 1
    ends here: its result leaves the graph
  fused_flip_0 (backward, c), and 1 more like it
    runs flip
    at test_explain.py: return scores.cumsum(0) + 1
    ends here: aten.cumsum reads its result in eager
  fused_softmax_grad_ext_0 (backward, c)
    runs ascend.softmax_grad_ext
    at test_explain.py: scores = (x @ weight * 0.5).softmax(-1)
    ends here: aten.mm reads its result in eager

Left in eager
  It has no lowering
    forward: cumsum
    backward: cumsum
    at test_explain.py: return scores.cumsum(0) + 1
  Matmul, convolution and attention stay with the device's own library
    forward: mm
    backward: mm
    at test_explain.py: scores = (x @ weight * 0.5).softmax(-1)""",
    )
    [graph_break] = report.graph_breaks
    assert "print" in graph_break.reason
    assert graph_break.line.endswith('print(end="")')


def test_the_report_is_plain_data_and_the_same_when_cached():
    arguments = torch.randn(4, 8), leaf(8, 8)
    first, second = (ascend.explain(sample, *arguments).to_dict() for _ in range(2))
    assert json.loads(json.dumps(first)) == second
    assert {"name", "phase", "target", "ops", "source"} <= first["kernels"][0].keys()
    assert {"op", "phase", "reason"} <= first["eager_ops"][0].keys()
    assert {"pass_name", "description"} <= first["rewrites"][0].keys()


def test_a_compiled_function_keeps_its_options():
    report = ascend.explain(compiled(lambda x: x.exp() + 1, disable=["fuse"]), torch.randn(3))
    assert not report.kernels
    assert [op.op for op in report.eager_ops] == ["aten.exp", "aten.add"]


def test_keyword_arguments_and_no_gradient():
    report = ascend.explain(lambda x, *, fn: x.exp() * fn, torch.randn(3), fn=2)
    assert [kernel.phase for kernel in report.kernels] == ["forward"]


@pytest.mark.parametrize("trains", [False, True])
def test_explaining_changes_nothing(trains):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    model[0].bias.grad = torch.ones(4)
    pending = model[0].weight.square().sum()  # Its backward needs the weight's version unchanged.

    @torch.compiler.disable
    def jitter(x):
        x.mul_(2 + random.random())

    def step(x):
        jitter(x)
        loss = model(x.add_(1)).square().sum()
        if trains:
            loss.backward()
            optimizer.step()
        return loss

    def state():
        gradients = [parameter.grad for parameter in model.parameters()]
        return copy.deepcopy([x, model.state_dict(), gradients, torch.get_rng_state()])

    x = torch.randn(8, 4)
    before, python_random = state(), random.getstate()
    report = ascend.explain(step, x)
    assert {kernel.phase for kernel in report.kernels} == {"forward", "backward"}
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert random.getstate() == python_random
    assert not optimizer.state
    pending.backward()


def test_the_callers_graph_survives():
    weight = leaf(3)
    hidden = weight.exp()
    ascend.explain(lambda x: x.sin(), hidden)
    assert weight.grad is None
    hidden.sum().backward()


def test_an_error_still_restores_the_inputs():
    def fails(x):
        x.add_(1)
        raise KeyError("lost")

    x = torch.zeros(3)
    with pytest.raises(KeyError):
        ascend.explain(fails, x)
    assert not x.any()


def test_it_says_when_nothing_reached_the_backend():
    report = ascend.explain(torch.compile(lambda x: x + 1, backend="eager"), torch.ones(2))
    assert "Dynamo gave this backend no graph" in report.eager_ops[0].reason


def test_one_screen_gives_a_verdict_and_then_the_costliest_first(monkeypatch, request):
    def fn(small, large):
        few = small.cumsum(0) * 2
        many = large.cumprod(0) + 1
        return few, many @ many

    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(request.path.parent)
    text = re.sub(r"\.py:\d+", ".py", str(ascend.explain(fn, torch.ones(5), torch.ones(50, 50))))
    expecttest.assert_expected_inline(
        text.partition("\n\nKernels")[0],
        """\
Compiled, but for some operators. 2 operators in 2 kernels, 3 in eager, 0 graph breaks

Not compiled, costliest first
  cumprod (20 kB)
    at test_explain.py: many = large.cumprod(0) + 1
    cause: it has no lowering
    remedy: if it is slow, write it with pointwise operators and reductions
  cumsum (40 bytes)
    at test_explain.py: few = small.cumsum(0) * 2
    cause: it has no lowering
    remedy: if it is slow, write it with pointwise operators and reductions

In eager by design
  mm: matmul, convolution and attention stay with the device's own library""",
    )


@pytest.mark.parametrize("columns", ["60", "120"])
def test_a_report_of_any_size_takes_one_screen(columns, monkeypatch):
    report = ascend.explain(sample, torch.randn(4, 8), leaf(8, 8))
    for n in range(200):
        line = f"model.py:{n}: {'x = x + 1; ' * 30}"
        report.eager_ops.extend([dataclasses.replace(op, line=line) for op in report.eager_ops[:4]])
        report.kernels.append(dataclasses.replace(report.kernels[0], lines=[line]))
    monkeypatch.setenv("COLUMNS", columns)
    assert len(str(report).splitlines()) <= 50 < 200 < len(report.details().splitlines())
    assert "cheaper places" in str(report)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(8, 8), []

    def forward(self, x):
        return self.linear(x).tanh() * 2


class Counting(Block):
    def forward(self, x):
        self.calls.append(1)
        return self.linear(x).tanh()


class Disabled(Block):
    @torch.compiler.disable
    def forward(self, x):
        return self.linear(x).tanh()


class Stack(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(3))


class ExitsEarly(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            if x.sum() > 100:
                break
        return x


class PrintsInLoop(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            print("next layer")
        return x


class Checkpoints(Stack):
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x


def notices_while(run):
    notices._given.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(warning.message) for warning in caught if "ascend backend" in str(warning.message)]


# Older releases lack the setting that the first remedy names.
SIDE_EFFECT = "side effect" if torch.__version__ >= "2.13" else "move that line"


@pytest.mark.parametrize(
    ("make", "name", "line", "remedy"),
    [
        (lambda: ExitsEarly(lambda: nn.Linear(8, 8)), "forward", "x.sum() > 100", "torch.where"),
        (lambda: PrintsInLoop(lambda: nn.Linear(8, 8)), "forward", "next layer", "print outside"),
        (lambda: Checkpoints(Counting), "checkpoints", "self.calls.append", SIDE_EFFECT),
        pytest.param(
            *(lambda: nn.Sequential(Disabled(), Disabled()), "Disabled.forward", "", "disable"),
            marks=needs_torch("2.9", "this Dynamo does not say that a function is disabled"),
        ),
    ],
)
def test_a_model_left_in_eager_gets_one_warning_and_is_named_later(make, name, line, remedy):
    model, x = make(), torch.randn(4, 8)
    run = compiled(model)
    [notice] = notices_while(lambda: [run(x).sum().backward() for _ in range(2)])
    report = ascend.explain(run, x)  # Dynamo does not look at this code a second time.
    first = report.uncompiled[0]
    assert name in first.name and line in first.line and remedy in first.remedy
    assert first.line in notice and first.remedy in notice
    assert str(report).startswith("Not compiled.") and first.name in report.details()
    assert not ascend.explain(Block(), x).uncompiled


def test_no_warning_where_little_is_lost_or_the_backend_is_another():
    x, model = torch.randn(4, 8), ExitsEarly(Block)
    assert not notices_while(lambda: compiled(sample)(x, leaf(8, 8)))
    assert not notices_while(lambda: compiled(model)(x))
    assert str(ascend.explain(model, x)).startswith("Partly compiled.")
    assert not notices_while(lambda: torch.compile(Checkpoints(Counting), backend="eager")(x))


def test_a_break_in_a_wrapper_of_a_checkpoint_loses_no_layer():
    """As in LLaMA-Factory, whose wrapper calls `requires_grad_`."""

    def with_checkpointing(layer, x):
        torch._dynamo.graph_break()
        return checkpoint(layer, x, use_reentrant=False)

    class Wrapped(Stack):
        def forward(self, x):
            for layer in self.layers:
                x = with_checkpointing(layer, x)
            return x

    run = compiled(Wrapped(Block))
    assert not notices_while(lambda: run(leaf(4, 8)).sum().backward())


def test_the_user_is_not_asked_to_edit_a_library():
    remedy = remedies.for_a_break("Data-dependent branching", "/x/site-packages/t5.py:9: if x:")
    assert "optimize(model)" in remedy


def test_the_recompile_limit_gets_a_warning_with_the_guard():
    run = compiled(lambda x, word: x + len(word))
    with torch._dynamo.config.patch(recompile_limit=2):
        [notice] = notices_while(lambda: [run(torch.ones(2), "a" * n) for n in range(5)])
    assert "recompile limit" in notice and "word == " in notice


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compilation_shows_progress_on_a_terminal(is_terminal, monkeypatch, capsys):
    shown = []

    @torch.compiler.assume_constant_result
    def slowly():
        for _ in range(600 if is_terminal else 10):
            time.sleep(0.05)
            shown.append(capsys.readouterr().err)
            if any(shown):
                break
        return 2

    def step(x):
        return x * slowly()

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    compiled(step)(torch.ones(2))
    assert ("ascend backend: compiling step" in "".join(shown)) == is_terminal
