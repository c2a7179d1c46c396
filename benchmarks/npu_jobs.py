"""Counts one training step of three full-size jobs: in eager, tuned by hand, and compiled.

    python benchmarks/npu_jobs.py [JOB ...] [--ways WAY ...] [--layers N] [--update] [--launches]

eager     plain transformers on torch_npu, with padded batches
patched   Huawei's fused norm, SwiGLU and rotary, put in by hand
packed    that, with no padding, variable-length attention and the head in chunks
compiled  the eager way with one line added
optimized the eager way with `optimize`, which leaves a loss outside the model in eager
flat      the compiled way with flash_attention_2, on the batches of a padding-free collator

Each run is a process of its own under `simulate --no-values`. The figures are the simulator's
counts, and the time that its model of a step gives them. Nothing is timed.
"""

from __future__ import annotations

import argparse
import collections
import itertools
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import torch_ascend_backend as ascend

Batch = dict[str, Any]
Step = Callable[[], object]
WAYS = ("eager", "patched", "packed", "compiled", "optimized", "flat")
UPDATE_WAYS = ("eager", "patched", "compiled")
# Each way that compiles, and the hand-tuned way that is given the same tokens.
PEERS = {"compiled": "patched", "optimized": "patched", "flat": "packed"}
FIGURES = {
    "launches": "launches",
    "gigabytes": "GB moved",
    "teraflops": "TFLOP",
    "modelled_ms": "model ms",
    "peak_gib": "peak GiB",
}
IGNORED = -100
TEMPERATURE = 0.7
ROWS_IN_A_CHUNK = 2048


def language_loss(model: nn.Module, batch: Batch) -> Tensor:
    if "labels" in batch:
        return model(**batch).loss
    labels = torch.where(batch["attention_mask"] == 0, IGNORED, batch["input_ids"])
    return model(**batch, labels=labels).loss


def grpo_loss(model: nn.Module, batch: Batch) -> Tensor:
    """The clipped policy gradient. Only the sampled tokens' probabilities are used."""
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    is_real = batch["labels"] != IGNORED if "labels" in batch else batch["attention_mask"]
    counts = is_real[:, 1:]
    sampled = batch["input_ids"][:, 1:]
    scores = (model(**inputs).logits[:, :-1] / TEMPERATURE).float()
    log_p = scores.log_softmax(-1).gather(-1, sampled.unsqueeze(-1)).squeeze(-1)
    return -(counts * clipped_ratio(log_p)).sum() / counts.sum()


def clipped_ratio(log_p: Tensor) -> Tensor:
    ratio = torch.exp(log_p - log_p.detach())
    return ratio.clamp(0.8, 1.2).minimum(ratio)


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

    def sequences(self, longest: int) -> list[Tensor]:
        """The shortest is half the longest."""
        lengths = torch.linspace(longest, longest // 2, self.rows).ceil().int().tolist()
        return [torch.randint(1000, (length,)) for length in lengths]

    def batch(self, length: int) -> Batch:
        return padded(self.sequences(length))


def padded(sequences: list[Tensor]) -> Batch:
    """On the right."""
    ids = nn.utils.rnn.pad_sequence(sequences, batch_first=True)
    mask = nn.utils.rnn.pad_sequence([*map(torch.ones_like, sequences)], batch_first=True)
    return {"input_ids": ids.to("npu"), "attention_mask": mask.to("npu")}


def flattened(sequences: list[Tensor]) -> Batch:
    import transformers

    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": ids.tolist()} for ids in sequences])
    return {name: x.to("npu") if isinstance(x, Tensor) else x for name, x in batch.items()}


def packed(sequences: list[Tensor]) -> Batch:
    """For the packed peer, whose collator also finds the ends and the rows that have a label."""
    positions = torch.cat([torch.arange(len(ids)) for ids in sequences])
    return {
        "input_ids": torch.cat(sequences)[None].to("npu"),
        "position_ids": positions[None].to("npu"),
        "ends": list(itertools.accumulate(map(len, sequences))),
        "rows": positions[1:].nonzero().flatten().to("npu"),
        "targets": torch.cat([ids[1:] for ids in sequences]).to("npu"),
    }


SMALL = qwen3(1024, 16, 28, tied=True)
LARGE = qwen3(4096, 32, 36, tied=False)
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

    source.Qwen3RMSNorm.forward = norm
    source.Qwen3MLP.forward = mlp
    source.apply_rotary_pos_emb = rotate


def pack_by_hand(job: Job, model: nn.Module) -> Callable[[nn.Module, Batch], Tensor]:
    """The stronger peer, as verl and VeOmni run a model. Gives the loss of a packed batch."""
    import transformers

    npu = torch.ops.npu
    future = torch.ones(2048, 2048, dtype=torch.bool).triu(1).to("npu")

    def attention(
        _: nn.Module, *operands: Tensor, scaling: float, ends: list[int], **__: object
    ) -> tuple[Tensor, None]:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in operands[:3])
        settings = {"atten_mask": future, "sparse_mode": 3, "scale": scaling}
        settings |= {"actual_seq_qlen": ends, "actual_seq_kvlen": ends}
        results = npu.npu_fusion_attention(query, key, value, query.size(1), "TND", **settings)
        return results[0].unsqueeze(0), None

    transformers.AttentionInterface.register("by_hand", attention)
    model.config._attn_implementation = "by_hand"
    inner = model.get_base_model() if job.lora else model
    is_policy = job.loss is grpo_loss

    def log_probabilities(hidden: Tensor, targets: Tensor) -> Tensor:
        logits = inner.lm_head(hidden)
        logits = logits / TEMPERATURE if is_policy else logits
        return -npu.npu_cross_entropy_loss(logits, targets, reduction="none")[0].float()

    def loss(_: nn.Module, batch: Batch) -> Tensor:
        inputs = {name: batch[name] for name in ("input_ids", "position_ids", "ends")}
        hidden = inner.model(**inputs).last_hidden_state.squeeze(0).index_select(0, batch["rows"])
        chunks = zip(hidden.split(ROWS_IN_A_CHUNK), batch["targets"].split(ROWS_IN_A_CHUNK))
        log_p = torch.cat([checkpoint(log_probabilities, *x, use_reentrant=False) for x in chunks])
        return -(clipped_ratio(log_p) if is_policy else log_p).mean()

    return loss


def last_pass(job: Job, way: str, model: nn.Module, options: dict[str, object]) -> Step:
    """Runs three lengths, and gives the forward and backward at a fourth."""
    loss = job.loss
    collate = {"packed": packed, "flat": flattened}.get(way, padded)
    if way in ("patched", "packed"):
        patch_by_hand()
    if way == "packed":
        loss = pack_by_hand(job, model)
    if way == "flat":
        model.set_attn_implementation("flash_attention_2")
    if way == "optimized":
        ascend.optimize(model, options)
    elif way in PEERS and loss is language_loss:
        model.compile(backend="ascend", options=options)
    elif way in PEERS:
        loss = torch.compile(loss, backend="ascend", options=options)
    for length in (job.length - 136, job.length - 72, job.length - 27):
        loss(model, collate(job.sequences(length))).backward()
        model.zero_grad()
    batch = collate(job.sequences(job.length))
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

    def give_gradients() -> None:
        for x in weights:
            x.grad = torch.empty_like(x)

    for _ in range(3):
        give_gradients()
        step()
        schedule.step()
    give_gradients()
    return step


def count(name: str, way: str, chosen: argparse.Namespace) -> dict[str, object]:
    from torch_ascend_backend.simulator import record_launches

    job = JOBS[name]
    model = job.model(chosen.layers)
    prepare = last_update if chosen.update else last_pass
    step = prepare(job, way, model, chosen.options)
    resident = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    with record_launches() as launches:
        step()
    records = torch._dynamo.utils
    in_backend = records.compilation_time_metrics.get("OutputGraph.call_user_compiler", [])
    return {
        "launches": len(launches),
        "gigabytes": round((launches.bytes_read + launches.bytes_written) / 1e9, 1),
        "teraflops": round(launches.flops / 1e12, 2),
        "modelled_ms": round(launches.seconds * 1e3, 1),
        "peak_gib": round((torch.npu.max_memory_allocated() - resident) / 2**30, 2),
        "graphs": records.counters["stats"]["unique_graphs"],
        "backend_seconds": round(sum(in_backend)),
        "by_name": collections.Counter(launches).most_common(),
    }


def compare(name: str, chosen: argparse.Namespace) -> None:
    simulate = [sys.executable, "-m", "torch_ascend_backend.cli", "simulate", "--no-values"]
    found = {}
    for way in chosen.ways or (UPDATE_WAYS if chosen.update else WAYS):
        command = [*simulate, "--soc", chosen.soc, __file__, *sys.argv[1:], "--run", name, way]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        counts = json.loads(done.stdout.rpartition("counts: ")[2].splitlines()[0])
        found[way] = counts
        row = f"{name:<6}{way:<11}" + "".join(f"{counts[figure]:>11,}" for figure in FIGURES)
        if way in PEERS:
            row += f"   {counts['graphs']} graph(s), {counts['backend_seconds']} s in the backend"
        print(row, flush=True)
        if chosen.launches:
            for launch, times in counts["by_name"]:
                print(f"{times:>28}  {launch}")
        if peer := found.get(PEERS.get(way)):
            shares = (counts[figure] / max(peer[figure], 0.01) for figure in FIGURES)
            print(f"{name:<6}{'of ' + PEERS[way]:<11}" + "".join(f"{x:>11.2f}" for x in shares))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--ways", nargs="+", choices=WAYS)
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a quick run")
    parser.add_argument("--update", action="store_true", help="count clipping and AdamW instead")
    parser.add_argument("--launches", action="store_true", help="list the launches by name")
    parser.add_argument("--options", type=json.loads, default={}, help="the backend's, as JSON")
    parser.add_argument("--soc", default="Ascend910B2")
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if unknown := set(chosen.jobs) - JOBS.keys():
        parser.error(f"no job is called {unknown.pop()}")
    if chosen.update and not set(chosen.ways or ()) <= set(UPDATE_WAYS):
        parser.error(f"the ways to update are {', '.join(UPDATE_WAYS)}")
    if chosen.run:
        print("counts:", json.dumps(count(*chosen.run, chosen)))
        return
    print(f"Counts from a simulated {chosen.soc}. Nothing was timed, and nothing ran on hardware.")
    print(" " * 17 + "".join(f"{heading:>11}" for heading in FIGURES.values()))
    for name in chosen.jobs or JOBS:
        compare(name, chosen)


if __name__ == "__main__":
    main()
