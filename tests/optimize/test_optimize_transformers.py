"""`optimize` on models of `transformers`: their checkpoints, caches and collected outputs."""

import copy
import pickle

import families
import pytest
import torch
from recipe_support import language_model, one_step, padded_batch, with_checkpointing, with_lora
from support import assert_same, reporting
from training_support import fused_operators, graph_count

import torch_ascend_backend as ascend

STRICT = {"strict": True}
pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a newer Dynamo")


def three_layers(family="qwen3", **settings):
    return language_model(family, num_hidden_layers=3, vocab_size=512, **settings)


def assert_trains_as_eager(model, eager, graphs):
    before = graph_count()
    with reporting() as report:
        for length in (7, 10):
            batch = padded_batch(length)
            assert_same(one_step(model, batch), one_step(eager, batch), tol=1e-4)
    assert graph_count() - before == graphs
    assert "silu" in fused_operators(report())
    assert not report().uncompiled
    return report()


def test_before_peft_and_checkpointing():
    model = with_checkpointing(with_lora(ascend.optimize(three_layers(), STRICT)))
    eager = with_checkpointing(with_lora(three_layers()))
    # The layers, the last norm, the rotary angles and the loss.
    report = assert_trains_as_eager(model, eager, graphs=4)
    assert "head_and_loss" in {rewrite.pass_name for rewrite in report.rewrites}


@pytest.mark.slow
def test_layers_that_fill_a_cache_share_a_graph():
    model = ascend.optimize(three_layers(use_cache=True), STRICT)
    eager = three_layers(use_cache=True)
    assert_trains_as_eager(model, eager, graphs=4)
    ours, theirs = (twin(**padded_batch(7)).past_key_values for twin in (model, eager))
    for layer, expected in zip(ours.layers, theirs.layers, strict=True):
        torch.testing.assert_close(layer.keys, expected.keys)


@pytest.mark.slow
def test_router_logits_are_collected_inside_a_checkpoint():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    balancing = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    eager = with_checkpointing(three_layers("qwen3_moe", **experts, **balancing))
    model = ascend.optimize(copy.deepcopy(eager), STRICT)
    assert_trains_as_eager(model, eager, graphs=4)


@pytest.mark.slow
def test_rollouts_references_and_updates_stop_making_graphs():
    def one_round(model, length):
        prompts = padded_batch(length, side="left")
        del prompts["labels"]
        tokens = model.eval().generate(**prompts, max_new_tokens=3, do_sample=False)
        with torch.no_grad(), model.disable_adapter():
            reference = model(tokens).logits
        return {"rollout": [tokens, reference], **one_step(model.train(), padded_batch(length))}

    eager = with_checkpointing(with_lora(three_layers()))
    model = ascend.optimize(copy.deepcopy(eager), STRICT)
    counts = []
    for length in (6, 9, 12):
        assert_same(one_round(model, length), one_round(eager, length), tol=1e-4)
        counts.append(graph_count())
    assert counts[0] == counts[-1]


def test_saving_and_pickling_hold_nothing_of_ours(tmp_path):
    model = ascend.optimize(three_layers())
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    pickled = pickle.dumps(model)
    assert b"ascend" not in pickled
    batch = padded_batch(5)
    torch.testing.assert_close(pickle.loads(pickled)(**batch).loss, loaded(**batch).loss)


@pytest.mark.slow
def test_more_images_and_windows_need_no_new_graph():
    eager = families.build("qwen2_5_vl").model.visual
    tower = copy.deepcopy(eager)
    ascend.optimize(tower, STRICT)
    counts = []
    with reporting() as report, torch.no_grad():
        for step in range(4):
            batch = families.FAMILIES["qwen2_5_vl"].batch(step)
            images = batch["pixel_values"], batch["image_grid_thw"]
            torch.testing.assert_close(tower(*images).pooler_output, eager(*images).pooler_output)
            counts.append(graph_count())
    assert counts[1] == counts[-1]
    assert "silu" in fused_operators(report())
