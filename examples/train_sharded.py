"""Trains every weight of a Qwen3 under ZeRO-3 or FSDP2. It knows nothing of the backend.

    pip install ".[examples]" deepspeed
    ascend-backend compare --devices 8 torchrun --nproc-per-node 8 examples/train_sharded.py zero3

The weights and the tokens are random, so nothing is downloaded: it is for `compare` to count.
"""

import argparse
import tempfile

import torch
import transformers

SHARED = {"vocab_size": 151936, "num_key_value_heads": 8, "head_dim": 128, "use_cache": False}
MODELS = {
    "8B": {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_hidden_layers": 36,
    },
    "32B": {
        "hidden_size": 5120,
        "intermediate_size": 25600,
        "num_attention_heads": 64,
        "num_hidden_layers": 64,
    },
}
# Trainer works out each "auto" from its own arguments and from the model's width.
ZERO_3 = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "stage3_prefetch_bucket_size": "auto",
        "stage3_param_persistence_threshold": "auto",
    },
}
ENGINES = {
    "zero3": {"deepspeed": ZERO_3},
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
}


def rows_of(length: int, count: int) -> list[dict[str, torch.Tensor]]:
    """With no padding."""
    tokens = torch.randint(SHARED["vocab_size"], (count, length))
    return [{"input_ids": row, "labels": row} for row in tokens]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=ENGINES)
    parser.add_argument("--model", choices=MODELS, default="8B")
    parser.add_argument("--batch", type=int, default=2, help="rows on each device")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=10)
    given = parser.parse_args()

    with tempfile.TemporaryDirectory() as output:
        # These come first, so that ZeRO-3 shards each weight as it is made.
        arguments = transformers.TrainingArguments(
            output,
            bf16=True,
            gradient_checkpointing=True,
            per_device_train_batch_size=given.batch,
            max_steps=given.steps,
            save_strategy="no",
            **ENGINES[given.engine],
        )
        config = transformers.Qwen3Config(**SHARED, **MODELS[given.model])
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        rows = rows_of(given.length, given.steps * given.batch * arguments.world_size)
        transformers.Trainer(model, arguments, train_dataset=rows).train()


if __name__ == "__main__":
    main()
