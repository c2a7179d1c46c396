"""Tiny Hugging Face models with random weights: generation, and padded batches."""

import pytest
import torch
from training_support import compare, graph_count, train

transformers = pytest.importorskip("transformers")


def tiny_llama():
    config = transformers.LlamaConfig(
        vocab_size=41,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.3,
        pad_token_id=0,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("cache", ["static", pytest.param("dynamic", marks=pytest.mark.slow)])
def test_generate_with_a_kv_cache(cache):
    prompts = torch.tensor([[0, 0, 5, 9], [7, 3, 11, 2]])

    def script(model, prepare):
        model.forward = prepare(model.forward)
        generated = model.generate(
            prompts,
            attention_mask=prompts != 0,
            max_new_tokens=8,
            do_sample=False,
            cache_implementation=cache,
            disable_compile=True,  # Or a static cache would bring in Inductor.
            return_dict_in_generate=True,
            output_logits=True,
        )
        return generated.sequences, generated.logits

    start = graph_count()
    compare(script, tiny_llama().eval(), phases=["forward"], dynamic=None)
    assert graph_count() - start <= 3


@pytest.mark.slow
def test_padded_batches_with_gradient_checkpointing_under_autocast():
    def script(model, prepare):
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        run = prepare(model)

        def loss(tokens):
            labels = tokens.masked_fill(tokens == 0, -100)
            with torch.autocast("cpu", torch.bfloat16):
                return run(tokens, attention_mask=tokens != 0, labels=labels, use_cache=False).loss

        data = [torch.randint(1, 41, (3, length)) for length in (6, 9, 13)]
        for tokens in data:
            tokens[0, -2:] = 0
        return train(model, loss, [(tokens,) for tokens in data])

    compare(script, tiny_llama().train(), tol=5e-2, dynamic=None)
