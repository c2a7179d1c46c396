"""`simulate --no-values`, against the same script run with values."""

import json
import subprocess
import sys

import pytest

from torch_ascend_backend.simulator import installation, session

pytestmark = pytest.mark.skipif(not installation.is_set_up(), reason="needs `simulate --setup`")

COUNTS = """
import json, torch, torch.nn.functional as F
from torch_ascend_backend.simulator import record_launches
layers = [torch.nn.Embedding(500, 128), torch.nn.LayerNorm(128), torch.nn.Linear(128, 500)]
model = torch.nn.Sequential(*layers).to("npu", torch.bfloat16)
optimizer = torch.optim.AdamW(model.parameters())
ids = (torch.arange(600).view(4, 150) % 500).npu()

def loss_and_count(ids):
    labels = ids.masked_fill(ids % 3 == 0, -100)
    logits = F.dropout(model(ids), 0.1).float().tanh()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), (labels >= 0).sum()

found = []
for fn in (loss_and_count, torch.compile(loss_and_count, backend="ascend")):
    for step in range(2):
        torch.npu.reset_peak_memory_stats()
        with record_launches() as names:
            loss, count = fn(ids)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    moved = names.bytes_read, names.bytes_written
    found.append([names, moved, torch.npu.max_memory_allocated(), count.item()])
print(json.dumps(found))
"""

FULL_SIZE = """
import json, resource, torch
model = torch.nn.Sequential(*(torch.nn.Linear(16384, 16384) for _ in range(20)))
model = model.bfloat16().to("npu")
x = torch.randn(512, 16384).to("npu", torch.bfloat16)
scores = model(x)[:, :64]
scores.float().square().mean().backward()
found = {"held": torch.npu.memory_allocated(), "small": (torch.arange(4.0).npu() * 2).tolist()}
routed = [scores.topk(2).indices.flatten().cpu() for _ in range(2)]
found["shares"], found["repeats"] = routed[0].bincount().tolist(), routed[0].equal(routed[1])
found["positives"] = len((scores > 0).nonzero()) / scores.numel()
try:
    torch.empty(13 << 30, dtype=torch.uint8, device="npu")
except RuntimeError as error:
    found["error"] = str(error)
found["host"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps(found))
"""


def simulated(script, folder, **settings):
    environment = session.environment(**settings)
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


@pytest.mark.slow
def test_launches_bytes_and_peak_are_those_of_a_run_with_values(tmp_path):
    with_values, plain = simulated(COUNTS, tmp_path)
    without, marked = simulated(COUNTS, tmp_path, mode="no-values")
    assert without == with_values
    assert any(name.startswith("fused_") for name in without[1][0])
    assert "meaningless" in marked and "meaningless" not in plain


@pytest.mark.slow
def test_a_large_job_takes_the_chips_memory_and_not_the_hosts(tmp_path):
    found, notes = simulated(FULL_SIZE, tmp_path, soc_name="Ascend910B4", mode="no-values")
    assert found["held"] > 20 << 30 and found["host"] < 2 << 30
    assert "out of memory" in found["error"] and "32.00 GiB total" in found["error"]
    assert found["small"] == [0, 2, 4, 6] and 0.4 < found["positives"] < 0.6
    assert found["repeats"] and len(found["shares"]) == 64 and max(found["shares"]) < 48
    assert "made up (gt, topk)" in notes
