"""A step of LoRA fine-tuning as Trainer takes it: a pretrained model, and padded text."""

from __future__ import annotations

import random
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from workloads import DEFAULT, Setting, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = 8


class TrainerStep(Workload):
    """The model returns its logits beside the loss, so only `skip_padding` can skip anything."""

    def step(self, function: Callable[..., Any] | None = None) -> tuple[Tensor, ...]:
        loss, _ = (function or self.function)(*self.inputs)
        return loss.detach(), *torch.autograd.grad(loss, self.leaves)


def paragraphs(count: int) -> list[str]:
    """Of the Python language reference, which comes with Python."""
    parts = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = {" ".join(part.split()) for part in parts if part[:1].isupper() and part[-1] == "."}
    return random.Random(0).sample(sorted(prose), count)


def padded_step(on: Setting = DEFAULT) -> Workload:
    import peft
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=on.dtype)
    adapters = peft.LoraConfig(r=16, init_lora_weights="gaussian")
    model = peft.get_peft_model(model, adapters).to(on.device).train()
    batch = tokenizer(paragraphs(ROWS), padding=True, padding_side="right", return_tensors="pt")
    tokens = batch["input_ids"].to(on.device)
    mask = batch["attention_mask"].to(on.device)
    print(f"{MODEL}, {ROWS} x {mask.size(1)} tokens, {1 - mask.float().mean():.0%} padding")

    def loss_and_logits(tokens: Tensor, mask: Tensor) -> Any:
        labels = tokens.masked_fill(mask == 0, -100)
        output = model(input_ids=tokens, attention_mask=mask, labels=labels, use_cache=False)
        return output.loss, output.logits

    leaves = [x for x in model.parameters() if x.requires_grad]
    return TrainerStep(loss_and_logits, (tokens, mask), leaves)
