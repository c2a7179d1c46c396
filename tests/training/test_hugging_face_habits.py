"""What transformers, PEFT and `kernels` do in a forward does not cut the graph, or change."""

import functools
import logging

import pytest
import torch
from recipe_support import language_model, one_step, padded_batch, with_checkpointing, with_lora
from support import assert_same, check, compiled, leaf, reporting
from torch.utils.checkpoint import checkpoint
from training_support import fused_operators, graph_count

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="needs a newer Dynamo")


def assert_one_graph_with_eagers_gradients(make, backend="ascend", reentrant=False):
    model, batch, start = make(), padded_batch(7), graph_count()
    model.compile(backend=backend)
    with_checkpointing(model, reentrant)  # Afterwards, as Trainer does.
    with reporting() as report:
        got = one_step(model, batch)
    assert graph_count() - start == 1
    assert_same(got, one_step(with_checkpointing(make(), reentrant), batch), tol=1e-4)
    assert all(gradient.any() for gradient in got["gradients"])
    if backend == "ascend":
        gradient = "silu_backward" if torch.__version__ >= "2.13" else "sigmoid"
        assert {"silu", gradient} <= fused_operators(report())


@pytest.mark.parametrize(
    "backend, reentrant",
    [
        ("ascend", False),
        pytest.param("ascend", True, marks=slow),
        pytest.param("aot_eager", False, marks=slow),
        pytest.param("eager", True, marks=slow),
    ],
)
def test_checkpointed_lora_is_one_graph(backend, reentrant):
    torch.compile(backend="ascend")(abs)  # Other backends meet our registrations too.
    assert_one_graph_with_eagers_gradients(lambda: with_lora(language_model()), backend, reentrant)


@slow
def test_experts_with_a_balancing_loss_are_one_graph():
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    losses = {"output_router_logits": True, "router_aux_loss_coef": 1.0}
    assert_one_graph_with_eagers_gradients(
        lambda: language_model("qwen3_moe", torch.float32, **experts, **losses), "aot_eager"
    )


def test_a_users_side_effect_in_a_checkpoint_happens_as_often_as_in_eager():
    def calls(prepare):
        seen = []

        def block(x):
            seen.append(1)
            return x.sin().exp()

        run = prepare(lambda x: checkpoint(block, x * 2, use_reentrant=False))
        run(leaf(4)).sum().backward()
        return len(seen)

    assert calls(compiled) == calls(lambda fn: fn) == 2


def test_a_frozen_embedding_still_feeds_a_reentrant_checkpoint_that_runs_in_eager():
    model, weight = language_model().requires_grad_(False), leaf(32)
    model.enable_input_require_grads()
    embedding, tokens = model.get_input_embeddings(), torch.tensor([3, 4])

    def gradient(embed):
        result = checkpoint(lambda x: (x * weight).tanh(), embed(tokens), use_reentrant=True)
        weight.grad = None
        result.sum().backward()
        return weight.grad

    ours = gradient(compiled(lambda tokens: embedding(tokens) * 2, fullgraph=True))
    torch.testing.assert_close(ours, gradient(lambda tokens: embedding(tokens) * 2))


@pytest.fixture
def logged():
    language_model()  # Importing it gives loggers their `warning_once`.
    logger, messages = logging.Logger("habits"), []
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda record: messages.append(record.getMessage())
    return logger, messages


def test_a_warning_given_once_is_still_given_once(logged):
    logger, messages = logged

    def fn(x):
        logger.warning_once("width %d", 4)
        return x.sin() + 1

    run = compiled(fn, fullgraph=True)
    for size in (4, 4, 5):
        run(torch.ones(size))
    assert messages == ["width 4"]


def test_a_warning_that_holds_a_tensor_is_given_with_its_value(logged):
    logger, messages = logged

    def fn(x):
        logger.warning_once("sum %d", x.sum())
        return x.sin() + 1

    compiled(fn)(torch.ones(4))
    assert messages == ["sum 4"]


def test_another_backend_meets_the_embeddings_hook_as_it_was_written():
    def saliency(prepare):
        model = language_model().requires_grad_(False)
        model.enable_input_require_grads()

        def embed(tokens):
            embedded = model.get_input_embeddings()(tokens)
            return model.lm_head(embedded).tanh().sum(), embedded

        compiled(embed)(torch.tensor([1]))  # So that the hook has our substitute.
        torch._dynamo.reset()
        loss, embedded = prepare(embed)(torch.tensor([3, 4]))
        loss.backward()
        return embedded.grad

    expected = saliency(lambda fn: fn)
    torch.testing.assert_close(saliency(torch.compile(backend="aot_eager")), expected)


def test_a_checkpoint_that_was_replaced_by_a_reentrant_one_is_traced(monkeypatch):
    """As ms-swift replaces it."""

    @functools.wraps(checkpoint)
    def reentrant(*args, use_reentrant=None, **kwargs):
        return checkpoint(*args, use_reentrant=True, **kwargs)

    def fn(x):
        return torch.utils.checkpoint.checkpoint(lambda x: x.sin().exp(), x * 2)

    monkeypatch.setattr(torch.utils.checkpoint, "_old_checkpoint", checkpoint, raising=False)
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", reentrant)
    check(fn, leaf(4), eager=None)
    assert torch.utils.checkpoint.checkpoint is reentrant
