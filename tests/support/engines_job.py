"""Trains a small Qwen3 on the engines for many devices: engines_job.py RESULT ENGINE:WEIGHTS:WAY...

WEIGHTS is `all` or `lora`, and WAY is `eager`, `line` or `optimize`. Rank 0 saves what it saw.
"""

import functools
import os
import sys
import warnings

import torch
import torch.distributed as dist
from recipe_support import language_model, padded_batch, with_checkpointing, with_lora
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

import torch_ascend_backend as ascend
from torch_ascend_backend._common import notices
from torch_ascend_backend.simulator import record_launches

LENGTHS = ((9, 14), (12, 7), (11, 16))  # Of the two batches that each step accumulates.
RATE = 0.1
WAYS = {
    "eager": lambda model: None,
    "line": lambda model: model.compile(backend="ascend"),
    "optimize": ascend.optimize,
}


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
    elif engine == "fsdp2":
        for module in [*filter(is_a_layer, model.modules()), model]:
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


def on_deepspeed(engine, model):
    import deepspeed

    zero = {"stage": int(engine[4]), "reduce_bucket_size": 10_000}
    zero["stage3_param_persistence_threshold"] = 0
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

    def learn(loss, _):
        model.backward(loss)
        model.step()

    return model, learn


def train(engine, weights, way):
    torch._dynamo.reset()
    counters.clear()
    notices._given.clear()
    model = language_model(num_hidden_layers=3, vocab_size=512, use_cache=False)
    model = with_checkpointing(model)
    model = (with_lora(model) if weights == "lora" else model).npu()
    WAYS[way](model)
    model, learn = (on_deepspeed if "zero" in engine else on_torchs_engine)(engine, model)

    losses = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for lengths in LENGTHS:
            with record_launches() as launches:
                for length in lengths:
                    batch = padded_batch(length + dist.get_rank(), device="npu")
                    loss = model(**batch).loss
                    learn(loss, length == lengths[-1])
                    losses.append(loss.item())
    return {
        "losses": losses,
        "launches": len(launches),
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
