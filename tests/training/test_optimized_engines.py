"""`optimize` against eager on each engine for many devices, over the simulated HCCL."""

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

JOB = Path(__file__).parents[1] / "support" / "engines_job.py"
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ENGINES = ["ddp", "fsdp1", "fsdp1_flat", "fsdp2"]
if importlib.util.find_spec("deepspeed"):
    ENGINES += ["zero2", "zero3", "zero3_offload"]
JOBS = [f"{engine}:{weights}" for engine in ENGINES for weights in ("all", "lora")]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """All in one pair of processes, since starting them takes longer than training."""
    saved = tmp_path_factory.mktemp("engines") / "results"
    simulate = [sys.executable, "-m", "torch_ascend_backend.cli", "simulate", "--devices", "2"]
    runs = [f"{job}:{way}" for job in JOBS for way in ("eager", "optimize")]
    command = [*simulate, "torchrun", "--nproc-per-node=2", *LOOPBACK, JOB, saved, *runs]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load(saved)


@pytest.mark.parametrize("job", JOBS)
def test_it_trains_as_in_eager_and_gains(job, results):
    eager = results[f"{job}:eager"]
    ours = results[f"{job}:optimize"]
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-5)
    assert not ours["warnings"]
    assert ours["graphs"] == 4  # The layers, the last norm, the rotary angles and the loss.
    assert ours["launches"] <= 0.5 * eager["launches"]
    assert ours["bytes sent"] <= eager["bytes sent"]
    assert ours["flops"] <= eager["flops"]
