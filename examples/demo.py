"""Runs finetune_lora.py's recipe twice, in eager and compiled, and compares the losses."""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import tempfile
import time
import warnings

import torch
import transformers as hf
from finetune_lora import MODEL, has_npu, load, make_trainer, paragraphs

import torch_ascend_backend as ascend

UNTRAINED = "untrained"


class Steps(hf.TrainerCallback):
    """Keeps each step's loss and duration, and prints it beside an earlier run's."""

    def __init__(self, eager: Steps | None = None) -> None:
        self.eager = eager
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" not in logs:
            return
        self.seconds.append(time.perf_counter() - self.start)
        beside = f"   eager {self.eager.losses[len(self.losses)]:.4f}" if self.eager else ""
        self.losses.append(logs["loss"])
        print(f"  step {len(self.losses):2}   loss {logs['loss']:.4f}{beside}", flush=True)


def untrained() -> tuple[hf.PreTrainedModel, hf.PreTrainedTokenizerBase]:
    """A small Llama with random weights, which reads bytes and needs no download."""
    hf.set_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 384}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=2, initializer_range=0.1, **sizes, **heads)
    dtype = torch.bfloat16 if has_npu() else torch.float32
    return hf.AutoModelForCausalLM.from_config(config, dtype=dtype), hf.ByT5Tokenizer()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a name on the Hub, a folder, or '{UNTRAINED}'")
    parser.add_argument("--steps", type=int, default=10)
    given = parser.parse_args(argv)
    if given.steps < 1:
        parser.error("--steps must be at least 1")
    # Only the newest transformers knows the name that replaces it.
    warnings.filterwarnings("ignore", "`gradient_checkpointing` is deprecated")
    name = given.model or MODEL
    try:
        base, tokenizer = untrained() if name == UNTRAINED else load(name)
    except OSError as error:
        if given.model:
            parser.error(f"cannot load {name}: {error}")
        print(f"{MODEL} cannot be downloaded, so a small untrained model stands in.")
        name, (base, tokenizer) = UNTRAINED, untrained()

    runs: list[Steps] = []
    print(f"{name}, with LoRA and checkpointing, on paragraphs of mixed lengths.")
    for compiled in (False, True):
        print("Compiled. Its first two steps each make a graph." if compiled else "In eager.")
        with tempfile.TemporaryDirectory() as folder:
            model = copy.deepcopy(base)
            trainer = make_trainer(model, tokenizer, paragraphs(), folder, given.steps, compiled)
            trainer.remove_callback(hf.PrinterCallback)
            runs.append(Steps(*runs))
            trainer.add_callback(runs[-1])
            trainer.train()

    batch = next(iter(trainer.get_train_dataloader()))
    count = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)[1]
    report = ascend.explain(trainer.model, **batch, num_items_in_batch=count)
    print(f"\ncompiled: {report.summary()}")
    if not has_npu() and given.steps > 2:  # An NPU may be the simulator, whose times mean nothing.
        eager, ours = (statistics.median(run.seconds[2:]) for run in runs)
        print(f"a later step on the CPU: eager {eager:.2f} s, compiled {ours:.2f} s")
    # Rounding differs between the two runs, and training compounds it.
    allowed = 0.02 if base.dtype == torch.bfloat16 else 0.001
    eager, ours = (torch.tensor(run.losses) for run in runs)
    gap = (ours / eager - 1).abs().max().item()
    print(f"largest gap between the losses: {gap:.3%} (allowed: {allowed:.1%})")
    return 0 if gap <= allowed else 1


if __name__ == "__main__":
    sys.exit(main())
