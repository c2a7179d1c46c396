"""Starts a user's command, and reaches every Python process that it starts in turn."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

_AFTER_TORCH = "ASCEND_BACKEND_AFTER_TORCH"  # For `startup/sitecustomize.py`, on any machine.
# What a scheduler or a user sends to one process. A terminal's Ctrl-C reaches the child by itself.
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def command_line(command: Sequence[str], is_module: bool = False) -> list[str]:
    """What to execute for a module, a Python script or a program, with its arguments."""
    if is_module:
        return [sys.executable, "-m", *command]
    first, *arguments = command
    if os.path.isfile(first) and (first.endswith(".py") or not os.access(first, os.X_OK)):
        return [sys.executable, *command]
    # This Python's own programs are found even if its environment was never activated.
    program = shutil.which(first) or shutil.which(first, path=os.path.dirname(sys.executable))
    if program is None and os.path.isfile(first):
        program = os.path.abspath(first)
    if program is None:
        raise FileNotFoundError(f"there is no script or program {first}")
    return [program, *arguments]


def after_torch(module: str, environment: Mapping[str, str]) -> dict[str, str]:
    """An environment in which each Python process calls `module.start()` once it has torch."""
    modules = dict.fromkeys([*environment.get(_AFTER_TORCH, "").split(), module])
    startup = Path(__file__).with_name("startup")
    return {
        **environment,
        _AFTER_TORCH: " ".join(modules),
        "PYTHONPATH": prepended([startup], environment.get("PYTHONPATH", "")),
    }


def prepended(folders: Sequence[Path], search_path: str) -> str:
    entries = [*map(str, folders), *search_path.split(os.pathsep)]
    return os.pathsep.join(dict.fromkeys(filter(None, entries)))


def run(command: Sequence[str], environment: Mapping[str, str], **streams: Any) -> int:
    """Run a command to its end, and give its exit status as a shell would."""
    child = subprocess.Popen(command, env=environment, **streams)
    with passing_signals(child.send_signal):
        status = child.wait()
    return status if status >= 0 else 128 - status


@contextlib.contextmanager
def passing_signals(send: Callable[[int], None]) -> Iterator[None]:
    """Meanwhile, the signals that this process gets are for its child."""

    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not _is_in_the_foreground():
            send(number)

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, *_PASSED_ON)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _is_in_the_foreground() -> bool:
    """Whether a terminal sends its Ctrl-C to this process and its children alike."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
