"""The host's free memory, which bounds both verification and `activation_memory` on the CPU."""

import pytest

from torch_ascend_backend._common import host_memory

VERSION_1 = {
    "memory/memory.limit_in_bytes": "4000\n",
    "memory/memory.stat": "rss 1\ntotal_cache 2900\ntotal_rss 1000\ntotal_shmem 200\n",
}
VERSION_2 = {"memory.max": "4000\n", "memory.stat": "anon 1000\nfile 2900\nshmem 200\n"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (VERSION_1, 2800),
        (VERSION_2, 2800),
        (VERSION_2 | {"memory.max": "max\n"}, 10240),
        (VERSION_2 | {"memory.max": "99999\n"}, 10240),
        ({"memory.max": "4000\n"}, 4000),
        ({}, 10240),
    ],
)
def test_cached_files_are_free_and_shared_memory_is_not(files, expected, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    (tmp_path / "meminfo").write_text("MemTotal:  20 kB\nMemAvailable:  10 kB\nHugePages_Free: 0\n")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host_memory, "_MEMINFO", tmp_path / "meminfo")
    monkeypatch.setattr(host_memory, "_CGROUP", tmp_path)
    assert host_memory.available_bytes() == expected
