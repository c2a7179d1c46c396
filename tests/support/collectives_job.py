"""What each rank of `test_simulated_hccl.py` runs. Rank 0 prints what it found, as JSON."""

import json
import os
import sys

import torch
import torch.distributed as dist

from torch_ascend_backend.simulator import record_launches

RANK = int(os.environ["RANK"])
RANKS = int(os.environ["WORLD_SIZE"])


def held_by(rank, count=6, dtype=torch.float32):
    generator = torch.Generator().manual_seed(rank)
    return (100 * torch.randn(count, generator=generator)).to(dtype)


def everyones(count=6, dtype=torch.float32):
    return torch.stack([held_by(rank, count, dtype) for rank in range(RANKS)])


def require_equal(found, expected):
    torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check_reductions():
    reductions = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin}
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.int64):
        for name, reduce in reductions.items():
            x = held_by(RANK, 4096, dtype).npu()
            dist.all_reduce(x, getattr(dist.ReduceOp, name))
            require_equal(x, reduce(everyones(4096, dtype).double(), 0).to(dtype))

    edges = torch.tensor([6e-8, 3e-5, 40000, -torch.inf, torch.nan], dtype=torch.float16)
    x = edges.npu()
    dist.all_reduce(x)
    require_equal(x, edges * RANKS)

    count = RANKS * 400_000  # More than a ring holds.
    shard = torch.empty(400_000, dtype=torch.int32).npu()
    dist.reduce_scatter_tensor(shard, held_by(RANK, count, torch.int32).npu())
    require_equal(shard, everyones(count, torch.int32).sum(0).int().chunk(RANKS)[RANK])

    x = held_by(RANK, dtype=torch.int32).npu()
    dist.reduce(x, dst=1)
    total = everyones(dtype=torch.int32).sum(0).int()
    require_equal(x, total if RANK == 1 else held_by(RANK, dtype=torch.int32))

    shard = torch.empty(RANK + 1).npu()
    dist.reduce_scatter(shard, [torch.full([n + 1], 1.0 + n).npu() for n in range(RANKS)])
    require_equal(shard, torch.full([RANK + 1], (1.0 + RANK) * RANKS))


def check_movement():
    mine = held_by(RANK).npu()
    whole = torch.empty(RANKS, 6).npu()
    dist.all_gather_into_tensor(whole, mine)
    require_equal(whole, everyones())

    for dtype in (torch.bfloat16, torch.int64, torch.bool):
        parts = [torch.empty(6, dtype=dtype).npu() for _ in range(RANKS)]
        dist.all_gather(parts, held_by(RANK, dtype=dtype).npu())
        require_equal(torch.stack(parts), everyones(dtype=dtype))

    parts = [torch.empty(n + 1).npu() for n in range(RANKS)]
    dist.all_gather(parts, mine[: RANK + 1])
    require_equal(torch.cat(parts), torch.cat([held_by(n)[: n + 1] for n in range(RANKS)]))

    objects = [None] * RANKS
    dist.all_gather_object(objects, "x" * RANK)
    assert objects == ["x" * rank for rank in range(RANKS)]

    x = mine.clone()
    dist.broadcast(x, src=1)
    require_equal(x, held_by(1))
    dist.scatter(x, list(everyones().npu()) if RANK == 1 else None, src=1)
    require_equal(x, held_by(RANK))

    dist.all_to_all_single(x, mine)
    require_equal(x, everyones().chunk(RANKS, 1)[RANK].flatten())
    sizes = [n + 1 for n in range(RANKS)]
    x = torch.empty(RANKS * (RANK + 1)).npu()
    dist.all_to_all_single(x, mine[: sum(sizes)], [RANK + 1] * RANKS, sizes)
    require_equal(x, everyones()[:, : sum(sizes)].split(sizes, 1)[RANK].flatten())


def check_transfers():
    after = (RANK + 1) % RANKS
    before = (RANK - 1) % RANKS
    x = torch.empty(400_000).npu()
    receive = dist.P2POp(dist.irecv, x, before)
    send = dist.P2POp(dist.isend, held_by(RANK, 400_000).npu(), after)
    for work in dist.batch_isend_irecv([receive, send]):
        work.wait()
    require_equal(x, held_by(before, 400_000))

    x = held_by(RANK).npu()
    if RANK == 0:
        dist.recv(x, 1)
        require_equal(x, held_by(1))
    elif RANK == 1:
        dist.send(x, 0)
    dist.barrier()


def error_of(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)


def disagreements():
    """Each in a group of its own, since ranks that have disagreed are out of step for good."""
    x = torch.ones(8).npu()
    groups = [dist.new_group([0, 1]) for _ in range(4)]
    unused = dist.new_group([0, 1])
    if RANK > 1:
        return {}
    for group in groups:
        dist.all_reduce(x, group=group)

    def another_call():
        dist.broadcast(x, 0, groups[0]) if RANK else dist.all_reduce(x, group=groups[0])

    def leave_early():
        for _ in range(2 - RANK):
            dist.all_reduce(x, group=unused)

    return {
        "call": error_of(another_call),
        "size": error_of(lambda: dist.all_reduce(x[RANK:], group=groups[1])),
        "group": error_of(lambda: dist.all_reduce(x, group=groups[2 + RANK])),
        "exit": error_of(leave_early),
    }


def bytes_sent():
    whole = torch.ones(RANKS * 1024).npu()
    shard = torch.ones(1024).npu()
    with record_launches() as launches:
        dist.all_gather_into_tensor(whole, shard)
        dist.reduce_scatter_tensor(shard, whole)
        dist.all_reduce(whole)
    dist.all_reduce(whole)
    return launches.collective_bytes


def with_values():
    check_reductions()
    check_movement()
    check_transfers()
    return {"bytes": bytes_sent(), **disagreements()}


def without_values():
    tokens = torch.tensor([3]).npu()
    dist.all_reduce(tokens)
    objects = [None] * RANKS
    dist.all_gather_object(objects, "same")
    dist.barrier(dist.new_group(backend="gloo"))
    found = {"ranks": dist.get_world_size(), "tokens": tokens.item(), "objects": objects}
    return {"bytes": bytes_sent(), **found}


if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("hccl", init_method=sys.argv[2])
    found = globals()[sys.argv[1]]()
    if RANK == 0:
        print(json.dumps(found))
