"""Counts one training step of three full-size jobs: in eager, patched by hand, and compiled.

    python benchmarks/npu_jobs.py [JOB ...] [--layers N] [--update] [--launches]

Each run is a process of its own under `simulate --no-values`. The figures are the simulator's
counts of launches, bytes and peak memory. They are not timings.
"""

from __future__ import annotations

import argparse
import collections
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]
Step = Callable[[], object]
WAYS = ("eager", "patched", "compiled")
FIGURES = ("launches", "gigabytes", "peak_gib")


def language_loss(model: nn.Module, batch: Batch) -> Tensor:
    labels = torch.where(batch["attention_mask"] == 0, -100, batch["input_ids"])
    return model(**batch, labels=labels).loss


def grpo_loss(model: nn.Module, batch: Batch) -> Tensor:
    """The clipped policy gradient. Only the sampled tokens' probabilities are used."""
    sampled, counts = batch["input_ids"][:, 1:], batch["attention_mask"][:, 1:]
    scores = (model(**batch).logits[:, :-1] / 0.7).float()
    log_p = scores.log_softmax(-1).gather(-1, sampled.unsqueeze(-1)).squeeze(-1)
    ratio = torch.exp(log_p - log_p.detach())
    return -(counts * ratio.clamp(0.8, 1.2).minimum(ratio)).sum() / counts.sum()


def qwen3(hidden: int, heads: int, layers: int, tied: bool) -> dict[str, int | bool]:
    return {
        "hidden_size": hidden,
        "intermediate_size": 3 * hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_hidden_layers": layers,
        "vocab_size": 151_936,
        "tie_word_embeddings": tied,
    }


@dataclass(frozen=True)
class Job:
    config: dict[str, int | bool]
    rows: int
    length: int
    checkpointing: bool = False
    lora: bool = False
    loss: Callable[[nn.Module, Batch], Tensor] = language_loss

    def model(self, layers: int | None) -> nn.Module:
        import peft
        import transformers

        sizes = self.config | ({"num_hidden_layers": layers} if layers else {})
        config = transformers.Qwen3Config(use_cache=False, **sizes)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            if self.checkpointing:
                model.gradient_checkpointing_enable()
            if self.lora:
                adapters = peft.LoraConfig(r=16, target_modules="all-linear")
                model = peft.get_peft_model(model, adapters)
        model.to_empty(device="npu").tie_weights()
        return model.train()

    def batch(self, length: int) -> Batch:
        """Padded on the right: the shortest row is half the longest."""
        valid = torch.linspace(length, length // 2, self.rows).unsqueeze(1)
        mask = (torch.arange(length) < valid).long()
        ids = torch.randint(1000, mask.shape)
        return {"input_ids": ids.to("npu"), "attention_mask": mask.to("npu")}


SMALL, LARGE = qwen3(1024, 16, 28, tied=True), qwen3(4096, 32, 36, tied=False)
JOBS = {
    "lora": Job(LARGE, 2, 2048, checkpointing=True, lora=True),
    "full": Job(SMALL, 4, 1024),
    "grpo": Job(SMALL, 4, 4096, checkpointing=True, loss=grpo_loss),
}


def patch_by_hand() -> None:
    """The peer: Huawei's fused norm, SwiGLU and rotary, put in as training frameworks do."""
    from transformers.models.qwen3 import modeling_qwen3 as source

    npu = torch.ops.npu

    def norm(self: nn.Module, x: Tensor) -> Tensor:
        return npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]

    def mlp(self: nn.Module, x: Tensor) -> Tensor:
        both = torch.cat([self.gate_proj(x), self.up_proj(x)], dim=-1)
        return self.down_proj(npu.npu_swiglu(both, -1))

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
        return [npu.npu_rotary_mul(x, cos.unsqueeze(1), sin.unsqueeze(1)) for x in (q, k)]

    source.Qwen3RMSNorm.forward, source.Qwen3MLP.forward = norm, mlp
    source.apply_rotary_pos_emb = rotate


def last_pass(job: Job, way: str, model: nn.Module, options: dict[str, object]) -> Step:
    """Runs three lengths, and gives the forward and backward at a fourth."""
    loss = job.loss
    if way == "patched":
        patch_by_hand()
    elif way == "compiled" and loss is language_loss:
        model.compile(backend="ascend", options=options)
    elif way == "compiled":
        loss = torch.compile(loss, backend="ascend", options=options)
    for length in (job.length - 136, job.length - 72, job.length - 27):
        loss(model, job.batch(length)).backward()
        model.zero_grad()
    batch = job.batch(job.length)
    return lambda: loss(model, batch).backward()


def last_update(job: Job, way: str, model: nn.Module, options: dict[str, object]) -> Step:
    """Runs three updates under a schedule, and gives the fourth: clipping, then AdamW."""
    weights = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-5, fused=way == "patched" or None)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)

    def update() -> None:
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()

    step = torch.compile(update, backend="ascend", options=options) if way == "compiled" else update
    for is_warm_up in (True, True, True, False):
        for x in weights:
            x.grad = torch.empty_like(x)
        if is_warm_up:
            step()
            schedule.step()
    return step


def count(name: str, way: str, chosen: argparse.Namespace) -> dict[str, object]:
    from torch_ascend_backend.simulator import record_launches

    job = JOBS[name]
    model = job.model(chosen.layers)
    step = (last_update if chosen.update else last_pass)(job, way, model, chosen.options)
    resident = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    with record_launches() as launches:
        step()
    records = torch._dynamo.utils
    in_backend = records.compilation_time_metrics.get("OutputGraph.call_user_compiler", [])
    return {
        "launches": len(launches),
        "gigabytes": round((launches.bytes_read + launches.bytes_written) / 1e9, 1),
        "peak_gib": round((torch.npu.max_memory_allocated() - resident) / 2**30, 2),
        "graphs": records.counters["stats"]["unique_graphs"],
        "backend_seconds": round(sum(in_backend)),
        "by_name": collections.Counter(launches).most_common(),
    }


def compare(name: str, chosen: argparse.Namespace) -> None:
    simulate = [sys.executable, "-m", "torch_ascend_backend.cli", "simulate", "--no-values"]
    found = {}
    for way in chosen.ways:
        command = [*simulate, "--soc", chosen.soc, __file__, *sys.argv[1:], "--run", name, way]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        own = found[way] = json.loads(done.stdout.rpartition("counts: ")[2].splitlines()[0])
        row = f"{name:<6}{way:<10}" + "".join(f"{own[figure]:>11,}" for figure in FIGURES)
        note = f"   {own['graphs']} graph(s), {own['backend_seconds']} s in the backend"
        print(row + note * (way == "compiled"), flush=True)
        for launch, times in own["by_name"] if chosen.launches else ():
            print(f"{times:>27}  {launch}")
    if {"patched", "compiled"} <= found.keys():
        shares = (found["compiled"][key] / max(found["patched"][key], 0.01) for key in FIGURES)
        print(f"{name:<6}{'of patched':<10}" + "".join(f"{share:>11.2f}" for share in shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick run")
    parser.add_argument("--update", action="store_true", help="count clipping and AdamW instead")
    parser.add_argument("--launches", action="store_true", help="list the launches by name")
    parser.add_argument("--options", type=json.loads, default={}, help="the backend's, as JSON")
    parser.add_argument("--soc", default="Ascend910B2")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if unknown := set(chosen.jobs) - JOBS.keys():
        parser.error(f"no job is called {unknown.pop()}")
    if chosen.run:
        print("counts:", json.dumps(count(*chosen.run, chosen)))
        return
    print(f"Counts from a simulated {chosen.soc}. Nothing was timed, and nothing ran on hardware.")
    print(f"{'':16}{'launches':>11}{'GB moved':>11}{'peak GiB':>11}")
    for name in chosen.jobs or JOBS:
        compare(name, chosen)


if __name__ == "__main__":
    main()
