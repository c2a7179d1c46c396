"""`skip_padding` on models of `transformers`, with the plain line and with `optimize`."""

import copy
import pickle

import pytest
import torch
from padding_cases import padding_notes
from recipe_support import language_model, one_step, padded_batch, with_checkpointing, with_lora
from support import assert_same, reporting
from test_optimize import Model as OwnModel, step as own_step

import torch_ascend_backend as ascend

SKIP = {"skip_padding": True, "strict": True}
SKIPPED = "{}% of this batch's rows were skipped"
slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a newer Dynamo")


def two_layers(family="qwen3", **settings):
    settings = {"num_hidden_layers": 2, "vocab_size": 512, "use_cache": False} | settings
    return language_model(family, **settings)


def notes_of_steps(model, eager, *batches):
    """Each step must be eager's. Gives what was said of the last."""
    for batch in batches:
        torch.manual_seed(0)
        want = one_step(eager, batch)
        torch.manual_seed(0)
        with reporting() as report:
            got = one_step(model, batch)
        assert_same(got, want, tol=1e-4)
    return padding_notes(report())


def labelled_everywhere(batch):
    return batch | {"labels": batch["input_ids"]}


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=slow)])
def test_optimized_blocks_skip_padding_after_one_trial(reentrant):
    eager = with_checkpointing(with_lora(two_layers(), lora_dropout=0.25), reentrant)
    model = ascend.optimize(copy.deepcopy(eager), SKIP)
    assert SKIPPED.format(0) in notes_of_steps(model, eager, padded_batch(8))
    assert SKIPPED.format(23) in notes_of_steps(model, eager, padded_batch(10))
    # The padding before each first token predicts it, and so is computed.
    assert SKIPPED.format(17) in notes_of_steps(model, eager, padded_batch(10, "left"))
    # If all the padding has labels, no row can be skipped.
    notes = notes_of_steps(model, eager, labelled_everywhere(padded_batch(10)))
    assert notes == ["this batch has too little padding to skip"]


@slow
def test_two_forwards_keep_their_own_rows_until_the_backward():
    def both(model):
        model.zero_grad()
        losses = [model(**padded_batch(9, side)).loss for side in ("right", "left", "right")]
        sum(losses).backward()
        return {"gradients": [x.grad for x in model.parameters()]}

    eager = with_checkpointing(two_layers())
    model = ascend.optimize(copy.deepcopy(eager), SKIP)
    assert_same(both(model), both(eager), tol=1e-4)
    assert b"torch_ascend_backend" not in pickle.dumps(ascend.optimize(two_layers(), SKIP))


@slow
def test_one_block_that_mixes_rows_keeps_the_padding_in_all():
    eager = two_layers()
    eager.model.layers[1].mlp.register_forward_hook(lambda _, inputs, result: result.flip(1))
    model = ascend.optimize(copy.deepcopy(eager), SKIP)
    with pytest.warns(UserWarning, match="skip_padding has no effect.*flip.*may read padded"):
        notes = notes_of_steps(model, eager, padded_batch(8), padded_batch(10))
    assert not any("were skipped" in note for note in notes)


def test_a_model_of_the_users_own_is_optimized_as_without_the_option():
    eager = OwnModel()
    with pytest.warns(UserWarning, match="skip_padding has no effect.*causal language models"):
        model = ascend.optimize(copy.deepcopy(eager), SKIP)
    assert_same(own_step(model), own_step(eager))


@slow
def test_generation_gives_eagers_tokens():
    eager = two_layers(use_cache=True).eval()
    model = ascend.optimize(copy.deepcopy(eager), SKIP)
    for length in (8, 10):
        prompts = padded_batch(length, side="left")
        del prompts["labels"]
        settings = {"max_new_tokens": 3, "do_sample": False}
        with reporting() as report:
            tokens = model.generate(**prompts, **settings)
        assert tokens.equal(eager.generate(**prompts, **settings))
    assert SKIPPED.format(17) in padding_notes(report())


@slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"use_cache": True}),
        (
            "gemma3_text",
            {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("gpt2", {"n_embd": 32, "n_head": 2, "n_layer": 2}),
        ("phi3", {}),
        ("glm4", {}),
    ],
)
def test_the_plain_line_skips_padding_in_each_family(family, settings):
    eager = two_layers(family, **settings).train()
    model = copy.deepcopy(eager)
    model.compile(backend="ascend", options=SKIP)
    left = labelled_everywhere(padded_batch(10, "left"))
    notes = notes_of_steps(model, eager, left, padded_batch(10, "left"), padded_batch(10))
    assert SKIPPED.format(23) in notes and any(x.startswith("all row-wise") for x in notes)
