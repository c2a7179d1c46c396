"""Each framework's own commands on a tiny model, as its users would type them."""

import json
import random
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf

STEPS = 8
WORDS = ["red", "kite", "over", "the", "quiet", "harbour", "and", "two", "boats", "at", "dawn"]


class Job(NamedTuple):
    package: str
    command: str
    most_launches: float  # As a share of eager's.


TRAINER = (
    f"--output_dir out --max_steps {STEPS} --save_steps {STEPS} --logging_steps 1 "
    "--learning_rate 1e-3 --report_to none --gradient_accumulation_steps 1"
)
LLAMAFACTORY = (
    "llamafactory-cli train --model_name_or_path model --do_train --finetuning_type lora --bf16 "
    f"--dataset_dir data --template chatml --per_device_train_batch_size 2 {TRAINER}"
)
SWIFT = (
    "swift sft --model model --model_type qwen3 --template chatml --check_model false "
    f"--torch_dtype bfloat16 --dataloader_num_workers 0 --dataset data/chats.jsonl {TRAINER}"
)
TRL = f"python {Path(__file__).with_name('trl_script.py')}"
VERL = (
    "torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 "
    "--local-addr 127.0.0.1 -m verl.trainer.sft_trainer model.path=model "
    "data.train_files=data/chats.parquet data.train_batch_size=2 data.num_workers=0 "
    "data.ignore_input_ids_mismatch=true optim.lr=1e-3 trainer.logger=[console] "
    f"trainer.total_training_steps={STEPS} trainer.default_local_dir=out"
)
FLAT = "--padding_free true --attn_impl flash_attn --per_device_train_batch_size 2"

# ms-swift and verl have put in Huawei's fused operators already, so less is left to gain.
JOBS = {
    "llamafactory-sft": Job("llamafactory", f"{LLAMAFACTORY} --stage sft --dataset chats", 0.4),
    "llamafactory-dpo": Job("llamafactory", f"{LLAMAFACTORY} --stage dpo --dataset pairs", 0.5),
    "llamafactory-flash": Job(
        "llamafactory", f"{LLAMAFACTORY} --stage sft --dataset chats --flash_attn fa2", 0.4
    ),
    "swift-sft": Job("swift", SWIFT, 0.65),
    "swift-flat": Job("swift", f"{SWIFT} {FLAT}", 0.65),
    "trl-sft": Job("trl", f"{TRL} sft", 0.55),
    "trl-dpo": Job("trl", f"{TRL} dpo", 0.55),
    "trl-grpo": Job("trl", f"{TRL} grpo", 0.55),
    "verl-sft": Job("verl", VERL, 0.75),
}


def write_inputs(folder):
    _write_model(folder / "model")
    (folder / "data").mkdir()
    _write_data(folder / "data")


def _write_model(folder):
    torch.manual_seed(0)
    tokenizer = hf.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = hf.Qwen3Config(
        vocab_size=len(tokenizer) + 64,  # No multiple of TRL's chunk, as Qwen's is not.
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        tie_word_embeddings=True,
        initializer_range=0.1,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    hf.Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _write_data(folder):
    import pandas  # Which every framework brings.

    generator = random.Random(0)

    def text():
        return " ".join(generator.choices(WORDS, k=generator.randint(4, 30)))

    def chat():
        return {"messages": [{"role": role, "content": text()} for role in ("user", "assistant")]}

    chats = pandas.DataFrame([chat() for _ in range(32)])
    chats.to_json(folder / "chats.jsonl", orient="records", lines=True)
    chats.to_parquet(folder / "chats.parquet")
    columns = ("prompt", "chosen", "rejected")
    pairs = pandas.DataFrame([{name: text() for name in columns} for _ in range(32)])
    pairs.to_json(folder / "pairs.jsonl", orient="records", lines=True)

    roles = {"user_tag": "user", "assistant_tag": "assistant"}
    for_llamafactory = {
        "chats": {
            "file_name": "chats.jsonl",
            "formatting": "sharegpt",
            "columns": {"messages": "messages"},
            "tags": {"role_tag": "role", "content_tag": "content", **roles},
        },
        "pairs": {
            "file_name": "pairs.jsonl",
            "ranking": True,
            "columns": {"query": None, **{name: name for name in columns}},
        },
    }
    (folder / "dataset_info.json").write_text(json.dumps(for_llamafactory))
