"""A budget on each engine for many devices, with ranks that choose differently what to keep."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_ascend_backend.simulator import installation

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not installation.is_set_up(), reason="needs `simulate --setup`"),
]

JOB = Path(__file__).parents[1] / "support" / "budget_engines_job.py"
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
RUNS = ["ddp:all:budget_line", "fsdp1_flat:lora:budget_reentrant", "fsdp2:all:budget"]
if importlib.util.find_spec("deepspeed"):
    RUNS += ["zero2:all:budget", "zero3:all:budget_reentrant"]


def in_eager(run):
    return f"{run.rpartition(':')[0]}:no_checkpoints"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """All in one pair of processes, since starting them takes longer than training."""
    saved = tmp_path_factory.mktemp("engines") / "results"
    simulate = [sys.executable, "-m", "torch_ascend_backend.cli", "simulate", "--devices", "2"]
    runs = [*map(in_eager, RUNS), *RUNS]
    command = [*simulate, "torchrun", "--nproc-per-node=2", *LOOPBACK, JOB, saved, *runs]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load(saved)


@pytest.mark.parametrize("run", RUNS)
def test_the_rank_with_room_works_as_if_it_had_no_checkpoints(run, results):
    eager = results[in_eager(run)]
    assert results[run]["losses"] == pytest.approx(eager["losses"], rel=1e-5)
    assert results[run]["flops"] <= eager["flops"]
