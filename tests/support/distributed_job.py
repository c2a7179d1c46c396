"""What each rank of test_distributed.py runs: every case, in eager and compiled."""

import contextlib
import datetime
import functools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, parallel
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from training_support import WIDTH, LanguageModel, batches, graph_count, sgd, train

from torch_ascend_backend._explain.run import report_of
from torch_ascend_backend._runtime import recordings

SHAPES = [(3, 7)] * 3


def own_batches(shapes=SHAPES):
    return batches(shapes, seed=dist.get_rank())


def replicate(model):
    return DistributedDataParallel(model, bucket_cap_mb=1)


def shard(model, **settings):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **settings)
    return model


def whole(wrap, model, compile_in_place):
    compile_in_place(wrapped := wrap(model))
    return train(model, wrapped, own_batches())


def by_block(wrap, model, compile_in_place):
    for block in model.blocks:
        compile_in_place(block)
    return train(model, wrap(model), own_batches())


def ddp_accumulating_unequal_lengths(model, compile_in_place):
    """Ranks recompile at different steps, and so hold different graphs."""
    compile_in_place(wrapped := replicate(model))
    optimizer = sgd(model)
    losses = []
    for step in range(3):
        first, second = own_batches([(3, 7), (3, 7 + step * dist.get_rank())])
        optimizer.zero_grad()
        with wrapped.no_sync():
            wrapped(*first).backward()
        losses.append(wrapped(*second))
        losses[-1].backward()
        optimizer.step()
    return losses


def fsdp2_bf16_with_checkpointing(model, compile_in_place):
    model.call_block = functools.partial(checkpoint, use_reentrant=False)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    return by_block(functools.partial(shard, mp_policy=policy), model, compile_in_place)


class SplitLayer(torch.nn.Module):
    """Megatron's MLP. With `splits_rows`, its norm is sequence parallel."""

    def __init__(self, splits_rows):
        super().__init__()
        self.norm = torch.nn.LayerNorm(WIDTH)
        self.up = torch.nn.Linear(WIDTH, 2 * WIDTH)
        self.down = torch.nn.Linear(2 * WIDTH, WIDTH)
        between = Shard(1) if splits_rows else Replicate()
        plan = {
            "up": parallel.ColwiseParallel(input_layouts=between),
            "down": parallel.RowwiseParallel(output_layouts=between),
        }
        if splits_rows:
            plan["norm"] = parallel.SequenceParallel()
        parallel.parallelize_module(self, init_device_mesh("cpu", (dist.get_world_size(),)), plan)

    def forward(self, x):
        return x + self.down(torch.nn.functional.silu(self.up(self.norm(x)))).tanh()


def split_layers(splits_rows, model, compile_in_place):
    model.blocks = torch.nn.ModuleList(SplitLayer(splits_rows) for _ in model.blocks)
    data = batches([(3, 6)] * 3, seed=dist.get_rank() if splits_rows else 0)
    for block in model.blocks:
        compile_in_place(block)
    return train(model, model, data)


class Exchange(torch.nn.Module):
    """Collectives of distinct sizes, whose results are needed in the reverse of their order."""

    def forward(self, x):
        first = x[:2].exp()
        second = x[:3].sin()
        unused = x[:4] * 2
        dist.all_reduce(first)
        dist.all_reduce(unused)
        dist.all_reduce(second, op=dist.ReduceOp.MAX)
        third = functional.all_reduce(x.cos(), "sum", dist.group.WORLD)
        return (third.tanh().sum(0) + second.sum(0)) * first.sum(0)


def collectives_in_the_graph(model, compile_in_place):
    compile_in_place(exchange := Exchange(), fullgraph=True)
    generator = torch.Generator().manual_seed(dist.get_rank())
    return [exchange(x) for x in torch.randn(3, 5, 6, generator=generator)]


CASES = {
    "ddp whole": functools.partial(whole, replicate),
    "ddp by block": functools.partial(by_block, replicate),
    "ddp accumulating unequal lengths": ddp_accumulating_unequal_lengths,
    "fsdp2 whole": functools.partial(whole, shard),
    "fsdp2 by block": functools.partial(by_block, shard),
    "fsdp2 bf16 with checkpointing": fsdp2_bf16_with_checkpointing,
    "tensor parallel": functools.partial(split_layers, False),
    "sequence parallel": functools.partial(split_layers, True),
    "collectives in the graph": collectives_in_the_graph,
}


def with_ascend(module, **settings):
    module.compile(backend="ascend", options={"strict": True}, **settings)


def shapes_of(event):
    """With those in lists of tensors, where this torch records them."""
    return getattr(event, "structured_input_shapes", event.input_shapes)


@contextlib.contextmanager
def logging_collectives():
    """Gives a list, filled on exit with each collective's name and shapes in order of issue."""
    # The profiler sees calls from C++ too, such as DDP's, and does not disturb Dynamo.
    log = []
    with torch.profiler.profile(record_shapes=True) as profile:
        yield log
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    # Not gloo's own events, which its threads may start in either order.
    log += [(e.name, shapes_of(e)) for e in events if e.name.startswith("c10d::")]


def run_case(case, compile_in_place):
    torch._dynamo.reset()
    torch.manual_seed(0)
    # A block fills one of DDP's buckets, so Dynamo splits the graph there.
    model = LanguageModel(layers=2, hidden=8200)
    graphs = graph_count()
    with recordings.record() as recording, logging_collectives() as collectives:
        results = case(model, compile_in_place)
    weights = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return {
        "values": {
            "results": [x.detach() for x in results],
            "weights": [x.detach() for x in weights],
        },
        "collectives": collectives,
        "phases": sorted({kernel.phase for kernel in report_of(recording).kernels}),
        "graphs": graph_count() - graphs,
        "pieces": len({id(run) for run in recording.runs if run.program.phase == "forward"}),
    }


def main(folder, names):
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
    for name in names or CASES:
        eager = run_case(CASES[name], lambda module, **settings: None)
        outcome = {"eager": eager, "compiled": run_case(CASES[name], with_ascend)}
        torch.save(outcome, folder / f"{name} {dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
