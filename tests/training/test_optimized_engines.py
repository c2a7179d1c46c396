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
HAS_TRL = importlib.util.find_spec("trl") is not None
# The layers, the last norm, the rotary angles and the loss. torch 2.7 fixes the first length.
GRAPHS = 4 if torch.__version__ >= "2.8" else 8


def comparing(way, recipe, jobs):
    """Gives a test `runs`: the names of an eager run and of ours, as engines_job.py takes them."""
    suffix = f":{recipe}" if recipe else ""
    jobs = [job for job in jobs if "zero" not in job or job in JOBS]
    pairs = [(f"{job}:eager{suffix}", f"{job}:{way}{suffix}") for job in jobs]
    return pytest.mark.parametrize("runs", pairs, ids=jobs)


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Of the selected tests, all in one pair of processes, which take long to start."""
    selected = [item for item in request.session.items if item.path == request.path]
    pairs = [item.callspec.params["runs"] for item in selected]
    runs = [run for pair in pairs if isinstance(pair, tuple) for run in pair]  # Not if skipped.
    # ZeRO-3 replaces `F.linear` for good, so DeepSpeed's runs come last.
    runs.sort(key=lambda run: run.startswith("zero"))
    saved = tmp_path_factory.mktemp("engines") / "results"
    simulate = [sys.executable, "-m", "torch_ascend_backend.cli", "simulate", "--devices", "2"]
    command = [*simulate, "torchrun", "--nproc-per-node=2", *LOOPBACK, JOB, saved, *runs]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load(saved)


@pytest.fixture
def eager_and_ours(runs, results):
    """Each loss after the first step also shows that the weights have changed alike."""
    eager, ours = (results[run] for run in runs)
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-5)
    assert not ours["warnings"]
    # The backward gathers all of the first block, where eager leaves out its frozen start.
    slack = 1.005 if runs[1] == "zero3:lora:optimize:saving" else 1
    assert ours["bytes sent"] <= slack * eager["bytes sent"]
    return eager, ours


@comparing("optimize", None, JOBS)
def test_it_trains_as_in_eager_and_gains(eager_and_ours):
    eager, ours = eager_and_ours
    assert ours["graphs"] == GRAPHS
    assert ours["launches"] <= 0.5 * eager["launches"]
    assert ours["flops"] <= eager["flops"]


@comparing("optimize", "saving", ["fsdp1_flat:all", "fsdp2:all", "zero3:all", "zero3:lora"])
def test_without_checkpoints_a_block_keeps_no_gathered_weight(runs, eager_and_ours):
    eager, ours = eager_and_ours
    # With LoRA the first block's input needs no gradient, which takes a graph of its own.
    most_graphs = GRAPHS * 5 // 4 if ":lora:" in runs[1] else GRAPHS
    assert GRAPHS <= ours["graphs"] <= most_graphs
    assert ours["bytes saved"] <= eager["bytes saved"]


@comparing("line", "policy", ["ddp:all", "fsdp1:all", "fsdp2:lora", "fsdp2_head:all", "zero2:all"])
def test_a_loss_of_the_users_own_takes_the_head_in(eager_and_ours):
    _, ours = eager_and_ours
    assert ours["deferred"] and not ours["computed"]


@comparing(
    "optimize", "trl", ["fsdp1_flat:all", "fsdp2_head:all", "zero3:all", "zero3:lora"] * HAS_TRL
)
def test_trls_head_is_compiled(eager_and_ours):
    eager, ours = eager_and_ours
    assert ours["graphs"] == GRAPHS  # The head takes the place of the loss.
    assert ours["launches"] <= 0.5 * eager["launches"]
