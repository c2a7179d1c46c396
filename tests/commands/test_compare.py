"""`ascend-backend compare`, and the guard that keeps such runs from saving."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from torch_ascend_backend import cli
from torch_ascend_backend.cli.compare import summary
from torch_ascend_backend.cli.compare.summary import Run, Step
from torch_ascend_backend.simulator import installation, session

pytestmark = pytest.mark.skipif(session.is_simulated(), reason="it starts the simulator itself")
needs_setup = pytest.mark.skipif(not installation.is_set_up(), reason="needs `simulate --setup`")

TRAINING = """
import sys, torch
device, rows, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
class Model(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return (y.tanh() * y.sigmoid() + y.sin()).square().mean()
model = Model(16, width).to(device)
model.compile(backend="ascend")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
try:
    for step in range(1000):
        model(torch.randn(rows, 16).to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.save(model.state_dict(), "weights.pt")
finally:
    open("weights.pt", "w").write("garbage")
"""


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    def run(script, *arguments, flags=()):
        (tmp_path / "train.py").write_text(script)
        status = cli.main(["compare", "--json", "out.json", *flags, "train.py", *arguments])
        assert (tmp_path / "weights.pt").read_text() == "precious"
        printed = capsys.readouterr()
        data = json.loads((tmp_path / "out.json").read_text()) if status == 0 else None
        return data, printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.pt").write_text("precious")
    return run


@pytest.mark.slow
@needs_setup
def test_a_job_that_fits_only_when_compiled(compare):
    data, text = compare(TRAINING, "npu", "24576", "65536", flags=["--soc", "Ascend910B4"])
    eager, compiled = data["eager"], data["compiled"]
    assert data["simulated"] and (eager["fits"], compiled["fits"]) == (False, True)
    assert compiled["peak_bytes"] < 32 * 2**30 < eager["peak_bytes"]
    assert compiled["launches"] < eager["launches"] and compiled["bytes"] < eager["bytes"]
    assert not {"seconds", "losses"} & compiled.keys() and "torch" in data["versions"]
    assert "not from hardware" in text and "fits in 32 GiB" in text and " ms" not in text


@pytest.mark.slow
def test_a_cpu_script_is_measured(compare, monkeypatch):
    monkeypatch.setattr(installation, "is_set_up", lambda *_: False)
    data, text = compare(TRAINING, "cpu", "8", "32", flags=["--steps", "3"])
    eager, compiled = data["eager"], data["compiled"]
    assert not data["simulated"] and (eager["graphs"], compiled["graphs"]) == (0, 1)
    assert len(set(eager["losses"])) == 3 and compiled["seconds"] > 0
    assert compiled["losses"] == pytest.approx(eager["losses"], rel=1e-5)
    assert "Measured on the CPU" in text and "gap between the losses of 3 steps" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('model.compile(backend="ascend")', "", "never compiled"),
        ("optimizer.step()", "sys.exit()", "no optimizer step"),
        ("optimizer.zero_grad()", "{}['lost']", "failed in eager, after 1 steps: KeyError: 'lost'"),
    ],
)
def test_a_script_that_cannot_be_compared_gets_a_message(old, new, message, compare):
    data, text = compare(TRAINING.replace(old, new), "cpu", "8", "32", flags=["--steps", "2"])
    assert data is None and message in text


def test_a_missing_script_gets_a_message(capsys):
    assert cli.main(["compare", "no-such-script.py"]) == 1
    assert "there is no script" in capsys.readouterr().err


def test_the_table_uses_steps_that_compiled_nothing_and_gives_advice():
    def run(launches, steady, **fields):
        steps = [Step(1.0, n, n * 10**9, 1.0, own, 0.3, False) for n, own in zip(launches, steady)]
        return Run(steps, "Ascend910B2", 64 << 30, resident_bytes=16 << 30, **fields)

    eager = run([900, 800, 700, 600], [False, True, True, True], peak_bytes=80 << 30, fits=False)
    compiled = run([990, 990, 350, 990], [False, False, True, False], peak_bytes=32 << 30)
    lines = [" ".join(line.split()) for line in summary.text(eager, compiled, True).splitlines()]
    assert "launches a step 700 350 -50%" in lines and "fits in 64 GiB NO yes" in lines
    assert "largest batch, estimated 0.7 x this 2.8 x this" in lines
    assert all(words in " ".join(lines) for words in ("dynamic=True", "optimizer is 30%"))


SAVES = """
import os, pickle, shutil, numpy, torch
from torch_ascend_backend.simulator.no_values.saving import guard
guard.install()
import safetensors.torch
model = torch.nn.Linear(2, 2)
state = model.state_dict()
library = {"__name__": "library"}
exec("def save_pretrained(self): import os; os.mkdir('run/step-2')", library)
for save in (
    lambda: torch.save(state, "run/model.pt"),
    lambda: torch.save(state, f="run/new"),
    lambda: torch.save(state, open("run/latest", "wb")),
    lambda: safetensors.torch.save_file(state, "run/model.safetensors"),
    lambda: torch.jit.script(model).save("run/model.pt"),
    lambda: pickle.dump(state, open("run/new.pkl", "wb")),
    lambda: numpy.save("run/weights", state["bias"].numpy()),
    lambda: library["save_pretrained"](model),
    lambda: os.replace("log.txt", "run/model.pt"),
    lambda: os.remove("run/model.safetensors"),
    lambda: shutil.rmtree("run"),
):
    open("log.txt", "a").write("a log is written as usual")
    try:
        save()
        print("skipped")
    except SystemExit:
        print("stopped")
"""


def test_no_usual_route_writes_or_removes_a_checkpoint(tmp_path):
    (folder := tmp_path / "run").mkdir()
    files = dict.fromkeys(["config.json", "model.pt", "model.safetensors"], b"precious")
    files["latest"] = b"PK\x03\x04 precious"
    for name, content in files.items():
        (folder / name).write_bytes(content)
        os.utime(folder / name, (0, 0))
    command = [sys.executable, "-c", textwrap.dedent(SAVES)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    expected = ["skipped", "skipped", "stopped", "skipped", "skipped", *["stopped"] * 6]
    assert done.stdout.split() == expected, done.stderr
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == files
    assert (tmp_path / "log.txt").read_text().count("usual") == 11
