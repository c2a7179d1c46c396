"""What each rank of test_ranks.py runs. Each case asserts what it should see on its own rank."""

import contextlib
import datetime
import functools
import os
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import compiled, reporting
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import SGD, AdamW

from torch_ascend_backend._common.notices import Cause, warn_once
from torch_ascend_backend._libraries import tensor_parallel
from torch_ascend_backend._runtime.checking import consensus, verification
from torch_ascend_backend._runtime.checking.consensus import RanksDisagree
from torch_ascend_backend._tracing import eager_steps, zero_order
from torch_ascend_backend.fx_passes import pipeline
from torch_ascend_backend.kernels.host.c_compiler import Compiler
from torch_ascend_backend.kernels.host.target import HostTarget
from torch_ascend_backend.kernels.target import BuildError

RANK = int(os.environ.get("RANK", "0"))
CASES = {"quick": [], "slow": []}


def case(function):
    CASES["quick"].append(function)
    return function


def slow_case(function):
    CASES["slow"].append(function)
    return function


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class SmallModel(nn.Module):
    """With a weight of odd size, and one of one row, of which the second rank holds nothing."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.up = nn.Linear(4, 5)
        self.down = nn.Linear(5, 1)

    def forward(self, x):
        return self.down(self.up(x).tanh() * 2)


def train(model, weights, wrap, steps=3):
    optimizer = AdamW(weights, lr=0.1, foreach=False)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)

    def update():
        norm = nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
        return norm

    run = wrap(update)
    norms = []
    for x in torch.randn(steps, 3, 4, generator=torch.Generator().manual_seed(RANK)):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        norms.append(run())
        schedule.step()
    return [x.full_tensor() if isinstance(x, DTensor) else x for x in (*norms, *weights)]


@case
def ddp_with_a_compiled_model_and_update():
    def ending(wrap):
        model = DistributedDataParallel(SmallModel())
        return train(wrap(model), list(model.parameters()), wrap)

    with reporting() as report:
        got = ending(compiled)
    torch.testing.assert_close(got, ending(lambda function: function))
    assert {kernel.phase for kernel in report().kernels} == {"forward", "backward"}
    first, second = gathered(got)
    assert all(map(torch.equal, first, second))


@case
def the_update_on_shards_has_the_global_norm():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))

    def ending(wrap):
        model = fully_shard(SmallModel(), mesh=mesh)
        replicated = nn.Parameter(distribute_tensor(torch.ones(3), mesh, [Replicate()]))
        model.register_forward_hook(lambda *call: call[2] * replicated.to_local().sum())
        replicated.register_hook(lambda grad: torch.ones_like(grad) * 9)
        return train(model, [*model.parameters(), replicated], wrap)

    with reporting() as report, torch._dynamo.config.patch(error_on_recompile=True):
        got = ending(compiled)
    torch.testing.assert_close(got, ending(lambda function: function))
    assert not report().eager_ops, str(report())


def step_in_turn(optimizer, failing_rank):
    """Rank 0 steps, and then rank 1. One of them cannot build a kernel."""
    failure = mock.patch.object(HostTarget, "load", lambda _, kernels: [BuildError("no disk")])
    step = compiled(optimizer.step, strict=False)
    if RANK == 1:
        dist.barrier()
    try:
        with failure if failing_rank == RANK else contextlib.nullcontext(), reporting() as report:
            step()
    finally:
        if RANK == 0:
            dist.barrier()
    return report()


def weight_with_a_gradient():
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    return weight


@case
def a_rank_follows_another_into_eager():
    report = step_in_turn(SGD([weight_with_a_gradient()], lr=0.1), failing_rank=0)
    assert not report.kernels and "no disk" in report.eager_ops[0].reason


@case
def a_rank_that_cannot_follow_raises_before_it_steps():
    weight = weight_with_a_gradient()
    expectation = pytest.raises(RanksDisagree, match="drift") if RANK else contextlib.nullcontext()
    with expectation:
        step_in_turn(SGD([weight], lr=0.5, maximize=True), failing_rank=1)
    assert weight.tolist() == [1.0 if RANK else 1.5] * 3


@case
def one_rank_builds_each_kernel():
    with mock.patch.object(Compiler, "build", autospec=True, side_effect=Compiler.build) as build:
        compiled(lambda x: x.sin() * 17 + x)(torch.ones(3))
    assert sum(gathered(build.call_count)) == 1


@case
def one_rank_of_a_machine_warns():
    with warnings.catch_warnings(record=True) as caught:
        warn_once("every rank meets this")
        warn_once(f"only rank {RANK} meets this")
    assert sorted(gathered(len(caught))) == [1, 2]


@case
def the_first_rank_warns_of_what_all_meet_though_it_comes_last():
    if RANK == 0:
        dist.barrier()
    with (
        mock.patch.dict(os.environ, LOCAL_RANK=str(RANK)),
        warnings.catch_warnings(record=True) as caught,
    ):
        warn_once("the engine cuts the graph", on_all_ranks=True)
    if RANK == 1:
        dist.barrier()
    assert gathered(len(caught)) == [1, 0]


def order_of_gradients(model, run):
    order = []
    for name, weight in model.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    run(torch.ones(3 + RANK, 4)).sum().backward()
    return order


def at_the_limit_on(rank):
    """As if that rank alone had met too many shapes."""
    return torch._dynamo.config.patch(recompile_limit=0 if rank == RANK else 8)


@case
def a_rank_in_eager_gets_its_gradients_in_the_same_order():
    model = SmallModel()
    with at_the_limit_on(1), reporting() as report:
        first, second = gathered(order_of_gradients(model, compiled(model)))
    assert first == second == ["down.bias", "down.weight", "up.bias", "up.weight"]
    assert bool(report().kernels) == (RANK == 0)


@case
def zeros_step_is_refused_after_gradients_came_in_different_orders():
    for _ in range(20):
        zero_order._require_one_order([0, 1], [2, 1, 0])
        dist.barrier()
    assert len(zero_order._published) <= zero_order._MOST_PUBLISHED
    if RANK == 0:
        zero_order._require_one_order([0, 1], [2, 1, 0])
    dist.barrier()
    if RANK == 1:
        with pytest.raises(RanksDisagree, match="ranks 0 and 1 handed their gradients"):
            zero_order._require_one_order([0, 1], [1, 2, 0])


class ParallelModel(nn.Module):
    """Both ranks compute the norm, and nothing averages its gradient."""

    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(self, init_device_mesh("cpu", (2,)), plan)

    def forward(self, x):
        return self.down(self.up(self.norm(x).tanh())).sin().sum()


def kernels_in_tensor_parallel(width, mishap=contextlib.nullcontext, **options):
    """Requires that the ranks' replicated gradients have the same bits. Rank 1 has the mishap."""
    model = ParallelModel(width)  # With a width of its own, a case has kernels of its own.
    x = torch.randn(16, width)
    want = torch.autograd.grad(model(x), list(model.norm.parameters()))
    with mishap() if RANK else contextlib.nullcontext(), reporting() as report:
        loss = compiled(model, strict=False, **options)(x)
        got = torch.autograd.grad(loss, list(model.norm.parameters()))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert all(map(torch.equal, *gathered(got)))
    return len(report().kernels)


def failing_late(*_):
    time.sleep(0.2)  # Rank 0 has passed the kernel by then.
    return "it is wrong here"


@slow_case
def tensor_parallel_ranks_use_kernels():
    assert kernels_in_tensor_parallel(32) > 0


@slow_case
def tensor_parallel_ranks_drop_a_kernel_that_fails_on_one():
    mishap = functools.partial(mock.patch.object, verification, "find_mismatch", failing_late)
    assert kernels_in_tensor_parallel(24, mishap, verify="first") == 0


@slow_case
def tensor_parallel_ranks_drop_a_graph_that_one_cannot_compile():
    assert kernels_in_tensor_parallel(40, functools.partial(at_the_limit_on, 1)) == 0
    torch._dynamo.reset()
    broken = functools.partial(
        mock.patch.dict, pipeline.PRE_AUTOGRAD, adapters=mock.Mock(side_effect=MemoryError)
    )
    assert kernels_in_tensor_parallel(32, broken) == 0


@case
def an_engines_tensor_parallel_group_is_found():
    graph = torch.fx.symbolic_trace(nn.ReLU())
    megatron = mock.Mock(get_tensor_model_parallel_group=lambda: dist.group.WORLD)
    with mock.patch.dict(sys.modules, {"megatron.core.parallel_state": megatron}):
        assert tensor_parallel.ranks_in_group(graph) == {0, 1}
        megatron.get_tensor_model_parallel_group = mock.Mock(side_effect=AssertionError)
        assert tensor_parallel.ranks_in_group(graph) == set()


@case
def a_tensor_parallel_rank_that_drops_a_kernel_later_and_alone_raises():
    wrong = Cause.WRONG.because("it fails at a new size")
    with mock.patch.object(consensus, "peers", {1 - RANK}):
        for kernel in ("first", "second"):
            assert consensus.agreed_objection(kernel, None, updates=False) is None
        assert consensus.agreed_objection("first", wrong, updates=False) == wrong
        if RANK:
            with mock.patch.object(consensus._poll, "seconds", 0), pytest.raises(RanksDisagree):
                consensus.agreed_objection("second", wrong, updates=False)


@slow_case
def a_rank_that_alone_would_step_in_eager_raises():
    weight = weight_with_a_gradient()
    optimizer = SGD([weight], lr=0.5, momentum=0.5)

    @compiled
    def step(name):
        if name:
            optimizer.step()

    step("compiled on both ranks")
    with torch._dynamo.config.patch(recompile_limit=1):
        step("in eager on both")
        stepped = weight.tolist()
        if RANK:
            with mock.patch.object(eager_steps._poll, "seconds", 0), pytest.raises(RanksDisagree):
                step("in eager on one")
    assert weight.tolist() == stepped == [-0.25] * 3
    dist.barrier()


def main(folder, kind):
    store = dist.FileStore(str(folder / "store"), 2)
    patience = datetime.timedelta(minutes=2)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=2, timeout=patience)
    for function in CASES[kind]:
        torch._dynamo.reset()
        consensus.peers.clear()
        function()
        (folder / f"{function.__name__} {RANK}").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
