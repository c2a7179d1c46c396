"""An exception in any part of the compiler costs speed and gives one warning, unless `strict`."""

import re
import warnings
from pathlib import Path

import pytest
import torch
from support import check, compiled, leaf

from torch_ascend_backend._common import notices
from torch_ascend_backend._common.notices import Cause
from torch_ascend_backend._compile import stages
from torch_ascend_backend.fx_passes import pipeline
from torch_ascend_backend.fx_passes.partition import reusable, stretches

STAGES = (pipeline.PRE_AUTOGRAD, pipeline.JOINT, pipeline.PER_GRAPH)


def fn(x):
    return (x.exp() * x).sum(-1)


def broken(graph, *_):
    next(node for node in graph.nodes if node.op.startswith("call")).args = ()  # Half done.
    raise KeyError("planted")


def contained(**expected):
    notices._given.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = check(fn, leaf(3, 5), eager=None, strict=False, **expected)
    [text] = (
        str(warning.message) for warning in caught if "ascend backend" in str(warning.message)
    )
    return report, text


@pytest.mark.parametrize("stage", STAGES, ids=["pre_autograd", "joint", "per_graph"])
def test_a_pass_that_raises(stage, monkeypatch):
    monkeypatch.setitem(stage, name := list(stage)[-1], broken)
    report, text = contained(kernels=0 if stage is pipeline.PER_GRAPH else 2)
    assert f"the {name} pass failed: KeyError('planted')" in text
    assert "in broken" in Path(re.search(r"with (\S+)$", text)[1]).read_text()
    assert all(op.reason.cause is Cause.BUG for op in report.eager_ops)
    torch._dynamo.reset()
    with pytest.raises(Exception, match="planted"):
        compiled(fn)(leaf(3, 5))


def test_code_generation_that_raises(monkeypatch):
    monkeypatch.setattr(stages, "generate", broken)
    report, text = contained(kernels=0)
    assert "code generation failed" in text
    assert [op.op for op in report.eager_ops] == ["the whole graph"] * 2


def test_a_rewrite_that_autograd_cannot_trace(monkeypatch):
    def wrong(graph, context):
        graph.find_nodes(op="call_method", target="sum")[0].update_arg(1, 7)
        context.record("summed over an axis that is not there")
        return graph

    monkeypatch.setitem(pipeline.PRE_AUTOGRAD, "wrong", wrong)
    assert "a rewrite before autograd failed" in contained(kernels=2)[1]


@pytest.mark.parametrize(
    ("module", "name", "place"),
    [(stretches, "add_checkpoints", "partitioning"), (reusable, "name_results", "naming results")],
)
def test_a_bug_in_a_budget(module, name, place, monkeypatch):
    monkeypatch.setattr(module, name, lambda *_: 1 / 0)
    assert f"{place} failed" in contained(kernels=2, activation_memory=2**20)[1]
