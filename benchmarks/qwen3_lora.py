"""Fine-tunes a model of Qwen3-8B's size with LoRA, on random tokens in padded batches.

    ascend-backend compare benchmarks/qwen3_lora.py --batch 16

An ordinary script, which knows nothing of the backend. The weights are random, not downloaded.
"""

import argparse

import peft
import torch
import torch_npu  # noqa: F401
from transformers import AutoModelForCausalLM, Qwen3Config

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--length", type=int, default=2048)
parser.add_argument("--layers", type=int, default=36)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--output", default="qwen3-lora")
options = parser.parse_args()

config = Qwen3Config(
    num_hidden_layers=options.layers,
    hidden_size=4096,
    intermediate_size=12288,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=151936,
    use_cache=False,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.gradient_checkpointing_enable()
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
model.to("npu").train()

optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
for step in range(options.steps):
    length = options.length - 8 * (step % 4)
    mask = torch.arange(length) < torch.linspace(length, length // 2, options.batch)[:, None]
    tokens = torch.randint(config.vocab_size, mask.shape)
    batch = {
        "input_ids": tokens,
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, -100),
    }
    loss = model(**{name: value.to("npu") for name, value in batch.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
model.save_pretrained(options.output)
