"""`ascend-backend compare`, from the command line and from records of runs."""

import json
import os
import re
import sys
from dataclasses import replace

import pytest
import torch

from torch_ascend_backend import cli
from torch_ascend_backend.cli.compare import advice, table
from torch_ascend_backend.cli.compare.figures import Comparison
from torch_ascend_backend.cli.compare.padding import PaddingCounter
from torch_ascend_backend.cli.compare.records import Run, Step
from torch_ascend_backend.simulator import installation, session
from torch_ascend_backend.simulator.step_model import Cost

pytestmark = pytest.mark.skipif(session.is_simulated(), reason="it starts the simulator itself")
needs_setup = pytest.mark.skipif(not installation.is_set_up(), reason="needs `simulate --setup`")

TRAINING = """
import os, sys, torch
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
        torch.load("weights.pt")
finally:
    open("weights.pt", "w").write("garbage")
"""

# It has no line of ours, saves as it goes, and steps as ZeRO does, once for each part.
ON_RANKS = """
import torch_npu
import os, safetensors.torch, torch, torch.distributed as dist
dist.init_process_group("hccl")
class Block(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return x + y.tanh() * y.sigmoid()
model = torch.nn.Sequential(Block(1024, 1024, bias=False), Block(1024, 1024, bias=False)).npu()
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(1000):
    parallel(torch.ones(64, 1024).npu()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    optimizer.step()
    safetensors.torch.save_file(model.state_dict(), "weights.pt")
    assert len(safetensors.torch.load_file("weights.pt")) == 2
    os.system(f"mkdir checkpoint-{step}")
"""


@pytest.fixture
def compare(tmp_path, monkeypatch, capsys):
    def run(script, *words):
        (tmp_path / "train.py").write_text(script)
        status = cli.main(["compare", "--json", "out.json", *words])
        assert (tmp_path / "weights.pt").read_text() == "precious"
        assert set(os.listdir()) - {"out.json"} == {"train.py", "weights.pt"}
        printed = capsys.readouterr()
        data = json.loads((tmp_path / "out.json").read_text()) if status == 0 else None
        return data, printed.out + printed.err

    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.pt").write_text("precious")
    return run


@needs_setup
def test_an_unedited_job_on_eight_devices(compare):
    launcher = ["torchrun", "--nproc-per-node", "8"]
    data, text = compare(ON_RANKS, "--devices", "8", "--steps", "3", *launcher, "train.py")
    assert data, text
    eager, compiled = data["eager"], data["compiled"]
    assert data["ranks"] == 8 and eager["steps"] == compiled["steps"] == 3
    assert compiled["graphs"] > 0 and compiled["launches"] < eager["launches"]
    assert eager["flops"] == compiled["flops"] == 5 * 2 * 64 * 1024 * 1024
    gradients = 2 * 1024 * 1024 * 4
    assert eager["collective_bytes"] == compiled["collective_bytes"] == gradients * 2 * 7 / 8
    assert 0 < compiled["modelled_seconds"] <= compiled["modelled_seconds_upper"]
    assert "one rank of 8" in text and "bytes sent a step" in text and "no measurement" in text


@pytest.mark.slow
@needs_setup
def test_a_job_that_fits_only_when_compiled(compare):
    words = ["--soc", "Ascend910B4", "--steps", "3", "train.py", "npu", "24576", "65536"]
    data, text = compare(TRAINING, *words)
    eager, compiled = data["eager"], data["compiled"]
    assert data["simulated"] and (eager["fits"], compiled["fits"]) == (False, True)
    assert compiled["peak_bytes"] < 32 * 2**30 < eager["peak_bytes"]
    assert compiled["launches"] < eager["launches"] and compiled["bytes"] < eager["bytes"]
    assert not {"seconds", "losses"} & compiled.keys() and "torch" in data["versions"]
    assert "not from hardware" in text and "fits in 32 GiB" in text


@pytest.mark.slow
@needs_setup
def test_options_reach_the_scripts_own_line_and_garbage_is_not_the_jobs_memory(compare):
    litter = """
import gc
gc.disable()
cycle = [torch.empty(1 << 30, dtype=torch.uint8, device=device)]
cycle.append(cycle)
del cycle
try:"""
    options = ["--options", '{"disable": ["fuse"]}', "--steps", "2"]
    data, _ = compare(TRAINING.replace("\ntry:", litter), *options, "train.py", "npu", "64", "64")
    assert data["compiled"]["peak_bytes"] < 1 << 20
    assert data["compiled"]["launches"] > 0.7 * data["eager"]["launches"]


@pytest.mark.slow
def test_options_reach_the_scripts_own_optimize(compare):
    """Some padded positions have a label. Only `optimize` can see that, and no single block."""
    script = """
from torch_ascend_backend import optimize
import torch, transformers
sizes = dict(hidden_size=32, intermediate_size=64, num_attention_heads=2, vocab_size=64)
config = transformers.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes)
model = optimize(transformers.LlamaForCausalLM(config))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
mask = torch.arange(32) < torch.tensor([[32], [8], [16], [8]])
while True:
    tokens = torch.randint(64, mask.shape)
    labels = tokens.masked_fill(torch.arange(32) >= 20, -100)
    model(input_ids=tokens, attention_mask=mask.long(), labels=labels).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    options = '{"skip_padding": true, "disable": ["fuse"]}'
    data, text = compare(script, "--measure", "--steps", "3", "--options", options, "train.py")
    assert re.search(r"tokens that are padding +50% +skipped", text), text
    assert data["compiled"]["losses"] == pytest.approx(data["eager"]["losses"], rel=1e-5)


@pytest.mark.slow
def test_a_cpu_script_is_measured(compare):
    data, text = compare(TRAINING, "--steps", "3", "-m", "train", "cpu", "8", "32")
    eager, compiled = data["eager"], data["compiled"]
    assert not data["simulated"] and (eager["graphs"], compiled["graphs"]) == (0, 1)
    assert len(set(eager["losses"])) == 3 and compiled["seconds"] > 0
    assert compiled["losses"] == pytest.approx(eager["losses"], rel=1e-5)
    assert "Measured on the CPU" in text and "gap between the losses of 3 steps" in text


@pytest.mark.slow
def test_the_step_that_builds_the_update_is_left_out(compare):
    """Under `run` that is the second step, in which Dynamo compiles nothing."""
    script = """
import torch
class Block(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() * x
model = torch.nn.Sequential(Block(8, 8), Block(8, 8))
optimizer = torch.optim.AdamW(model.parameters())
while True:
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
"""
    data, text = compare(script, "--measure", "--steps", "3", "train.py")
    assert data, text
    assert data["compiled"]["seconds"] == data["compiled"]["step_seconds"][-1]


@pytest.mark.slow
def test_real_ranks_are_measured_and_all_stopped(compare):
    script = """
import sys, torch, torch.distributed as dist
def train(rank):
    dist.init_process_group("gloo", "file://" + sys.argv[1], rank=rank, world_size=2)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Sigmoid())
    parallel = torch.nn.parallel.DistributedDataParallel(torch.compile(model, backend="ascend"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    data = torch.utils.data.DataLoader(torch.randn(999, 8), 4, num_workers=1,
                                       multiprocessing_context="fork")
    for x in data:
        parallel(x).sum().backward()
        optimizer.step()
if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
"""
    words = ["env", "GLOO_SOCKET_IFNAME=lo", sys.executable, "train.py", os.path.abspath("store")]
    data, text = compare(script, "--measure", "--steps", "3", *words)
    assert data, text
    assert data["ranks"] == 2 and data["compiled"]["steps"] == 3
    assert data["compiled"]["losses"] == pytest.approx(data["eager"]["losses"], rel=1e-5)


@pytest.mark.slow
@needs_setup
def test_a_failure_under_the_simulator_is_not_tried_again_on_the_cpu(compare):
    script = "import torch\nassert not hasattr(torch, 'npu'), 'no data'\n" + TRAINING
    data, text = compare(script, "train.py", "cpu", "8", "32")
    assert data is None and "failed in eager, after 0 steps: AssertionError: no data" in text
    assert "for real" not in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('backend="ascend"', 'backend="eager"', "never compiled"),
        ("optimizer.step()", "sys.exit()", "no optimizer step"),
        ("optimizer.zero_grad()", "{}['lost']", "failed in eager, after 1 steps: KeyError: 'lost'"),
    ],
)
def test_a_script_that_cannot_be_compared_gets_a_message(old, new, message, compare):
    words = ["--measure", "--steps", "2", "train.py", "cpu", "8", "32"]
    data, text = compare(TRAINING.replace(old, new), *words)
    assert data is None and message in text


def test_a_missing_script_gets_a_message(capsys):
    assert cli.main(["compare", "no-such-script.py"]) == 1
    assert "there is no script" in capsys.readouterr().err


def simulated_run(launches, steady, step, **fields):
    pairs = zip(launches, steady)
    steps = [replace(step, launches=count, is_steady=is_steady) for count, is_steady in pairs]
    return Run(steps, "Ascend910B2", 64 << 30, peak_bytes=step.peak_bytes, **fields)


def comparison(update_share=0.3, scale=1):
    cost = Cost(10**12 * scale, matmul_seconds=1.0, other_seconds=1.0, recomputed_seconds=0.2)
    step = Step(cost=cost, peak_bytes=80 << 30, resident_bytes=16 << 30)
    eager = simulated_run([900, 800, 700, 600], [False, True, True, True], step, fits=False)
    cost = Cost(10**11 * scale, matmul_seconds=0.8, generated_seconds=0.2)
    step = replace(step, cost=cost, peak_bytes=32 << 30, update_share=update_share)
    compiled = simulated_run([990, 990, 350, 990], [False, False, True, False], step)
    return Comparison(eager, compiled, is_simulated=True)


def test_the_table_uses_steps_that_compiled_nothing_and_its_columns_stay_apart():
    lines = table.text(comparison(scale=10**9)).splitlines()
    rows = [re.split(r" {2,}", line.strip()) for line in lines]
    assert ["launches a step", "700", "350", "-50%"] in rows
    assert ["bytes moved a step", f"{10**12:,}.0 GB", f"{10**11:,}.0 GB", "-90%"] in rows
    assert ["modelled time of a step", "2,000 ms", "1,000 to 1,200 ms", "-50% to -40%"] in rows
    assert ["generated kernels", "0 ms", "200 ms"] in rows
    assert ["fits in 64 GiB", "NO", "yes"] in rows
    assert ["largest batch, estimated", "0.7 x this", "2.8 x this"] in rows


@pytest.mark.parametrize(
    ("update_share", "order"),
    [(0.3, ["The optimizer is 30%", "up to 20%"]), (0.1, ["up to 20%", "The optimizer is 10%"])],
)
def test_advice_is_ranked_by_the_modelled_time_at_stake(update_share, order):
    compared = comparison(update_share)
    compared.eager.run.compiles_itself = True
    still_compiling, *rest = advice.ranked(compared)
    assert "still compiled" in still_compiling
    assert all(words in text for words, text in zip(order, rest, strict=True))


def test_a_budget_is_advised_under_run_too():
    assert any("activation_memory" in text for text in advice.ranked(comparison()))


def test_padding_is_shown_with_what_the_option_would_gain():
    compared = comparison(update_share=0.2)
    compared.eager.run.padding_share = 0.5
    assert re.search(r"tokens that are padding +50% +50%", table.text(compared))
    (text,) = (text for text in advice.ranked(compared) if "Padding" in text)
    assert "up to 40% of the modelled step" in text and '{"skip_padding": true}' in text

    compared.compiled.run.why_padding_is_computed = "not skipped, since sort may read it"
    (text,) = (text for text in advice.ranked(compared) if "Padding" in text)
    assert "since sort may read it" in text and "skip_padding" not in text

    compared.compiled.run.skips_padding = True
    assert re.search(r"tokens that are padding +50% +skipped", table.text(compared))
    assert not any("Padding" in text for text in advice.ranked(compared))


def test_padding_is_counted_once_for_each_mask_of_a_training_step():
    class Model(torch.nn.Module):
        def forward(self, attention_mask):
            return attention_mask

    counter = PaddingCounter()
    model = Model()
    with counter.install():
        half = torch.tensor([[1, 1, 0, 0]])
        for mask in (half, half, torch.ones(1, 4)):
            model(attention_mask=mask)
        model.eval()(attention_mask=torch.zeros(1, 4))
    assert counter.share() == 0.25
