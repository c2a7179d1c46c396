"""The overlay that keeps `compare` and `simulate --no-values` from changing the user's files."""

import os
import platform
import re
import shutil
import signal
import stat
import sys
import tempfile
from pathlib import Path

import pytest

from torch_ascend_backend import cli
from torch_ascend_backend._common.cache import cache_root
from torch_ascend_backend.cli import sandbox
from torch_ascend_backend.cli.sandbox import linux, redirection
from torch_ascend_backend.simulator import installation

pytestmark = pytest.mark.skipif(not linux.is_supported(), reason="needs Linux")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "project"
    for name in ("a", "b", "run/a", "run/c", "run/deep/b"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"precious {name}\n")
    (folder / "c").symlink_to("run")
    (folder / "run" / "b").symlink_to("../a")
    monkeypatch.chdir(folder)
    return folder


def snapshot(folder):
    def state(path):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        return content, status.st_mode, status.st_nlink, status.st_mtime_ns, status.st_ctime_ns

    return {path: state(path) for path in [folder, *folder.rglob("*")]}


def output_of(command, run=sandbox.run, **settings):
    with tempfile.TemporaryFile("w+") as output:
        status = run(sandbox.Job(command, os.environ, output.fileno(), **settings))
        output.seek(0)
        text = output.read()
    assert status == 0, text
    return text


def python(code):
    return [sys.executable, "-S", "-c", code]


RANDOM_OPERATIONS = """
import os, random, shutil, sys
random.seed(sys.argv[1])

def path():
    names = ["a", "b", "c", "run", "run", "deep"]
    return "/".join(random.choices(names, k=random.choice([1, 1, 2, 3])))

def write(mode):
    with open(path(), mode) as file:
        file.write(str(random.random()))

def move(how):
    old, new = path(), path()
    if not os.path.islink(old) and not os.path.isdir(old):
        how(old, new)
    elif how is os.rename and "/" not in old + new:  # So that no link comes to lead outside.
        how(old, new)

def through_descriptor():
    descriptor = os.open(path(), os.O_RDONLY | os.O_DIRECTORY)
    os.close(os.open("a", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, dir_fd=descriptor))

operations = [
    lambda: write("w"), lambda: write("a"), lambda: write("r+"), lambda: write("x"),
    lambda: os.mkdir(path()), lambda: os.rmdir(path()), lambda: os.unlink(path()),
    lambda: move(os.rename), lambda: move(os.rename), lambda: move(shutil.copy2),
    lambda: os.symlink(path(), path()), lambda: os.truncate(path(), 3),
    lambda: random.random() < 0.2 and shutil.rmtree(path()), through_descriptor,
    lambda: open(path()).read(), lambda: sorted(os.listdir(path())),
    lambda: os.path.relpath(os.path.realpath(path())),
]
for _ in range(150):
    try:
        print(random.choice(operations)())
    except OSError:
        print("refused")
for parent, folders, files in sorted(os.walk(".")):
    print(parent, sorted(folders))
    for name in sorted(files):
        name = os.path.join(parent, name)
        print(name, os.readlink(name) if os.path.islink(name) else open(name).read())
"""


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 60))]
)
def test_a_command_sees_what_it_would_have_seen_and_changes_nothing(seed, folder):
    command = [*python(RANDOM_OPERATIONS), str(seed)]
    before = snapshot(folder)
    in_overlay = output_of(command)
    assert snapshot(folder) == before
    assert in_overlay == output_of(command, sandbox.run_unprotected)
    assert snapshot(folder) != before


OTHER_ROUTES = """
import ctypes, mmap, os, socket, sqlite3, subprocess, sys
with open("a", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
    mapped[:8] = b"mangled!"
assert open("run/b").read() == "mangled! a\\n"
os.link("b", "linked")
open("linked", "a").write("more")
assert open("b").read() == "precious b\\nmore"
reading = os.open("run/c", os.O_RDONLY)
os.fchmod(reading, 0)
os.utime(reading, (0, 0))
open(f"/proc/self/fd/{reading}", "w").close()
os.chmod("run/a", 0o700)
os.chmod("run", 0o700)
os.utime("run/deep/b", (0, 0))
assert ctypes.CDLL(None).syscall(int(sys.argv[1]), -100, b"run/deep/b", -100, b"raw") == 0
assert open("raw").read() == "precious run/deep/b\\n"
sqlite3.connect("log.db").execute("create table losses (x)")

project = os.getcwd()
os.makedirs("outputs/today")
os.chdir("outputs/today")
assert os.getcwd() == project + "/outputs/today"
server = socket.socket(socket.AF_UNIX)
server.bind("../../server")
server.listen()
socket.socket(socket.AF_UNIX).connect(project + "/server")
open("clean.sh", "w").write("#!/bin/sh\\nrm -r ../../run ../../b && ls ../..")
os.chmod("clean.sh", 0o755)
subprocess.run("./clean.sh", check=True)
"""


def test_native_code_and_children_change_nothing_by_any_route(folder):
    before = snapshot(folder)
    renameat = linux.NUMBERS["renameat"][platform.machine() == "aarch64"]
    listed = output_of([*python(OTHER_ROUTES), str(renameat)]).split()
    assert listed == ["a", "c", "linked", "log.db", "outputs", "raw", "server"]
    assert snapshot(folder) == before


def test_only_the_cache_downloads_and_what_was_asked_for_are_kept(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    model = "../hub/models--tiny"
    script = f"""
        echo kernel > {cache_root()}/entry; mv a {cache_root()}/moved; echo 1 > run/c; rm run/a
        mkdir -p {model}/blobs {model}/snapshots/1; echo weights > {model}/blobs/f00
        ln -s ../../blobs/f00 {model}/snapshots/1/real; echo 1 > {model}/snapshots/1/made-up
        echo 2 > result; mkdir out; echo 3 > out/weights; echo 4 > b
    """
    kept = sandbox.Kept([folder / "run"], files=[folder / "result", folder / "out"])
    assert sandbox.run(sandbox.Job(["/bin/sh", "-ec", script], os.environ), kept=kept) == 0
    assert (cache_root() / "moved").read_text() == (folder / "a").read_text() == "precious a\n"
    assert os.listdir(f"{model}/snapshots/1") == ["real"]
    assert Path(f"{model}/snapshots/1/real").read_text() == "weights\n"
    assert sorted(os.listdir()) == ["a", "b", "c", "result", "run"]
    found = [(folder / name).read_text() for name in ("run/c", "run/a", "result", "b")]
    assert found == ["1\n", "precious run/a\n", "2\n", "precious b\n"]


def test_zeros_take_no_room(folder):
    code = """
import os
content = b"header" + bytes(16 << 20) + b"end"
open("weights", "wb").write(content)
assert open("weights", "rb").read() == content
print(os.stat("weights").st_blocks * 512)
"""
    assert int(output_of(python(code), writes_zeros=True)) < 2 << 20


def test_a_signal_gives_a_shells_status_and_no_process_is_left(folder):
    script = "sleep 600 & echo $! > sleeper; kill -TERM $$"
    job = sandbox.Job(["/bin/sh", "-c", script], os.environ)
    assert sandbox.run(job, kept=sandbox.Kept([folder / "sleeper"])) == 128 + signal.SIGTERM
    status = Path("/proc", (folder / "sleeper").read_text().strip(), "status")
    assert not status.exists() or "zombie" in status.read_text()


def refuse_tracing(monkeypatch):
    def seize(_):
        raise PermissionError(1, "Operation not permitted")

    monkeypatch.setattr(linux, "seize", seize)


def miss_removals(monkeypatch):
    for name in ("unlink", "unlinkat"):
        monkeypatch.delitem(redirection.HANDLERS, name)


@pytest.mark.parametrize("spoil", [refuse_tracing, miss_removals])
def test_nothing_runs_where_the_files_cannot_be_protected(spoil, folder, monkeypatch):
    spoil(monkeypatch)
    with pytest.raises(sandbox.SandboxError, match=r"cannot promise.*--unprotected"):
        sandbox.run(sandbox.Job([shutil.which("touch"), "ran"], os.environ))
    assert not (folder / "ran").exists()


@pytest.mark.skipif(not installation.is_set_up(), reason="needs `simulate --setup`")
def test_simulate_without_values_gives_back_only_a_temporary_file_that_was_named(
    folder, tmp_path, capsys
):
    before = snapshot(folder)
    named = [tmp_path / "result", folder / "scores", folder / "a"]
    assert cli.main(["simulate", "--no-values", "touch", *map(str, named)]) == 0
    assert snapshot(folder) == before and named[0].exists()
    assert f"--keep PATH: {folder}/a, {folder}/scores\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("column", "header"),
    [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")],
    ids=["x86-64", "aarch64"],
)
def test_the_numbers_of_system_calls_are_those_of_the_kernels_headers(column, header):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip(f"needs {path}")
    defined = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text()))
    defined.setdefault("newfstatat", defined.get("fstatat"))
    ours = {name: numbers[column] for name, numbers in linux.NUMBERS.items()}
    assert ours == {name: int(defined[name]) if name in defined else None for name in ours}
