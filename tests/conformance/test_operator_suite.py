"""A fixed sample of PyTorch's operator suite, and the runner that takes all of it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from operator_cases import Case, run_case

from torch_ascend_backend.kernels.ir import ops

SAMPLE = {
    "float32": "add addcmul cat clamp lerp logsumexp max.reduction_with_dim native_batch_norm "
    "nn.functional.cross_entropy nn.functional.group_norm nn.functional.layer_norm "
    "nn.functional.pad.constant pow repeat slice_scatter std_mean tril where",
    "bfloat16": "amax div.no_rounding_mode log_softmax mul nn.functional.gelu "
    "nn.functional.huber_loss nn.functional.rms_norm nn.functional.softplus sum",
    "int64": "argmin bitwise_xor floor_divide masked_fill remainder sigmoid",
}
PAIRS = [(name, dtype) for dtype, names in SAMPLE.items() for name in names.split()]
# A dynamic channel count is not known to divide into groups, so group norm may then stay in eager.
CASES = [Case(*pair, n % 3 == 0 and "group_norm" not in pair[0]) for n, pair in enumerate(PAIRS)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_agrees_with_eager(case):
    outcome = run_case(case, 2)
    assert outcome["status"] == "agrees", "\n".join(outcome["details"])
    assert outcome["kernels"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_wrong_kernel_is_noticed(monkeypatch, dtype):
    monkeypatch.setitem(ops.OPS, "tanh", ops.Op("1.04f * tanh_f({0})", None))
    assert run_case(Case("tanh", dtype, False), 1)["status"] == "failed"


@pytest.mark.slow
def test_the_runner_survives_a_crash_and_resumes(tmp_path):
    results, header = tmp_path / "results.jsonl", tmp_path / "crash.h"
    header.write_text("#define __builtin_floorf(x) (__builtin_trap(), x)\n")

    def run(*options, **environment):
        command = [sys.executable, Path(__file__).with_name("run.py"), "--results", results]
        command += ["^(floor|neg)-float32-static", "--samples", "1", *options]
        status = subprocess.run(command, env=os.environ | environment).returncode
        rows = map(json.loads, results.read_text().splitlines())
        return status, [(row["case"].partition("-")[0], row["status"]) for row in rows]

    crashed = [("floor", "failed"), ("neg", "agrees")]
    assert run(CC=f"gcc -include {header}") == (1, crashed)
    assert run("--resume", "-j", "2") == (0, [*crashed, ("floor", "agrees")])
