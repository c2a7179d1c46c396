"""Failures of the cache and of the C compiler. The processes started here import no torch."""

# ruff: noqa: F811  (a fixture is imported, and then named as an argument)

import ctypes
import errno
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from failure_support import cache_folder, wrapped_compiler  # noqa: F401

from torch_ascend_backend._common import cache
from torch_ascend_backend.kernels.host import c_compiler
from torch_ascend_backend.kernels.target import BuildError

UNUSABLE = "the cache folder cannot be used"
NOBODY = 65534
PREAMBLE = """
import ctypes, os, signal, sys
from torch_ascend_backend.kernels.host.c_compiler import find_compiler

def answer(n):
    return ctypes.CDLL(str(find_compiler().library("int answer(void) { return %d; }" % n))).answer()
"""


def library(number):
    return c_compiler.find_compiler().library(f"int answer(void) {{ return {number}; }}")


def answer(number):
    return ctypes.CDLL(str(library(number))).answer()


def start(script):
    command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(script)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_eight_processes_fill_one_cache_at_once(cache_folder):
    script = "print(flush=True); sys.stdin.read(); print([answer(n) for n in range(3)])"
    processes = [start(script) for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.close()  # The starting signal.
    for process in processes:
        with process:
            assert (process.stdout.read(), process.stderr.read()) == ("[0, 1, 2]\n", "")
    assert len(files_in(cache_folder / "c")) == 3


def test_a_process_killed_while_writing_leaves_no_entry_and_its_litter_is_cleared(cache_folder):
    writer = start("""
        def die_halfway(descriptor, mode):
            os.write(descriptor, b"\\x7fELF")
            os.kill(os.getpid(), signal.SIGKILL)

        find_compiler().flags()
        os.fdopen = die_halfway
        answer(1)
    """)
    writer.communicate()
    assert writer.returncode == -signal.SIGKILL
    [litter] = files_in(cache_folder / "c")
    assert answer(1) == 1
    assert litter.exists()  # It could still be a live process's.
    os.utime(litter, (0, 0))
    assert answer(2) == 2
    assert not litter.exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[: len(entry) // 2],
        lambda entry: entry[:-1],
        lambda entry: entry[:4200] + bytes([entry[4200] ^ 1]) + entry[4201:],
        lambda entry: library(8).read_bytes(),
    ],
    ids=["empty", "half", "one byte short", "one bit flipped", "another entry"],
)
def test_a_damaged_entry_is_built_again(damage, wrapped_compiler):
    path = library(7)
    path.write_bytes(damage(path.read_bytes()))
    runs = wrapped_compiler.runs()
    assert answer(7) == answer(7) == 7
    assert wrapped_compiler.runs() == runs + 1


def test_damaged_flags_are_not_passed_to_the_compiler(cache_folder):
    flags = c_compiler.find_compiler().flags()
    [entry] = files_in(cache_folder / "flags")
    entry.write_bytes(b"-nonsense " + entry.read_bytes())
    assert c_compiler.find_compiler().flags() == flags


def test_a_cache_deleted_during_a_run_is_made_again(cache_folder):
    library(1)
    shutil.rmtree(cache_folder)
    assert library(1).is_relative_to(cache_folder)
    assert answer(1) == 1


def test_a_read_only_cache_is_still_read_and_new_entries_go_elsewhere(monkeypatch):
    # Not under pytest's folder, which only the user who started the tests may enter.
    with tempfile.TemporaryDirectory() as home:
        if os.geteuid() == 0:
            os.chown(home, NOBODY, NOBODY)
        monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", home)
        monkeypatch.setenv("TMPDIR", home)
        output, errors = start(f"""
            if os.geteuid() == 0:  # File modes do not stop root.
                os.setgid({NOBODY})
                os.setuid({NOBODY})
            old = find_compiler().library("int old;")
            for folder in (old.parent / "partial", old.parent):
                folder.chmod(0o500)
            print(find_compiler().library("int old;") == old, answer(1), answer(2))
        """).communicate()
        assert output == "True 1 2\n", errors
        assert errors.count(UNUSABLE) == 1
        assert sorted(os.listdir(home)) == ["building", "c", "flags"]  # No temporary folder.


def test_a_full_cache_gives_one_warning_and_each_library_is_built_once(
    cache_folder, wrapped_compiler, monkeypatch
):
    def fdopen(descriptor, mode, real=os.fdopen):
        if Path(f"/proc/self/fd/{descriptor}").resolve().is_relative_to(cache_folder):
            os.write(descriptor, b"half")
            os.close(descriptor)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, mode)

    monkeypatch.setattr(os, "fdopen", fdopen)
    with pytest.warns(UserWarning, match="No space left.*TORCH_ASCEND_CACHE_DIR") as warned:
        assert (answer(1), answer(2)) == (1, 2)
        runs = wrapped_compiler.runs()
        assert answer(1) == 1
    assert (len(warned), wrapped_compiler.runs(), files_in(cache_folder)) == (1, runs, [])


def test_a_cache_path_that_is_a_file_is_passed_over(cache_folder):
    cache_folder.write_text("mine")
    with pytest.warns(UserWarning, match=UNUSABLE):
        assert answer(3) == 3
    assert cache_folder.read_text() == "mine"


def test_a_cache_from_which_code_may_not_run_is_passed_over(cache_folder, monkeypatch):
    def statvfs(path):
        return SimpleNamespace(f_flag=os.ST_NOEXEC * path.is_relative_to(cache_folder))

    monkeypatch.setattr(os, "statvfs", statvfs)
    with pytest.warns(UserWarning, match="noexec"):
        assert not library(3).is_relative_to(cache_folder)


def test_everything_that_is_made_is_private_whatever_the_umask(cache_folder, monkeypatch):
    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(cache_folder / "two" / "deep"))
    previous = os.umask(0)
    try:
        assert library(1).is_relative_to(cache_folder)
    finally:
        os.umask(previous)
    assert not any(path.stat().st_mode & 0o077 for path in [cache_folder, *cache_folder.rglob("*")])


def test_the_default_place_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("TORCH_ASCEND_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_root() == tmp_path / "torch-ascend-backend"


def give_away(path, owner=-1, group=-1):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(path, owner, group)


def share_with_a_group(path):
    give_away(path, group=NOBODY)
    path.chmod(0o770)


@pytest.mark.parametrize("levels_up", range(4), ids=["entry", "kind", "cache", "parent"])
@pytest.mark.parametrize(
    "expose",
    [lambda path: path.chmod(0o707), share_with_a_group, lambda path: give_away(path, NOBODY)],
    ids=["anyone writes", "a group writes", "another owner"],
)
def test_nothing_is_taken_from_where_others_can_write(expose, levels_up):
    entry = cache.write("c", "key", b"code")
    assert cache.find("c", "key") == entry
    expose([entry, *entry.parents][levels_up])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f".*{UNUSABLE}")
        assert cache.find("c", "key") is cache.read("c", "key") is None
        assert cache.write("c", "key", b"again") == cache.find("c", "key")


def test_a_shared_parent_is_fine_if_it_is_sticky(cache_folder):
    cache_folder.parent.chmod(0o1777)
    assert cache.cache_root() == cache_folder


@pytest.mark.parametrize(
    "part", ["prelude", "flags", "optional flags", "arguments", "compiler", "cpu"]
)
def test_the_key_covers(part, wrapped_compiler, monkeypatch):
    before = library(1)
    changes = {
        "prelude": ("PRELUDE", c_compiler.PRELUDE + "\n"),
        "flags": ("_REQUIRED", (*c_compiler._REQUIRED, "-O1")),
        "optional flags": ("_OPTIONAL", c_compiler._OPTIONAL[:1]),
        "cpu": ("_cpu_features", lambda: ("another",)),
    }
    c_compiler._find.cache_clear()
    assert library(1) == before
    if part == "arguments":
        monkeypatch.setenv("CC", f"{wrapped_compiler.path} -g")
    elif part == "compiler":
        wrapped_compiler.first_does(": upgraded")
    else:
        monkeypatch.setattr(c_compiler, *changes[part])
    c_compiler._find.cache_clear()
    assert library(1) != before


def test_the_key_covers_a_compiler_behind_a_launcher(wrapped_compiler, monkeypatch):
    monkeypatch.setenv("CC", f"env {wrapped_compiler.path}")
    before = library(1)
    wrapped_compiler.first_does(": upgraded")
    assert library(1) != before


def test_cc_may_be_a_path_with_spaces_and_quotes(wrapped_compiler, monkeypatch):
    path = wrapped_compiler.path
    monkeypatch.setenv("CC", str(path.rename(path.with_name("Li's new cc"))))
    assert answer(5) == 5


def test_flags_that_the_compiler_rejects_are_left_out(wrapped_compiler):
    wrapped_compiler.first_does('case " $* " in *=native*|*" -fopenmp "*) exit 1;; esac')
    assert answer(4) == 4
    flags = c_compiler.find_compiler().flags()
    assert "-fopenmp-simd" in flags
    assert not any("native" in flag for flag in flags)


def test_threads_share_one_search_for_flags(wrapped_compiler):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(4))) == [0, 1, 2, 3]
    at_first = wrapped_compiler.runs()
    wrapped_compiler.first_does(": upgraded")
    c_compiler.find_compiler().flags()
    assert at_first == 4 + (wrapped_compiler.runs() - at_first)


def test_a_compiler_that_writes_nothing_is_an_error_and_nothing_is_cached(
    cache_folder, wrapped_compiler
):
    wrapped_compiler.first_does("exit 0")
    with pytest.raises(BuildError, match="wrote no library"):
        library(1)
    assert not files_in(cache_folder)


def test_a_compiler_that_hangs_is_ended_with_its_children_and_soon_given_up_on(
    wrapped_compiler, tmp_path, monkeypatch
):
    # Reading the pipe to its end returns only once every process that holds it is gone.
    os.mkfifo(pipe := tmp_path / "held")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    wrapped_compiler.first_does(f"(echo child; sleep 100; echo survived) > {pipe} & wait")
    monkeypatch.setattr(c_compiler, "TIMEOUT_SECONDS", 1)
    for number in range(4):
        with pytest.raises(BuildError, match="did not finish in 1 s"):
            library(number)
    os.set_blocking(reader, True)
    with open(reader) as held:
        assert set(held.read().split()) == {"child"}
    assert wrapped_compiler.runs() <= 2
