import copy
import json
import random
import re

import expecttest
import pytest
import torch
from support import compiled, leaf
from torch import nn

import torch_ascend_backend as ascend


def sample(x, weight):
    scores = (x @ weight * 0.5).softmax(-1)
    print(end="")
    return scores.cumsum(0) + 1


def test_the_report_reads_well(monkeypatch, request):
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(request.path.parent)
    report = ascend.explain(sample, torch.randn(4, 8), leaf(8, 8))
    text = re.sub(r"\.py:\d+", ".py", str(report))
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
