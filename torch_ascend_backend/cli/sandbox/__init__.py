"""Runs a command so that it leaves every file as it was, whatever it writes, renames or removes.

The command sees its own changes, which go to a copy-on-write overlay and are then thrown away. They
are caught at its system calls, so native code and child processes are covered. Mounting an overlay
would be simpler, but containers and older kernels do not let an ordinary user do it, and a
preloaded library would miss programs that make their own calls, as Rust's and Go's do.

This guards against accidents. It is no defence against a command that means to get out.
"""

import contextlib
import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._common import children
from ..._common.cache import cache_root
from . import keeping, linux
from .keeping import Kept
from .overlay import SHARED_MEMORY, Overlay
from .tracer import Job, Tracer

__all__ = ["Job", "Kept", "SandboxError", "run", "run_unprotected"]

_INSIDE = "_TORCH_ASCEND_SANDBOXED"
_NAMED = 3
_PROBE = """
echo new > changed && mv moved renamed && rm removed && mkdir made && cd made &&
read line < ../changed && [ "$line" = new ] && [ -s ../renamed ] && [ ! -e ../removed ]
"""


class SandboxError(OSError):
    """The user's files cannot be protected here."""


def run(job: Job, writable: Sequence[Path] = (), kept: Kept | None = None) -> int:
    """Run a job to its end, and give its exit status.

    The backend's cache and the `writable` folders really change. What is `kept` is put in place
    afterwards, and so are the models that the job downloaded.
    """
    if _INSIDE in os.environ:  # A process has only one tracer, and that one protects the files.
        return run_unprotected(job)
    _require_that_it_works()
    job = dataclasses.replace(job, environment={**job.environment, _INSIDE: "1"})
    # The working folder is the user's, even if the cache has been put around it.
    cache = [] if Path.cwd().is_relative_to(cache_root()) else [cache_root()]
    with _overlay([*cache, *writable]) as overlay:
        status = Tracer(job, overlay).run()
        keeping.keep(overlay, kept or Kept(), job.environment)
        if job.output is None:
            _say_what_is_lost(overlay)
    return status


def _say_what_is_lost(overlay: Overlay) -> None:
    lost = sorted(path for path in overlay.written_files() if "/__pycache__/" not in path)
    if lost:
        more = f" and {len(lost) - _NAMED} more" if len(lost) > _NAMED else ""
        named = ", ".join(lost[:_NAMED]) + more
        print(f"ascend-backend: not written, without --keep PATH: {named}", file=sys.stderr)


def run_unprotected(job: Job) -> int:
    if job.output is None:
        return children.run(job.command, job.environment)
    streams = {"stdin": subprocess.DEVNULL, "stdout": job.output, "stderr": job.output}
    return children.run(job.command, job.environment, **streams)


@contextlib.contextmanager
def _overlay(writable: Sequence[Path]) -> Iterator[Overlay]:
    with contextlib.ExitStack() as folders:

        def scratch(parent: str | None) -> str:
            # A short name, since a socket's whole path may have only 107 bytes.
            folder = tempfile.TemporaryDirectory(prefix="ascend", dir=parent)
            return os.path.realpath(folders.enter_context(folder))

        in_memory = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else None
        yield Overlay(scratch(None), scratch(in_memory), [*map(os.path.realpath, writable)])


def _require_that_it_works() -> None:
    """Tried on files of our own, since kernels, containers and debuggers all have a say."""
    reason = _probe() if linux.is_supported() else "that needs Linux on x86-64 or aarch64"
    if reason:
        remedy = "Allow ptrace, or give --unprotected to run with no such promise"
        raise SandboxError(f"cannot promise to leave your files as they were: {reason}. {remedy}")


def _probe() -> str | None:
    """What went wrong, if anything did."""
    before = dict.fromkeys(("changed", "moved", "removed"), "old")
    with tempfile.TemporaryDirectory() as folder, _overlay([]) as overlay:
        for name, text in before.items():
            Path(folder, name).write_text(text)
        job = Job(["/bin/sh", "-c", f'cd "$0" && {_PROBE}', folder], {"PATH": os.defpath})
        try:
            status = Tracer(job, overlay).run()
        except OSError as failure:
            return f"this system does not let a command be traced ({failure.strerror})"
        after = {path.name: path.is_file() and path.read_text() for path in Path(folder).iterdir()}
    return "a trial of the protection failed" if status or after != before else None
