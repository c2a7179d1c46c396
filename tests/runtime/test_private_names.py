"""What we take from torch's private parts works on this torch, and costs little when it moves."""

import json
import logging
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from moved_names import ask_for_every_name
from support import compiled

from torch_ascend_backend import _torch_private
from torch_ascend_backend._common import notices
from torch_ascend_backend._torch_private import dynamo_hooks, features, frames

ask_for_every_name()
TRIAL = Path(__file__).parents[1] / "support" / "moved_names.py"
EXPECTED = [feature for feature in features.ALL if feature._is_expected]


def test_this_torch_has_every_name():
    assert [name for feature in EXPECTED for name in feature._missing] == []


def require_only_their_features_are_lost(names):
    output = subprocess.check_output([sys.executable, TRIAL, *names], text=True)
    outcomes = [json.loads(line) for line in output.splitlines()]
    assert [outcome["name"] for outcome in outcomes] == names
    for outcome in outcomes:
        lost = [feature for feature in EXPECTED if outcome["name"] in feature.names]
        assert outcome["error"] is None and len(outcome["warnings"]) == 1, outcome
        assert all(feature.loss in outcome["warnings"][0] for feature in lost), outcome
        assert (outcome["kernels"] == 0) == (features.COMPILING in lost), outcome


def test_a_name_that_only_explain_uses_costs_nothing_else():
    require_only_their_features_are_lost(features.EXPLAIN.names)


@pytest.mark.slow
@pytest.mark.parametrize("feature", EXPECTED, ids=lambda feature: feature.loss[:30])
def test_any_name_may_go(feature):
    require_only_their_features_are_lost(feature.names)


def test_an_attribute_that_has_gone_turns_its_feature_off(monkeypatch):
    monkeypatch.setattr(features, "ALL", [])
    monkeypatch.setattr(notices, "_given", set())
    feature = features.Feature("less is done")
    read = feature.or_else(lambda: "nothing")(lambda owner: owner.real)
    assert read(3) == 3
    with pytest.warns(UserWarning, match="lacks the attribute real, so less is done") as caught:
        assert read(None) == read(3) == "nothing"
    assert len(caught) == 1


def test_a_graph_runs_in_eager_if_autograd_stops_saying_what_it_changes(monkeypatch):
    monkeypatch.setattr(features.COMPILING, "_missing", [])
    monkeypatch.setattr(notices, "_given", set())
    monkeypatch.setattr(_torch_private, "_analysis", lambda: types.SimpleNamespace(num_forward=1))
    x = torch.ones(3)
    with pytest.warns(UserWarning, match="input_info, so every graph runs in eager") as caught:
        result = compiled(lambda x: x.add_(1) * 2, strict=False)(x)
    assert (x.tolist(), result.tolist(), len(caught)) == ([2] * 3, [4] * 3, 1)


# These read Dynamo's frames and counters, and would give nothing, in silence, if those changed.
# tests/commands/test_explain.py does the same for graph breaks and for frames that are given up.


def test_the_cost_of_compiling_is_read():
    x = torch.ones(2, requires_grad=True)
    graphs, seconds = frames.cost_of_compiling()
    loss = compiled(lambda x: x.sum())(x)
    after_forward = frames.cost_of_compiling()
    loss.backward()
    assert after_forward[0] == graphs + 1
    assert seconds < after_forward[1] < frames.cost_of_compiling()[1]


def test_compiled_and_disabled_functions_are_recognised():
    def function(x):
        return x

    in_place = torch.nn.ReLU()
    in_place.compile(backend="ascend")
    assert all(map(frames.is_compiled, [compiled(function), compiled(torch.nn.ReLU()), in_place]))
    assert not frames.is_compiled(function) and not frames.is_compiled(torch.nn.ReLU())
    assert frames.is_disabled(torch.compiler.disable(function))
    assert not frames.is_disabled(function)


def test_the_recompile_limit_is_reported_though_dynamos_log_is_off(monkeypatch):
    monkeypatch.setattr(notices, "_given", set())
    monkeypatch.setattr(logging.getLogger("torch._dynamo.convert_frame"), "disabled", True)
    run = compiled(lambda x, word: x.view(len(word), -1))
    with torch._dynamo.config.patch(recompile_limit=2):
        run(torch.ones(6), "a")
        run(torch.ones(6), "bb")
        with pytest.warns(UserWarning, match="recompile limit.*word == 'bb'"):
            run(torch.ones(6), "ccc")


def test_the_function_that_dynamo_looks_up_is_found():
    def looked_up(x):
        return x.view(-1)

    looked_up.__module__ = "a_library"
    met = []
    dynamo_hooks.whenever_dynamo_meets(
        "a_library", lambda: met.append(dynamo_hooks.function_being_looked_up())
    )
    compiled(lambda x: looked_up(x))(torch.ones(2))
    assert looked_up in met
