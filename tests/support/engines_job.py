"""Trains a small Qwen3 on the engines for many devices: engines_job.py RESULT RUN...

A run is ENGINE:WEIGHTS:WAY, where WEIGHTS is `all` or `lora`, and WAY is `eager`, `line` or
`optimize`. With `uneven_` before the way, rank 1 alone runs in eager. Rank 0 saves what it saw.
A fourth part changes the recipe:

    saving    no checkpoints
    policy    a loss of the user's own, which is what `line` then compiles
    trl       TRL's chunked head
"""

import contextlib
import functools
import gc
import os
import sys
import types
import warnings
from unittest import mock

import torch
import torch.distributed as dist
from recipe_support import language_model, padded_batch, with_checkpointing, with_lora
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

import torch_ascend_backend as ascend
from torch_ascend_backend._common import notices
from torch_ascend_backend._deferred import heads
from torch_ascend_backend._deferred.logits import DeferredLogits
from torch_ascend_backend.simulator import record_launches

LENGTHS = ((9, 14), (12, 7), (11, 16))  # Of the two batches that each step accumulates.
RATE = 0.1
SIZES = {
    "saving": {"hidden_size": 256, "intermediate_size": 1024},  # Weights outweigh what is saved.
    "policy": {"hidden_size": 16},  # Logits outweigh the head.
}
WAYS = {
    "eager": lambda model: None,
    "line": lambda model: model.compile(backend="ascend"),
    "optimize": ascend.optimize,
}


def uneven(way, model):
    return WAYS["eager" if dist.get_rank() == 1 else way](model)


WAYS |= {f"uneven_{way}": functools.partial(uneven, way) for way in ("line", "optimize")}


def is_a_layer(module):
    return type(module).__name__.endswith("DecoderLayer")


def is_a_unit(module):
    """A flat parameter cannot be partly frozen, so PEFT and verl make each adapter a unit."""
    is_adapter = type(module) is nn.Linear and 8 in module.weight.shape
    return is_a_layer(module) or is_adapter


def on_torchs_engine(engine, model):
    """The model to call, and a function that takes a batch's loss and whether the step ends."""
    if engine == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif engine.startswith("fsdp2"):
        apart = [model.get_output_embeddings()] if engine == "fsdp2_head" else []
        for module in [*filter(is_a_layer, model.modules()), *apart, model]:
            fully_shard(module)
    else:
        policy = functools.partial(lambda_auto_wrap_policy, lambda_fn=is_a_unit)
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, use_orig_params=engine == "fsdp1"
        )
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)

    def learn(loss, is_last):
        loss.backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()

    return model, learn


def on_deepspeed(engine, model, frees_at_once):
    import deepspeed

    zero = {"stage": int(engine[4]), "reduce_bucket_size": 10_000}
    zero["stage3_param_persistence_threshold"] = 0
    if frees_at_once:  # Or so small a model stays gathered from its forward to its backward.
        zero["stage3_max_reuse_distance"] = 0
        zero["stage3_prefetch_bucket_size"] = 0
    if engine.endswith("offload"):
        zero["offload_optimizer"] = {"device": "cpu"}
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
    }
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], RATE)
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    model.hugging_face_config = HfDeepSpeedConfig(config)  # By which TRL knows of ZeRO-3.

    def learn(loss, _):
        model.backward(loss)
        model.step()

    return model, learn


def policy_loss(model, batch):
    tokens = batch["input_ids"]
    logits = model(input_ids=tokens, attention_mask=batch["attention_mask"]).logits[:, :-1] / 0.7
    return -logits.log_softmax(-1).gather(-1, tokens[:, 1:, None]).mean()


def models_loss(model, batch, **settings):
    return model(**batch, **settings).loss


LOSSES = {"policy": policy_loss, "trl": functools.partial(models_loss, fused_lm_head=True)}


def build(weights, recipe):
    sizes = SIZES.get(recipe, {})
    model = language_model(num_hidden_layers=3, vocab_size=512, use_cache=False, **sizes)
    if recipe != "saving":
        model = with_checkpointing(model)
    if recipe == "trl":
        from trl.trainer.utils import add_fused_lm_head

        add_fused_lm_head(model)
    return (with_lora(model) if weights == "lora" else model).npu()


@contextlib.contextmanager
def watching_logits():
    """Counts how often a head was deferred, and how often its logits were then made whole."""
    counts = types.SimpleNamespace(deferred=0, computed=0)

    def counting(function, name):
        @torch.compiler.disable
        def counted(*args):
            vars(counts)[name] += 1
            return function(*args)

        return counted

    with (
        mock.patch.object(heads, "defer", counting(heads.defer, "deferred")),
        mock.patch.object(DeferredLogits, "compute", counting(DeferredLogits.compute, "computed")),
    ):
        yield counts


def train(engine, weights, way, recipe=None):
    torch._dynamo.reset()
    counters.clear()
    notices._given.clear()
    unset_hf_deepspeed_config()
    gc.collect()
    model = build(weights, recipe)
    loss_of = LOSSES.get(recipe, models_loss)
    if recipe == "policy" and way == "line":
        loss_of = torch.compile(loss_of, backend="ascend")
    else:
        WAYS[way](model)
    if "zero" in engine:
        model, learn = on_deepspeed(engine, model, frees_at_once=recipe is not None)
    else:
        model, learn = on_torchs_engine(engine, model)

    losses = []
    with warnings.catch_warnings(record=True) as caught, watching_logits() as logits:
        warnings.simplefilter("always")
        for lengths in LENGTHS:
            with record_launches() as launches:
                for length in lengths:
                    batch = padded_batch(length + dist.get_rank(), device="npu")
                    before = torch.npu.memory_allocated()
                    loss = loss_of(model, batch)
                    saved = torch.npu.memory_allocated() - before
                    learn(loss, length == lengths[-1])
                    losses.append(loss.item())
    return {
        "losses": losses,
        "launches": len(launches),
        "bytes saved": saved,
        "deferred": logits.deferred,
        "computed": logits.computed,
        "bytes sent": launches.collective_bytes,
        "flops": launches.flops,
        "graphs": counters["stats"]["unique_graphs"],
        "warnings": [str(x.message) for x in caught if "ascend backend" in str(x.message)],
    }


if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    result, *runs = sys.argv[1:]
    found = {}
    for run in runs:
        found[run] = train(*run.split(":"))
        if dist.get_rank() == 0:
            print(run, found[run], flush=True)
            torch.save(found, result)
