"""Fine-tunes a language model with Trainer, LoRA and checkpointing, as any script would.

    python examples/train_lora.py --output adapter
    ascend-backend run examples/train_lora.py --output adapter      # The same, compiled.

It uses an NPU if there is one. The text is the Python language reference, which comes with Python.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import transformers as hf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_TOKENS = 512


def paragraphs(text: str | None = None) -> list[str]:
    """Those of `text`, or else the reference's shorter ones, without its grammar and code."""
    if text is not None:
        return [part.strip() for part in text.split("\n\n") if part.strip()]
    parts = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = (" ".join(part.split()) for part in parts if part[:1].isupper() and part[-1] == ".")
    return [part for part in dict.fromkeys(prose) if len(part) < 360]


def load(name: str) -> tuple[hf.PreTrainedModel, hf.PreTrainedTokenizerBase]:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    dtype = torch.bfloat16 if has_npu() else torch.float32  # Most CPUs are slow at bf16.
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=dtype), tokenizer


def has_npu() -> bool:
    return bool(hf.is_torch_npu_available())


def make_trainer(
    base: hf.PreTrainedModel,
    tokenizer: hf.PreTrainedTokenizerBase,
    texts: list[str],
    output: str,
    steps: int,
) -> hf.Trainer:
    hf.set_seed(0)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=32))
    arguments = hf.TrainingArguments(
        output,
        max_steps=steps,
        per_device_train_batch_size=8,
        learning_rate=1e-3,
        gradient_checkpointing=True,
        bf16=has_npu(),
        use_cpu=not has_npu(),
        logging_steps=1,
        save_strategy="no",
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to="none",
    )
    rows = [tokenizer(text, truncation=True, max_length=MOST_TOKENS) for text in texts]
    pad_to_longest = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    return hf.Trainer(model, arguments, pad_to_longest, rows)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Fine-tune a language model with LoRA.")
    parser.add_argument("--output", required=True, help="the folder for the adapter")
    parser.add_argument("--model", default=MODEL, help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a file of paragraphs, parted by blank lines")
    parser.add_argument("--steps", type=int, default=20)
    return parser


def trainer_for(given: argparse.Namespace) -> hf.Trainer:
    texts = paragraphs(given.text and given.text.read_text())
    if not texts:
        raise SystemExit(f"{given.text} holds no text")
    return make_trainer(*load(given.model), texts, given.output, given.steps)


if __name__ == "__main__":
    trainer = trainer_for(command_line().parse_args())
    trainer.train()
    trainer.save_model()
    trainer.save_state()
