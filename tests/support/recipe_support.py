"""Small transformers models, set up as people set them up for fine-tuning."""

import warnings

import pytest
import torch

hf, peft = map(pytest.importorskip, ("transformers", "peft"))

VOCABULARY = 96
SIZES = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": VOCABULARY, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}


def language_model(family="qwen3", dtype=torch.float32, **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **SIZES | settings)
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype)


def with_lora(model, **settings):
    # Both matrices start non-zero, so that every gradient is non-zero at the first step.
    settings = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))


def with_checkpointing(model, reentrant=False):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Its new name is in few releases.
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


def padded_batch(length, side="right", rows=3, device="cpu"):
    generator = torch.Generator().manual_seed(length)
    real = torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]
    real = {"right": real, "left": real.flip(1), "none": torch.ones_like(real)}[side]
    tokens = torch.randint(3, VOCABULARY, (rows, length), generator=generator) * real
    labels = tokens.masked_fill(~real, -100)
    batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}
    return {name: x.to(device) for name, x in batch.items()}


def one_step(model, batch):
    """The loss, and the gradient of each weight that is trained."""
    model.zero_grad()
    (loss := model(**batch).loss).backward()
    return {
        "loss": [loss.detach().cpu()],
        "gradients": [p.grad.cpu() for p in model.parameters() if p.requires_grad],
    }
