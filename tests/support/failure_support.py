"""An empty cache for each test, and a C compiler that counts its runs and can be made to fail."""

import functools
import shlex

import pytest

from torch_ascend_backend._common import cache, notices
from torch_ascend_backend.kernels.host import c_compiler


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    """The test starts as a new process would: nothing cached, found or warned of."""
    folder = tmp_path / "parent" / "cache"
    folder.parent.mkdir(mode=0o700)
    monkeypatch.setenv("TORCH_ASCEND_CACHE_DIR", str(folder))
    monkeypatch.setattr(notices, "_given", set())
    for module, name in ((cache, "_temporary"), (c_compiler, "_find")):
        monkeypatch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
    return folder


class WrappedCompiler:
    def __init__(self, folder):
        self._real = shlex.join(c_compiler.find_compiler().command)
        self.path, self._log = folder / "wrapped-cc", folder / "runs"
        self._log.touch()
        self.first_does(":")

    def first_does(self, shell):
        """Run `shell` before each compilation."""
        self.path.write_text(f'#!/bin/sh\necho >> {self._log}\n{shell}\nexec {self._real} "$@"\n')
        self.path.chmod(0o700)
        c_compiler._find.cache_clear()

    def runs(self):
        return self._log.read_text().count("\n")


@pytest.fixture
def wrapped_compiler(cache_folder, tmp_path, monkeypatch):
    compiler = WrappedCompiler(tmp_path)
    monkeypatch.setenv("CC", str(compiler.path))
    return compiler
