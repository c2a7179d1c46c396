"""Fine-tune DistilGPT2 with the Hugging Face Trainer. One line differs from an eager script.

pip install ".[examples]"
python examples/finetune_distilgpt2.py --output distilgpt2-lighthouse
"""

from __future__ import annotations

import argparse

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

MODEL = "distilbert/distilgpt2"
LOGBOOK = [
    "Keeper's log: fog until noon, so the horn sounded every minute.",
    "Keeper's log: polished the lens and trimmed both wicks before dusk.",
    "Keeper's log: the supply boat brought oil, flour and three letters.",
    "Keeper's log: a gale from the west broke one pane in the lantern room.",
    "Keeper's log: calm sea, clear sky, eleven ships passed.",
    "Keeper's log: painted the gallery rail while the gulls complained.",
    "Keeper's log: wound the clockwork at midnight and again at four.",
    "Keeper's log: seals on the north rocks, and rain by the evening.",
]


def finetune(output: str, steps: int, batch_size: int = 4, compiled: bool = True) -> Trainer:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(MODEL)

    if compiled:
        # In place, so the model keeps its class and its checkpoints keep their keys.
        model.compile(backend="ascend")

    trainer = Trainer(
        model,
        TrainingArguments(
            output,
            max_steps=steps,
            per_device_train_batch_size=batch_size,
            logging_steps=1,
            save_only_model=True,
            report_to="none",
        ),
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[tokenizer(entry) for entry in LOGBOOK],
    )
    trainer.train()
    return trainer


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune DistilGPT2 on a lighthouse's logbook.")
    parser.add_argument("--output", required=True, help="the folder for checkpoints")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--eager", action="store_true", help="do not compile, to compare losses")
    arguments = parser.parse_args()
    finetune(arguments.output, arguments.steps, compiled=not arguments.eager)


if __name__ == "__main__":
    main()
