"""torch_npu's `ProcessGroupHCCL` on the stand-in library, with values and without."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torch_ascend_backend.simulator import installation, session

pytestmark = pytest.mark.skipif(not installation.is_set_up(), reason="needs `simulate --setup`")

JOB = str(Path(__file__).parents[1] / "support" / "collectives_job.py")
SIMULATE = [sys.executable, "-m", "torch_ascend_backend.cli", "simulate"]


def run_ranks(ranks, job, folder, mode=""):
    """Starts every rank, as a launcher other than torchrun does."""
    environment = session.environment(mode=mode, devices=ranks)
    environment |= {"WORLD_SIZE": str(ranks), "TMPDIR": str(folder)}
    processes = []
    for rank in range(ranks):
        meeting = f"file://{folder}/store?rank={rank}&world_size={ranks}"
        place = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        command = [sys.executable, JOB, job, meeting]
        processes.append(subprocess.Popen(command, env=environment | place, stdout=subprocess.PIPE))
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * ranks
    return json.loads(outputs[0])


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_collectives_are_right_and_ranks_that_disagree_get_an_error(ranks, tmp_path):
    found = run_ranks(ranks, "with_values", tmp_path)
    assert found["bytes"] == 4 * (ranks - 1) * 4096
    assert "all_reduce(float32, sum)" in found["call"] and "broadcast(float32" in found["call"]
    assert "expects 32 bytes" in found["size"] and "sent 28" in found["size"]
    assert "is waiting in another call" in found["group"]
    assert "has finished without it" in found["exit"]
    assert not [name for name in os.listdir(tmp_path) if "hccl" in name]


@pytest.mark.slow
def test_rank_zero_stands_for_a_cluster_under_torchrun():
    launcher = ["torchrun", "--nnodes", "64", "--nproc-per-node", "8"]
    command = [
        *SIMULATE,
        "--no-values",
        "--devices",
        "8",
        *launcher,
        JOB,
        "without_values",
        "env://",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    expected = {"ranks": 512, "tokens": 3 * 512, "objects": ["same"] * 512}
    assert json.loads(done.stdout) == {"bytes": 4 * 511 * 4096, **expected}


@pytest.mark.slow
def test_under_another_launcher_the_other_ranks_leave(tmp_path):
    assert run_ranks(2, "without_values", tmp_path, mode="no-values")["tokens"] == 6


@pytest.mark.slow
def test_more_ranks_than_devices_are_refused():
    command = [*SIMULATE, "--no-values", "torchrun", "--nproc-per-node", "8", JOB]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 1 and "give --devices 8" in done.stderr
