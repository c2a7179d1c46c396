"""`engines_job.py` with more WAYs, in which rank 0 has room for all and rank 1 for nothing."""

import functools
import os
import sys

import engines_job
import torch
import torch.distributed as dist
from recipe_support import with_checkpointing

import torch_ascend_backend as ascend

OPTIONS = {"activation_memory": "auto" if os.environ["RANK"] == "0" else 0, "strict": True}


def optimize(model, is_reentrant):
    ascend.optimize(with_checkpointing(model, is_reentrant), OPTIONS)


WAYS = {
    "no_checkpoints": lambda model: model.gradient_checkpointing_disable(),
    "budget": functools.partial(optimize, is_reentrant=False),
    "budget_reentrant": functools.partial(optimize, is_reentrant=True),
    "budget_line": lambda model: model.compile(backend="ascend", options=OPTIONS),
}

if __name__ == "__main__":
    engines_job.WAYS.update(WAYS)
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl")
    result, *runs = sys.argv[1:]
    found = {run: engines_job.train(*run.split(":")) for run in runs}
    if dist.get_rank() == 0:
        torch.save(found, result)
