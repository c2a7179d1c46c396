"""The cache's size limit."""

# ruff: noqa: F811  (a fixture is imported, and then named as an argument)

import os
import time

import pytest
from failure_support import cache_folder  # noqa: F401

from torch_ascend_backend._common import cache, eviction

PAYLOAD = bytes(100_000)


@pytest.fixture(autouse=True)
def one_megabyte(monkeypatch):
    monkeypatch.setenv("TORCH_ASCEND_CACHE_LIMIT_MB", "1")


def write(number, kind="graphs"):
    """An entry that was last used long ago: the lower its number, the longer."""
    path = cache.write(kind, cache.key_of(number), PAYLOAD)
    os.utime(path, (number, number))
    return path


def kept(numbers, kind="graphs"):
    return [n for n in numbers if (cache.cache_root() / kind / cache.key_of(n)).exists()]


def test_it_never_passes_its_limit_and_keeps_the_newest(cache_folder):
    for number in range(40):
        write(number, kind=("graphs", "c")[number % 2])
        files = [path for path in cache_folder.rglob("*") if path.is_file()]
        assert sum(path.stat().st_size for path in files) <= 1 << 20
    left = sorted(kept(range(40)) + kept(range(40), "c"))
    assert len(left) >= 8 and left == list(range(40 - len(left), 40))


@pytest.mark.parametrize("use", [cache.read, cache.find])
def test_to_use_an_entry_keeps_it(use):
    for number in range(8):
        write(number)
    assert use("graphs", cache.key_of(0))
    an_hour_ago = time.time() - 3600
    used = cache.cache_root() / "graphs" / cache.key_of(0)
    assert used.stat().st_mtime > an_hour_ago
    os.utime(used, (an_hour_ago, an_hour_ago))
    for number in range(8, 14):
        write(number)
    assert kept(range(4)) == [0]


def test_what_was_just_found_can_still_be_loaded():
    paths = [cache.write("c", cache.key_of(number), PAYLOAD) for number in range(20)]
    assert all(path.exists() for path in paths)


def test_a_new_process_applies_a_lower_limit(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("TORCH_ASCEND_CACHE_LIMIT_MB")
        for number in range(30):
            write(number)
    assert len(kept(range(30))) == 30
    monkeypatch.setattr(eviction, "_headroom_left", {})
    write(30)
    assert kept(range(31)) == list(range(22, 31))


def test_only_entries_are_dropped(cache_folder):
    write(0)
    key = cache.key_of("other")
    names = f"simulator/{key}", f"mismatches/{key}", f"bugs/{key}.txt", "graphs/notes.txt"
    others = [cache_folder / name for name in names]
    for path in others:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(bytes(2 << 20))
        os.utime(path, (0, 0))
    for number in range(1, 20):
        write(number)
    assert all(path.exists() for path in others)
    assert 8 <= len(kept(range(20))) < 20


@pytest.mark.parametrize("limit", ["10G", "-1", "0"])
def test_a_limit_that_cannot_be_read_drops_nothing(limit, monkeypatch):
    monkeypatch.setenv("TORCH_ASCEND_CACHE_LIMIT_MB", limit)
    with pytest.warns(UserWarning, match="whole number of megabytes") as caught:
        for number in range(20):
            write(number)
    assert len(caught) == 1 and len(kept(range(20))) == 20
