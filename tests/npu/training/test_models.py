"""The shared workloads, moved to the NPU, against the CPU and against torch_npu's eager."""

import subprocess
import sys

import pytest
import torch
import torch_npu
import workloads
from device_support import eager_ops, simulated_only
from support import compiled, reporting
from workloads import Setting

from torch_ascend_backend.simulator import record_launches

slow = pytest.mark.slow
NPU = Setting("npu")
SMALL_GPT2 = {"n_layer": 1, "n_embd": 64, "n_head": 2}
QUICK = (workloads.reshape_chain, workloads.small_chain)


def built(make, *args, **kwargs):
    torch.manual_seed(0)
    return make(*args, **kwargs)


def shortened(workload, length=24):
    workload.inputs = (workload.inputs[0][:2, :length].contiguous(),)
    return workload


def assert_agree(got, want, tol=1e-3):
    # A gradient that is zero on paper is rounding noise, so each is scaled by a typical one too.
    sizes = [float(x.float().abs().max()) for x in want]
    floor = 0.01 * sorted(sizes)[len(sizes) // 2]
    for a, b, size in zip(got, want, sizes, strict=True):
        torch.testing.assert_close(a.cpu(), b.cpu(), rtol=tol, atol=tol * max(size, floor))


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(make, marks=() if make in QUICK else slow, id=make.__name__)
        for make in (*workloads.KERNELS, *workloads.MODELS)
    ],
)
def test_a_workload_gives_the_cpus_results(make):
    workload = built(make, NPU)
    step, want = compiled(workload.function, tune=False), built(make).step()
    with reporting() as report:
        assert_agree(workload.step(step), want)
        assert_agree(workload.step(step), want)  # Now without verification.
    assert report().kernels


def train(workload, step, lengths):
    """The losses and last gradients of some SGD steps, leaving the parameters as they were."""
    start, losses = [x.detach().clone() for x in workload.leaves], []
    optimizer = torch.optim.SGD(workload.leaves, 0.05)
    for number, length in enumerate(lengths):
        torch.manual_seed(number)
        optimizer.zero_grad()
        losses.append(step(workload.inputs[0][:2, :length].contiguous()))
        losses[-1].backward()
        optimizer.step()
    with torch.no_grad():
        torch._foreach_copy_(workload.leaves, start)
    return [torch.stack(losses).detach(), *(x.grad for x in workload.leaves)]


DROPOUT = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.1)
SDPA = {"attn_implementation": "sdpa"}


@pytest.mark.parametrize(
    ("settings", "autocast", "lengths", "options"),
    [
        pytest.param(DROPOUT, False, [24] * 3, {}, id="dropout", marks=slow),
        pytest.param(SDPA, False, [24] * 3, {}, id="default attention", marks=slow),
        pytest.param({}, True, [24] * 3, {}, id="bf16 autocast", marks=slow),
        pytest.param({}, False, [24, 17, 40], {}, id="three lengths", marks=slow),
        pytest.param(SDPA, False, [24] * 4, {"replay": True}, id="replayed", marks=slow),
        pytest.param(DROPOUT | SDPA, True, [24] * 2, {}, id="dropout, default attention, bf16"),
    ],
)
def test_gpt2_trains_as_in_eager(settings, autocast, lengths, options):
    workload = built(workloads.gpt2, NPU, **SMALL_GPT2, **settings)
    mixed = torch.autocast("npu", torch.bfloat16, enabled=autocast)
    want = train(workload, mixed(workload.function), lengths)
    with reporting() as report:
        got = train(workload, mixed(compiled(workload.function, None, **options)), lengths)
    assert_agree(got, want, tol=5e-2 if autocast else 1e-3)
    assert {kernel.phase for kernel in report().kernels} == {"forward", "backward"}
    replayed = [replay.replayed for replay in report().replays]
    assert replayed == ([True] * 2 * len(lengths) if options else [])


def patch_llama(monkeypatch):
    """As training frameworks for Ascend do."""
    from transformers.models.llama import modeling_llama as llama

    def norm(self, x):
        return torch_npu.npu_rms_norm(x, self.weight, self.variance_epsilon)[0]

    def mlp(self, x):
        packed = torch.cat((self.gate_proj(x), self.up_proj(x)), -1)
        return self.down_proj(torch_npu.npu_swiglu(packed, -1))

    def rotary(q, k, cos, sin, *_, **__):
        return [torch_npu.npu_rotary_mul(x, cos.unsqueeze(1), sin.unsqueeze(1)) for x in (q, k)]

    monkeypatch.setattr(llama.LlamaRMSNorm, "forward", norm)
    monkeypatch.setattr(llama.LlamaMLP, "forward", mlp)
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", rotary)


@pytest.fixture
def patched_llama(monkeypatch):
    patch_llama(monkeypatch)
    workload = shortened(built(workloads.llama, NPU, num_hidden_layers=1, hidden_size=128))
    return workload, compiled(workload.function)


def test_a_llama_patched_with_vendor_operators_gives_eagers_gradients(patched_llama):
    workload, step = patched_llama
    with reporting() as report:
        assert_agree(workload.step(step), workload.step())
    assert {"npu_rms_norm", "npu_swiglu", "npu_rotary_mul"} <= set(eager_ops(report()))
    assert report().kernels


@slow
@simulated_only
def test_a_patched_llama_takes_no_more_launches(patched_llama):
    workload, step = patched_llama
    workload.step(step)
    with record_launches() as ours:
        workload.step(step)
    with record_launches() as eager:
        workload.step()
    print(f"{len(ours)} launches, against eager's {len(eager)}")
    assert len(ours) <= len(eager)


SCRIPT = """
import torch
{first}
{second}
from torch import nn

model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.SiLU(), nn.Softmax(-1)).{move}
x = torch.randn(8, 16).{move}
step = torch.compile(model, backend="ascend", options=dict(strict=True, tune=False))
report = ascend.explain(step, x)
torch.testing.assert_close(step(x), model(x))
print([(kernel.phase, kernel.target, kernel.ops) for kernel in report.kernels])
"""
OURS = "import torch_ascend_backend as ascend; ascend.explain"
TRANSFER = "import torch_npu; from torch_npu.contrib import transfer_to_npu"


@slow
def test_a_cuda_script_gets_the_same_kernels_in_either_import_order(tmp_path):
    def kernels(first, second, move):
        script = tmp_path / "script.py"
        script.write_text(SCRIPT.format(first=first, second=second, move=move))
        done = subprocess.run([sys.executable, script], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()[-1]

    expected = kernels(OURS, "import torch_npu", "npu()")
    assert "triton" in expected and "backward" in expected
    assert kernels(OURS, TRANSFER, "cuda()") == kernels(TRANSFER, OURS, "cuda()") == expected
