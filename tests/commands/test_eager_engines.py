"""DDP, FSDP and DeepSpeed's ZeRO in eager, on the simulated HCCL."""

import functools
import importlib.util
import json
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

JOB = Path(__file__).parents[1] / "support" / "eager_engines_job.py"
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
HAS_DEEPSPEED = importlib.util.find_spec("deepspeed") is not None
ENGINES = ["ddp", "fsdp1", "fsdp1_flat", "fsdp2", "zero2", "zero3"]


@functools.cache
def trained(ranks, *flags):
    engines = [engine for engine in ENGINES if HAS_DEEPSPEED or "zero" not in engine]
    simulate = [sys.executable, "-m", "torch_ascend_backend.cli", "simulate", *flags]
    launcher = ["--devices", str(ranks), "torchrun", f"--nproc-per-node={ranks}", *LOOPBACK]
    done = subprocess.run([*simulate, *launcher, JOB, *engines], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.partition("found:")[2].splitlines()[0])


@pytest.fixture(params=ENGINES)
def engine(request):
    if "zero" in request.param and not HAS_DEEPSPEED:
        pytest.skip("needs deepspeed")
    return request.param


def test_two_ranks_train_as_one_process_does_on_both_their_batches(engine):
    import eager_engines_job as job

    model = job.new_model()
    optimizer = torch.optim.Adam(model.parameters(), job.RATE)
    expected = []
    for batch in job.batches(2):
        expected.append(job.loss_of(model, batch[0]).item())
        job.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert trained(2)[engine]["losses"] == pytest.approx(expected, rel=1e-5)


def test_rank_zero_alone_sends_what_it_sends_beside_another(engine):
    assert trained(2, "--no-values")[engine]["bytes"] == trained(2)[engine]["bytes"] > 0
