"""Runs train_lora.py twice, as it is and under `ascend-backend run`, and compares the losses."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import transformers as hf
from train_lora import MODEL, has_npu

UNTRAINED = "untrained"
SCRIPT = str(Path(__file__).with_name("train_lora.py"))
RUN = [sys.executable, "-m", "torch_ascend_backend.cli", "run"]
OPTIONS = '{"skip_padding": true}'
WARM_STEPS = 3  # Those before may compile.


class Steps(NamedTuple):
    losses: list[float]
    seconds: list[float]


def save_untrained(folder: Path) -> str:
    """A small Llama with random weights, which reads bytes and needs no download."""
    hf.set_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 384}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=2, initializer_range=0.1, **sizes, **heads)
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    hf.ByT5Tokenizer().save_pretrained(folder)
    return str(folder)


def choose_model(name: str | None, folder: Path) -> str:
    if name is None:
        try:
            hf.AutoConfig.from_pretrained(MODEL)
            return MODEL
        except OSError:
            print(f"{MODEL} cannot be downloaded, so a small untrained model stands in.")
    return save_untrained(folder / UNTRAINED) if name in (None, UNTRAINED) else name


def train(launcher: list[str], model: str, steps: int, output: Path) -> Steps:
    """Trainer prints a line after each step, which is how the steps are timed."""
    command = [*launcher, SCRIPT, "--model", model, "--steps", str(steps), "--output", str(output)]
    ends = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        for line in child.stdout:
            if line.startswith("{'loss'"):
                ends.append(time.perf_counter())
                print(f"  step {len(ends):2}  {line.strip()}", flush=True)
    if child.returncode:
        raise SystemExit(child.returncode)
    history = json.loads((output / "trainer_state.json").read_text())["log_history"]
    losses = [row["loss"] for row in history if "loss" in row]
    return Steps(losses, [end - start for start, end in itertools.pairwise(ends)])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a name on the Hub, a folder, or '{UNTRAINED}'")
    parser.add_argument("--steps", type=int, default=10)
    given = parser.parse_args(argv)
    if given.steps < 1:
        parser.error("--steps must be at least 1")

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = choose_model(given.model, folder)
        print("$ python examples/train_lora.py", flush=True)
        eager = train([sys.executable, "-u"], model, given.steps, folder / "eager")
        print(
            f"$ ascend-backend run --options '{OPTIONS}' python examples/train_lora.py", flush=True
        )
        ours = train(
            [*RUN, "--options", OPTIONS, sys.executable, "-u"],
            model,
            given.steps,
            folder / "compiled",
        )

    # An NPU may be the simulator, whose times mean nothing.
    if not has_npu() and given.steps > WARM_STEPS:
        before, after = (statistics.median(run.seconds[WARM_STEPS - 1 :]) for run in (eager, ours))
        print(f"a later step on the CPU: eager {before:.2f} s, compiled {after:.2f} s")
        print(f"that is {before / after:.2f} times as fast")
    # Rounding differs between the two runs, and training compounds it. An NPU trains in bf16.
    allowed = 0.02 if has_npu() else 0.001
    gap = max(abs(got / want - 1) for got, want in zip(ours.losses, eager.losses, strict=True))
    print(f"largest gap between the losses: {gap:.3%} (allowed: {allowed:.1%})")
    return 0 if gap <= allowed else 1


if __name__ == "__main__":
    sys.exit(main())
