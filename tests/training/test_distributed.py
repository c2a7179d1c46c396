"""DDP, FSDP2 and tensor parallelism on two gloo ranks, in one launch of distributed_job.py."""

import os
import subprocess
import sys

import distributed_job
import pytest
import torch
from support import assert_same

pytestmark = pytest.mark.slow
every_case = pytest.mark.parametrize("name", distributed_job.CASES)


@pytest.fixture(scope="module")
def ranks_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = subprocess.run(
        [*torchrun, *loopback, distributed_job.__file__, folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )

    def outcomes(name):
        paths = [folder / f"{name} {rank}.pt" for rank in range(2)]
        assert all(path.exists() for path in paths), job.stderr[-6000:]
        return [torch.load(path) for path in paths]

    return outcomes


@every_case
def test_losses_and_weights_are_eagers_and_kernels_ran(ranks_of, name):
    for rank in ranks_of(name):
        tol = 1e-2 if "bf16" in name else None
        assert_same(rank["compiled"]["values"], rank["eager"]["values"], tol)
        trains = name != "collectives in the graph"
        assert rank["compiled"]["phases"] == ["backward"] * trains + ["forward"]


@every_case
def test_both_ranks_issue_the_same_collectives_in_the_same_order(ranks_of, name):
    first, second = (rank["compiled"]["collectives"] for rank in ranks_of(name))
    assert first == second
    assert len(first) >= 3


@pytest.mark.parametrize("name", [name for name in distributed_job.CASES if "ddp" not in name])
def test_collectives_keep_eagers_order(ranks_of, name):
    # Not for DDP, which sorts gradients into buckets by when they arrived in its first step.
    for rank in ranks_of(name):
        assert rank["compiled"]["collectives"] == rank["eager"]["collectives"]


@pytest.mark.parametrize("name", ["ddp by block", "fsdp2 by block"])
def test_like_blocks_share_one_graph(ranks_of, name):
    assert [rank["compiled"]["graphs"] for rank in ranks_of(name)] == [1, 1]


def test_ddp_splits_a_whole_model_at_its_buckets(ranks_of):
    assert all(rank["compiled"]["pieces"] > 1 for rank in ranks_of("ddp whole"))
