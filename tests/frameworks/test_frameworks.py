"""The real frameworks, unedited, on the simulated NPU: `make test-frameworks`.

Each needs an environment of its own, so a job is skipped where its package is not installed.
"""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torch_ascend_backend._common.children import prepended

pytest.importorskip("transformers")
from framework_jobs import JOBS, STEPS, write_inputs

pytestmark = pytest.mark.slow
ASCEND_BACKEND = [sys.executable, "-m", "torch_ascend_backend.cli"]
MOST_GRAPHS = 16


def output_of(folder, *command):
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "USE_HF": "1",  # Or ms-swift asks another hub.
        "PATH": prepended([Path(sys.executable).parent], os.environ["PATH"]),
        "PYTHONPATH": prepended([folder / "packages"], os.environ.get("PYTHONPATH", "")),
    }
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout + done.stderr


def train(folder, *command):
    """Each step's loss and gradient norm, and all that the command printed."""
    output = output_of(folder, *ASCEND_BACKEND, "simulate", "--devices", "1", *command)
    if state := next((folder / "out").rglob(f"checkpoint-{STEPS}/trainer_state.json"), None):
        history = json.loads(state.read_text())["log_history"]
        steps = [[row["loss"], row["grad_norm"]] for row in history if "grad_norm" in row]
    else:  # verl only prints them.
        columns = (
            re.findall(rf"train/{name}:([\d.e-]+)", output) for name in ("loss", "grad_norm")
        )
        steps = [list(map(float, step)) for step in zip(*columns)]
    assert len(steps) == STEPS
    shutil.rmtree(folder / "out")
    return torch.tensor(steps), output


@pytest.mark.parametrize("name", JOBS)
def test_a_job_trains_as_in_eager_with_fewer_launches(name, tmp_path):
    job = JOBS[name]
    if importlib.util.find_spec(job.package) is None:
        pytest.skip(f"{job.package} is not installed")
    write_inputs(tmp_path)
    if job.package == "llamafactory":  # It imports torchaudio, of which text needs nothing.
        (tmp_path / "packages").mkdir()
        (tmp_path / "packages" / "torchaudio.py").touch()
    command = job.command.split()

    eager, _ = train(tmp_path, *command)
    ours, output = train(tmp_path, *ASCEND_BACKEND, "run", *command)
    assert "ascend backend: compiling Qwen3ForCausalLM in 4 blocks." in output
    assert "Warning: ascend backend" not in output
    # Later on, rounding may change a sampled token, or the height of a spike in the gradient.
    early = 1 if name == "trl-grpo" else 3
    torch.testing.assert_close(ours[:early], eager[:early], rtol=0.05, atol=0.02)
    torch.testing.assert_close(ours[:, 0], eager[:, 0], rtol=0.02, atol=0.05)

    output_of(tmp_path, *ASCEND_BACKEND, "compare", "--steps", "7", "--json", "counts", *command)
    assert not (tmp_path / "out").exists()
    counts = json.loads((tmp_path / "counts").read_text())
    before, after = counts["eager"], counts["compiled"]
    print(f"{name}: {before['launches']} launches to {after['launches']}, {after['graphs']} graphs")
    assert after["launches"] <= job.most_launches * before["launches"]
    assert after["graphs"] <= MOST_GRAPHS
