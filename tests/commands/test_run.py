"""`ascend-backend run` optimizes what a command trains, and is otherwise that command."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest
import torch

from torch_ascend_backend._run import settings

RUN = [sys.executable, "-m", "torch_ascend_backend.cli", "run"]
# It knows nothing of the backend. A frozen copy stands for a reference model.
JOB = """
import copy, json, sys, torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        seen.append(torch.compiler.is_compiling())
        return x + self.linear(x).tanh() * 0.5

torch.manual_seed(0)
seen, steps = [], []
model = nn.Sequential(Block(), Block(), Block())
reference = copy.deepcopy(model).requires_grad_(False)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
optimizer.register_step_post_hook(lambda *_: steps.append("hook"))
for rows in (3, 4, 5):
    x = torch.randn(rows, 8)
    (model(x) - 2 * reference(x)).square().sum().backward()
    with torch.profiler.profile() as profile:
        clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=rows == 3)
        norm = nn.utils.get_total_norm(p.grad for p in model.parameters())  # As accelerate clips.
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.5, norm)
        optimizer.step()
    schedule.step()
    optimizer.zero_grad()
eager_update = any(event.name.endswith(("mul_", "foreach_norm")) for event in profile.events())
weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
json.dump([weights, norm.item(), all(seen), eager_update, steps], open(sys.argv[1], "w"))
"""


def run(*arguments):
    return subprocess.run([*RUN, *map(str, arguments)], capture_output=True, text=True)


def test_a_grandchild_trains_as_in_eager_with_its_update_compiled(tmp_path):
    job = tmp_path / "job.py"
    job.write_text(JOB)
    subprocess.run([sys.executable, job, tmp_path / "eager"], check=True)
    launcher = "import subprocess, sys; sys.exit(subprocess.call([sys.executable, *sys.argv[1:]]))"
    done = run(sys.executable, "-c", launcher, job, tmp_path / "ours")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("ascend backend:") == 1, done.stderr
    assert "compiling Sequential in 3 blocks" in done.stderr
    assert "lr_scheduler" not in done.stderr

    eager, ours = (json.loads((tmp_path / name).read_text()) for name in ("eager", "ours"))
    torch.testing.assert_close(ours[:2], eager[:2], rtol=1e-4, atol=1e-5)
    assert eager[2:] == [False, True, ["hook"] * 3]
    assert ours[2:] == [True, False, ["hook"] * 3]


def test_arguments_and_the_exit_status_pass_through():
    script = 'printf "%s|" "$@"; exit 7'
    done = run("sh", "-c", script, "sh", "a b", "--options", "$HOME")
    assert (done.returncode, done.stdout, done.stderr) == (7, "a b|--options|$HOME|", "")


def test_the_switch_survives_a_launcher_that_exports_only_some_variables():
    """As DeepSpeed's does for a hostfile. A shell with no environment stands for the far side."""
    options = {"dump_dir": "a 'b' $c", "disable": ["fuse"]}
    exports = [
        f'export {name}="{value}"; '
        for name, value in settings.environment(options, os.environ).items()
        if name.startswith(("PYTHON", "ASCEND", "LD_LIBRARY"))
    ]
    script = (
        "import json, sys, torch; hooks = sys.modules['torch_ascend_backend._run.hooks']; "
        "print(json.dumps(hooks.settings.options()))"
    )
    command = "".join(exports) + shlex.join([sys.executable, "-c", script])
    alone = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    assert json.loads(subprocess.check_output(command, shell=True, env=alone)) == options


def test_it_warns_if_nothing_was_trained():
    done = run("true")
    assert done.returncode == 0
    assert "nothing was compiled" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_the_command(number):
    waiting = (
        "import signal, sys, time\n"
        f"signal.signal({int(number)}, lambda *_: sys.exit(9))\n"
        "time.sleep(0.2); print(flush=True); time.sleep(60)"
    )
    command = [*RUN, sys.executable, "-c", waiting]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        process.stdout.readline()
        process.send_signal(number)
    assert process.returncode == 9


def test_bad_options_are_refused_before_the_command_starts(tmp_path):
    done = run("--options", '{"stict": true}', "touch", tmp_path / "started")
    assert done.returncode == 2
    assert "unknown option 'stict'" in done.stderr
    assert not (tmp_path / "started").exists()


def test_a_missing_program_is_named():
    done = run("no-such-trainer")
    assert done.returncode == 1
    assert "no script or program no-such-trainer" in done.stderr
