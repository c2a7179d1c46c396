"""A user's TRL script, with TRL's defaults: trl_script.py sft|dpo|grpo"""

import sys

import datasets
import peft
import torch
import trl

SETTINGS = {
    "output_dir": "out",
    "max_steps": 8,
    "save_steps": 8,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-3,
    "report_to": [],
    "model_init_kwargs": {"dtype": torch.bfloat16},
}


def rows_of(name):
    return datasets.load_dataset("json", data_files=f"data/{name}.jsonl", split="train")


def count_letters(completions, **_):
    return [float(len(completion)) for completion in completions]


def trainer_for(method):
    lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    if method == "sft":
        settings = trl.SFTConfig(**SETTINGS)
        return trl.SFTTrainer("model", settings, train_dataset=rows_of("chats"), peft_config=lora)
    if method == "dpo":
        settings = trl.DPOConfig(**SETTINGS)
        pairs = rows_of("pairs")
        return trl.DPOTrainer("model", args=settings, train_dataset=pairs, peft_config=lora)
    settings = trl.GRPOConfig(**SETTINGS, num_generations=2, max_completion_length=6)
    prompts = rows_of("pairs").select_columns("prompt")
    return trl.GRPOTrainer("model", count_letters, settings, prompts, peft_config=lora)


if __name__ == "__main__":
    torch.manual_seed(0)
    trainer_for(sys.argv[1]).train()
