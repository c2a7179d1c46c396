"""The `ascend-backend` command, its setup, and Huawei's compiler behind `--check`."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from torch_ascend_backend import cli
from torch_ascend_backend.cli import doctor
from torch_ascend_backend.simulator import installation, record_launches, session
from torch_ascend_backend.simulator.compiler import huawei_compiler
from torch_ascend_backend.simulator.compiler.huawei_compiler import Request, compile_kernels
from torch_ascend_backend.simulator.errors import SimulatorError

# Found now, before any fixture moves the cache.
SIMULATOR = installation.folder()
needs_setup = pytest.mark.skipif(
    not installation.is_set_up(), reason="run `ascend-backend simulate --setup` first"
)
needs_compiler = pytest.mark.skipif(
    not (installation.is_set_up() and installation.has_compiler()),
    reason="needs `simulate --setup` on Python 3.10 or 3.11",
)
outside_simulator = pytest.mark.skipif(session.is_simulated(), reason="under the simulator")

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    for tile in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        i = tile * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i, mask=i < n) * 2, mask=i < n)
"""
BAD_FLAGS = ("--soc 910B", "--cann 7.0", "--interpret --final-ir", "--devices 0")
SIGNATURE = {"x": "*fp32", "out": "*fp32", "n": "i32"}


def request(block=1024, soc="Ascend910B2", source=SOURCE):
    return Request("scale", source, SIGNATURE, {"BLOCK": block}, soc)


@pytest.fixture
def set_up(monkeypatch):
    monkeypatch.setattr(installation, "folder", lambda: SIMULATOR)


@pytest.fixture
def not_set_up(monkeypatch, tmp_path):
    monkeypatch.setattr(installation, "folder", lambda: tmp_path / "simulator")
    return tmp_path / "simulator"


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text(text)
        return str(tmp_path / "script.py")

    return write


def test_the_command_imports_no_torch():
    code = "import sys; from torch_ascend_backend import cli; cli._parser()\n"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    "arguments", [[], ["simulate"], *(["simulate", *flags.split(), "a.py"] for flags in BAD_FLAGS)]
)
def test_bad_usage(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert "usage:" in capsys.readouterr().err


def test_simulate_asks_for_setup(not_set_up, capsys):
    assert cli.main(["simulate", "train.py"]) == 1
    assert "simulate --setup" in capsys.readouterr().err


@outside_simulator
def test_record_launches_needs_the_simulator():
    with pytest.raises(SimulatorError, match="ascend-backend simulate"), record_launches():
        pass


def test_setup_obeys_pips_settings_and_leaves_nothing_when_it_fails(not_set_up, monkeypatch, capfd):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(not_set_up.parent))
    assert cli.main(["simulate", "--setup"]) == 1
    assert "pip could not install torch-npu" in capfd.readouterr().err
    assert os.listdir(not_set_up) == ["lock"]


def test_concurrent_setups_make_a_part_once_and_clear_a_killed_ones_remains(tmp_path):
    (tmp_path / "partial-killed").mkdir()
    together, made = threading.Barrier(4), []

    def make(staging):
        made.append(staging)
        (staging / "whole").touch()

    def set_up(_):
        together.wait()
        installation.make_once(tmp_path / "part", make)
        return os.listdir(tmp_path / "part")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(set_up, range(4))) == [["whole"]] * 4
    assert len(made) == 1 and sorted(os.listdir(tmp_path)) == ["lock", "part"]


@needs_setup
@pytest.mark.parametrize("as_module", [False, True])
def test_script_gets_its_arguments_and_gives_its_status(
    as_module, set_up, script, tmp_path, monkeypatch, capfd
):
    path = script("import sys; print(__name__, *sys.argv); sys.exit(7)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    program = ["-m", "script"] if as_module else [path]
    assert cli.main(["simulate", *program, "--check", "-m", "a b"]) == 7
    assert capfd.readouterr().out == f"__main__ {path} --check -m a b\n"


@needs_setup
def test_a_program_on_the_path_and_its_children_see_the_visible_devices(set_up, script, capfd):
    count = "import ctypes; n = ctypes.c_int(); runtime = ctypes.CDLL('libascendcl.so')\n"
    path = script(count + "runtime.aclrtGetDeviceCount(ctypes.byref(n)); print(n.value)")
    lists = ["2,3,7", "1,8,2", "3,1", "''"]
    lines = ['"$0" "$1"', *(f'ASCEND_RT_VISIBLE_DEVICES={ids} "$0" "$1"' for ids in lists)]
    command = ["sh", "-c", ";".join(lines), sys.executable, path]
    assert cli.main(["simulate", "--devices", "8", *command]) == 0
    assert capfd.readouterr().out.split() == ["8", "3", "1", "1", "0"]


@needs_setup
def test_unchanged_npu_script_on_a_chosen_chip(set_up, script, monkeypatch, capfd):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "1")
    path = script("import torch; print(torch.npu.get_device_name(), torch.ones(2).to('npu') + 1)")
    assert cli.main(["simulate", "--soc", "Ascend910_9392", path]) == 0
    assert capfd.readouterr().out == "Ascend910_9392 tensor([2., 2.], device='npu:0')\n"


@needs_compiler
@pytest.mark.parametrize(
    ("blocks", "status", "expected"),
    [
        ([], 1, "No kernel was generated"),
        ([1024, 1024], 0, "1 of 1 kernels compile for Ascend910B2"),
        ([1024, 1 << 17], 1, "ub overflow"),
    ],
)
def test_check(blocks, status, expected, set_up, script, capfd):
    path = script(
        "from torch_ascend_backend.simulator.compiler.check import note_kernel\n"
        "from types import SimpleNamespace\n"
        f"given = dict(name='scale', source={SOURCE!r}, signature={SIGNATURE}, grid=0)\n"
        f"for block in {blocks}:\n"
        "    note_kernel(SimpleNamespace(**given, constants=dict(BLOCK=block)), (), 0)"
    )
    assert cli.main(["simulate", "--check", path]) == status
    assert expected in capfd.readouterr().out


@needs_compiler
def test_verdicts_and_their_cache(set_up, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    requests = [
        *(request(soc=soc) for soc in ("Ascend910B2", "Ascend910_9392", "Ascend950PR_9589")),
        request(block=1 << 15),
        request(source=SOURCE.replace("x + i,", "x + i // 96,")),
        request(source=SOURCE.replace("tl.load", "tl.lode")),
    ]
    verdicts = *good, tight, divided, misspelt = compile_kernels(requests)
    for verdict in good:
        assert verdict.compiled and verdict.double_buffered and not verdict.scalar_loop
        assert 4096 <= verdict.ub_bytes < 65536
    assert tight.compiled and not tight.double_buffered
    assert divided.compiled and divided.scalar_loop
    assert not misspelt.compiled and "lode" in misspelt.message
    monkeypatch.delattr(huawei_compiler, "_run_worker")
    assert compile_kernels(requests) == verdicts


@needs_compiler
def test_a_kernel_that_hangs_or_kills_the_worker_spares_the_rest(set_up):
    signalled = "import signal; signal.raise_signal(signal.{})"
    requests = [request(source=signalled.format(name)) for name in ("SIGALRM", "SIGKILL")]
    hung, killed, sound = compile_kernels([*requests, request(block=512)])
    assert "no answer" in hung.message and "signal 9" in killed.message
    assert (hung.compiled, killed.compiled, sound.compiled) == (False, False, True)


@needs_setup
@outside_simulator
def test_doctor_when_import_torch_fails_for_want_of_cann(set_up, monkeypatch, capsys):
    if "ASCEND_HOME_PATH" in os.environ:
        pytest.skip("this machine has CANN")
    monkeypatch.syspath_prepend(installation.torch_npu_site())
    monkeypatch.setenv("PYTHONPATH", str(installation.torch_npu_site()), prepend=os.pathsep)
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    monkeypatch.setattr(doctor, "_KERNEL_PROBE", "import torch; answer = {'kernels': 1}")
    assert cli.main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert "ERROR CANN          torch_npu cannot load libhccl.so" in printed
    assert "set_env.sh" in printed and "1 to fix" in printed


@needs_compiler
@pytest.mark.parametrize(
    ("flags", "complaint"),
    [(["--cann", "8.5"], "does not support the 950"), (["--final-ir"], "910B")],
)
def test_what_cannot_simulate_a_950_says_so(flags, complaint, set_up, capsys):
    if not installation.is_set_up("8.5"):
        pytest.skip("needs `simulate --setup --cann 8.5`")
    assert cli.main(["simulate", "--soc", "Ascend950PR_9589", *flags, "a.py"]) == 1
    assert complaint in capsys.readouterr().err
