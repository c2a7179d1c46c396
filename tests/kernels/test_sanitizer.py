"""Runs generated C under AddressSanitizer, which has to be loaded before Python starts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

RANDOM_PROGRAMS = """
from fuzz import check_seeds
check_seeds(range(5000, 5060))
"""
OVERRUN = """
import torch
from support import compiled
from torch_ascend_backend.kernels.host import target as host

right = host.emit_c
host.emit_c = lambda kernel: right(kernel).replace("high = 17;", "high = 18;")
compiled(lambda x: x.tanh() + 1)(torch.ones(17))
"""


def library(name):
    command = ["gcc", f"-print-file-name={name}"]
    path = shutil.which("gcc") and subprocess.check_output(command, text=True).strip()
    if not path or not Path(path).is_absolute():
        pytest.skip(f"needs gcc and its {name}")
    return path


def sanitized(script, cache):
    environment = os.environ | {
        "CC": "gcc -fsanitize=address",
        # The sanitizer wraps C++'s `throw`, which it must find as it starts.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "PYTHONPATH": str(Path(__file__).parents[1] / "support"),
        "TORCH_ASCEND_CACHE_DIR": str(cache),
    }
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_random_programs_stay_inside_their_buffers(tmp_path):
    result = sanitized(RANDOM_PROGRAMS, tmp_path)
    assert result.returncode == 0, result.stderr[-4000:]


def test_an_overrun_of_one_element_is_caught(tmp_path):
    result = sanitized(OVERRUN, tmp_path)
    assert result.returncode != 0
    assert "heap-buffer-overflow" in result.stderr, result.stderr[-4000:]
