"""The table of stacks, and what the docs, `doctor` and the simulator make of it."""

from pathlib import Path

import pytest

from torch_ascend_backend import cli
from torch_ascend_backend.cli import doctor
from torch_ascend_backend.kernels.ascend import stacks
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.simulator import installation, session


def test_the_manual_has_the_table():
    manual = (Path(__file__).parents[2] / "docs" / "ascend.md").read_text()
    for stack in stacks.STACKS:
        cells = stack.cann, ", ".join(stack.torch_npu), stack.triton, stack.compiler
        assert f"| {' | '.join(cell or 'not known' for cell in cells)} |" in manual


@pytest.mark.parametrize(
    ("name", "cores"),
    [
        ("Ascend910_9363", 40),
        ("Ascend950PR_950z", 8),
        ("Ascend950DT_950x", 16),
        ("Ascend950PR_957bx", 56),
        ("Ascend950DT_9582x", 64),
        ("Ascend910_9589", 64),
        ("Ascend950DT_95A1", 72),
        ("Ascend950DT_9501", None),
        ("Ascend950PR_958", None),
        ("Ascend910B", None),
    ],
)
def test_chips(name, cores):
    chip = find_chip(name)
    assert (chip and chip.cores) == cores
    assert not chip or chip.is_950 == ("_95" in name)


CANN_8 = {"torch": "2.7.1+cpu", "torch-npu": "2.7.1.post2", "triton-ascend": "3.2.0"}
CANN_9 = {"cann": "9.0.0", "torch-npu": "2.7.1.post4", "triton-ascend": "3.2.1", "triton": "3.2.0"}
CANN_9_1 = {"cann": "9.1.0", "triton-ascend": "3.2.2"}
CANN_9_2 = {"cann": "9.2.0", "triton-ascend": "3.6.0"}
NO_TRITON = {"triton-ascend": None, "triton": None}


@pytest.mark.parametrize(
    ("machine", "status", "said"),
    [
        ({}, 0, "are a matched set"),
        (CANN_9, 0, "are a matched set"),
        ({"cann": ""}, 0, "are a matched set"),
        ({"torch": "2.6.0", "torch-npu": "2.6.0"}, 1, "pip install 'torch==2.14.*'"),
        ({"torch": "2.9.0"}, 1, "pip install 'torch-npu==2.9.0'"),
        (CANN_9 | {"torch": "2.9.0"}, 1, "pip install 'torch-npu==2.9.0.post2'"),
        ({"torch": "2.13.0"}, 1, "pip install 'torch==2.9.0' 'torch-npu==2.9.0'"),
        (CANN_9_1 | {"torch-npu": "2.7.1.post10"}, 0, "are a matched set"),
        (CANN_9_1 | {"torch": "2.11.0", "torch-npu": "2.11.0.post2"}, 0, "are a matched set"),
        (CANN_9_1 | {"torch-npu": "2.7.1.post11"}, 0, "CANN 9.1 goes with"),
        (CANN_9_2 | {"torch": "2.14.1", "torch-npu": "2.14.0"}, 0, "are a matched set"),
        (NO_TRITON, 1, "-> pip install triton-ascend==3.2.0 pybind11"),
        (CANN_9 | NO_TRITON, 1, "-> pip install triton-ascend==3.2.1 pybind11 (after 3.2.0"),
        ({"cann": "9.1.T2"} | NO_TRITON, 1, "-> pip install triton-ascend==3.2.2 pybind11"),
        ({"cann": "9.2.0"} | NO_TRITON, 1, "-> pip install triton-ascend==3.6.0 pybind11"),
        ({"cann": "9.0.0"}, 0, "CANN 9.0 goes with triton-ascend 3.2.1 and torch_npu 2.7.1.post4"),
        ({"cann": "8.3.RC2"}, 0, "not known to match. These go together: triton-ascend 3.2.0"),
        ({"triton": "3.5.0"}, 1, "pip uninstall triton triton-ascend"),
        ({"pybind11": None}, 1, "-> pip install pybind11"),
        ({"soc": "Ascend950PR_9589"}, 1, "use CANN 9.0"),
        ({"soc": "Ascend910_9363"}, 1, "does not know Ascend910_9363"),
    ],
)
def test_doctor_names_the_remedy(machine, status, said, monkeypatch, capsys):
    facts = CANN_8 | {"count": 8, "soc": "Ascend910B3", "cann": "8.5.0", "pybind11": "3"} | machine
    monkeypatch.setenv("ASCEND_HOME_PATH", "/opt/cann")
    monkeypatch.setattr(session, "is_simulated", lambda: False)
    monkeypatch.setattr(stacks, "installed", facts.get)
    monkeypatch.setattr(doctor, "_location", lambda _: "site-packages")
    monkeypatch.setattr(doctor, "_banner", lambda _: "gcc 12")
    monkeypatch.setattr(doctor, "_probe", lambda *_: facts | {"kernels": 1})
    assert cli.main(["doctor"]) == status
    assert said in capsys.readouterr().out


@pytest.mark.parametrize(
    ("cann", "torch", "has_own_triton", "said"),
    [
        ("8.5", "2.7.1", True, "1.0.0, triton-ascend 3.2.0, torch_npu 2.7.1.post2. A matched set."),
        ("9.0", "2.9.0+cpu", True, "1.1.0, triton-ascend 3.2.1, torch_npu 2.9.0.post2. A matched"),
        ("9.0", "2.9.0", False, "3.2.0, torch_npu 2.9.0.post2. Mixed, because its triton-ascend"),
        ("9.1", "2.13.0", True, "2.13.0. Mixed, because it has no torch_npu for torch 2.13.0."),
        ("9.1", "2.14.1+cu130", True, "torch_npu 2.14.0. Mixed"),
    ],
)
def test_the_simulator_says_what_it_mixes(cann, torch, has_own_triton, said, monkeypatch, tmp_path):
    monkeypatch.setattr(installation, "folder", lambda: tmp_path)
    monkeypatch.setattr(installation, "_COMMON_TRITON_HAS_WHEEL", True)
    monkeypatch.setattr(stacks, "installed", {"torch": torch}.get)
    if has_own_triton:
        (tmp_path / f"triton-ascend-{stacks.find_stack(cann).triton}").mkdir()
    assert said in installation.describe(cann)
