"""The gated delta rule, and DoRA: functions of Hugging Face's that are traced in our spelling."""

import copy

import pytest
import torch
import torch.nn.functional as F
from recipe_support import language_model, one_step, padded_batch, with_checkpointing, with_lora
from support import assert_same, compiled, leaf, observe, reporting
from torch.utils.checkpoint import checkpoint
from training_support import graph_count

import torch_ascend_backend as ascend
from torch_ascend_backend.fx_passes.ops.delta_rule import gated_delta_rule

needs_new_dynamo = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs a newer Dynamo")


def token_by_token(query, key, value, g, beta, state):
    results = []
    for q, k, v, log_decay, rate in zip(*(x.unbind(1) for x in (query, key, value, g, beta))):
        state = state * log_decay.exp()[..., None, None]
        error = v[..., None, :] - k[..., None, :] @ state
        state = state + k[..., None] @ (error * rate[..., None, None])
        results.append((q[..., None, :] @ state).squeeze(-2))
    return torch.stack(results, 1), state


@pytest.mark.parametrize(("length", "chunk"), [(3, 8), (16, 8), (17, 6), (70, 64)])
@pytest.mark.parametrize("keys_are_alike", [False, True])
def test_chunks_give_what_the_definition_gives(length, chunk, keys_are_alike):
    key = F.normalize(torch.randn(2, length, 3, 4) + 20 * keys_are_alike, dim=-1)
    g = -0.1 * torch.rand(2, length, 3)
    beta = torch.rand(2, length, 3)
    given = [x.requires_grad_() for x in (key, g, beta)]
    args = leaf(2, length, 3, 4), given[0], leaf(2, length, 3, 5), *given[1:], leaf(2, 3, 4, 5)
    got = observe(lambda *xs: gated_delta_rule(*xs, chunk), args)
    assert_same(got, observe(token_by_token, args), tol=1e-4)


@needs_new_dynamo
@pytest.mark.slow
def test_qwen3_5_needs_no_graph_for_a_new_number_of_chunks():
    delta = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    delta |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    eager = with_checkpointing(language_model("qwen3_5_text", use_cache=False, **delta, **layers))
    model = ascend.optimize(copy.deepcopy(eager), {"strict": True})
    counts = []
    with reporting() as report:
        for length in (70, 128, 200):
            batch = padded_batch(length)
            assert_same(one_step(model, batch), one_step(eager, batch), tol=1e-3)
            counts.append(graph_count())
    assert counts[0] == counts[-1]
    assert "ascend.linear_recurrence" in {op.op for op in report().eager_ops}


@needs_new_dynamo
def test_a_checkpointed_layer_with_dora_is_one_graph():
    model = with_lora(language_model(), use_dora=True)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    x = leaf(2, 3, 32)

    def checkpointed(layer, x):
        return checkpoint(layer, x, use_reentrant=False)

    with reporting() as report:
        got = observe(compiled(checkpointed, fullgraph=True), (layer, x))
    assert_same(got, observe(checkpointed, (layer, x)), tol=1e-4)
    assert report().kernels
