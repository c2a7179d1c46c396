"""What the backend does inside ZeRO, over the simulated HCCL."""

import subprocess
import sys

import pytest
import test_optimized_engines
from test_optimized_engines import ENGINES, JOB, LOOPBACK

pytestmark = test_optimized_engines.pytestmark


@pytest.mark.skipif("zero2" not in ENGINES, reason="needs deepspeed")
def test_the_cases_on_the_real_deepspeed():
    simulate = [sys.executable, "-m", "torch_ascend_backend.cli", "simulate", "--devices", "2"]
    job = JOB.with_name("zero_job.py")
    command = [*simulate, "torchrun", "--nproc-per-node=2", *LOOPBACK, job]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
