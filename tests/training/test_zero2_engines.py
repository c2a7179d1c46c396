"""What the backend does inside the step of ZeRO-2, over the simulated HCCL."""

import subprocess
import sys

import pytest
import test_optimized_engines
from test_optimized_engines import ENGINES, JOB, LOOPBACK

pytestmark = test_optimized_engines.pytestmark


@pytest.mark.skipif("zero2" not in ENGINES, reason="needs deepspeed")
def test_the_order_of_gradients_and_their_overflow():
    simulate = [sys.executable, "-m", "torch_ascend_backend.cli", "simulate", "--devices", "2"]
    job = JOB.with_name("zero2_job.py")
    command = [*simulate, "torchrun", "--nproc-per-node=2", *LOOPBACK, job]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
