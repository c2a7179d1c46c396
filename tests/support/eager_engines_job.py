"""Trains a small model in eager on each engine that is named. Rank 0 prints what it saw."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from torch_ascend_backend.simulator import record_launches

WIDTH = 30
ROWS = 4
STEPS = 3
RATE = 0.01


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, 51), nn.Tanh(), nn.Linear(51, WIDTH))


def batches(ranks):
    return torch.randn(STEPS, ranks, ROWS, WIDTH, generator=torch.Generator().manual_seed(1))


def loss_of(model, x):
    return (model(x) - x).square().mean()


def wrapped(engine, model):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if engine == "fsdp2":
        for module in (model[0], model[2], model):
            fully_shard(module)
        return model
    policy = ModuleWrapPolicy([nn.Linear])
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, use_orig_params=engine == "fsdp1"
    )


def torch_trainer(engine):
    model = wrapped(engine, new_model().npu())
    optimizer = torch.optim.Adam(model.parameters(), RATE)

    def step(x):
        loss = loss_of(model, x)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def deepspeed_trainer(engine):
    import deepspeed

    model = new_model().npu()
    config = {
        "train_micro_batch_size_per_gpu": ROWS,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": int(engine[-1]), "reduce_bucket_size": 10_000},
    }
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(x):
        loss = loss_of(model, x)
        model.backward(loss)
        model.step()
        return loss

    return step


def train(engine):
    step = (deepspeed_trainer if engine.startswith("zero") else torch_trainer)(engine)
    losses = []
    for batch in batches(dist.get_world_size()):
        with record_launches() as launches:
            losses.append(step(batch[dist.get_rank()].npu()).item())
    return {"losses": losses, "bytes": launches.collective_bytes}


if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    found = {engine: train(engine) for engine in sys.argv[1:]}
    if dist.get_rank() == 0:
        print("found:", json.dumps(found))
