"""The installed package works from outside the checkout, and brings nothing else with it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from install_support import install, needs_repository

pytestmark = needs_repository
PROGRAM = """
import sys, torch
x = torch.randn(5)
fused = torch.compile(lambda x: x.exp() + 1, backend="ascend", options={"strict": True})
torch.testing.assert_close(fused(x), x.exp() + 1)
import torch_ascend_backend as ascend
assert len(ascend.explain(fused, x).kernels) == 1
assert "torch_npu" not in sys.modules
print(sys.modules["torch_ascend_backend.kernels.host.target"].__file__)
"""


@pytest.mark.parametrize("route", [pytest.param("wheel", marks=pytest.mark.slow), "zip"])
def test_an_install_compiles(route, tmp_path):
    site = install(route, tmp_path)
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "torch_ascend_backend",
    }
    environment = {**os.environ, "PYTHONPATH": str(site)}
    used = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment)
    assert Path(used.decode().strip()).is_relative_to(site)
