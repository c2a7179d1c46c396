"""Runs a command and all its descendants, and stops each at every system call that names a file.

A seccomp filter picks those calls, so all others run at full speed. It fails safe: if the tracer
dies the kernel kills the command, and a process that is not traced cannot open a file at all.
"""

import contextlib
import errno
import os
import resource
import signal
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NoReturn

from ..._common import children
from . import holes, linux, redirection
from .linux import SystemCall
from .overlay import Overlay

_RETURN_FROM_CALL = signal.SIGTRAP | 0x80
_JOB_CONTROL = (signal.SIGSTOP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


@dataclass
class Job:
    command: Sequence[str]
    environment: Mapping[str, str]
    output: int | None = None  # A descriptor for all that it prints. It then has no input.
    is_done: Callable[[], bool] = field(default=lambda: False)  # Asked when a process ends.
    writes_zeros: bool = False


class Tracer:
    def __init__(self, job: Job, overlay: Overlay) -> None:
        self._job = job
        self._overlay = overlay
        self._process: int | None = None  # The command's first, while it lives.
        self._threads: set[int] = set()
        self._unreturned: dict[int, SystemCall] = {}

    def run(self) -> int:
        """Gives the exit status as a shell would. No process of the command is left behind."""
        # A thread of its own waits for exactly the processes that it traces.
        with children.passing_signals(self._send_signal), ThreadPoolExecutor(1) as pool:
            return pool.submit(self._trace).result()

    def _send_signal(self, number: int) -> None:
        if self._process is not None:
            os.kill(self._process, number)

    def _trace(self) -> int:
        self._start()
        status = 0
        try:
            while True:
                thread, state = os.waitpid(-1, linux.WAIT_FOR_TRACEES)
                if os.WIFSTOPPED(state):
                    self._threads.add(thread)
                    with contextlib.suppress(ProcessLookupError):  # It was killed meanwhile.
                        self._resume(thread, state >> 16, os.WSTOPSIG(state))
                    continue
                self._threads.discard(thread)
                self._unreturned.pop(thread, None)
                if thread == self._process:
                    status = os.waitstatus_to_exitcode(state)
                    break
                if self._job.is_done():
                    break
        finally:
            self._kill_the_rest()
        return status if status >= 0 else 128 - status

    def _start(self) -> None:
        traced = [*redirection.HANDLERS, *(holes.WRITES if self._job.writes_zeros else ())]
        program = linux.filter_program(traced, redirection.REFUSED)
        may_start, let_start = os.pipe()
        process = os.fork()
        if process == 0:
            os.close(let_start)
            self._become_the_command(may_start, program)
        self._process = process
        self._threads.add(process)
        try:
            linux.seize(process)
            os.write(let_start, b"!")
        except OSError:
            self._kill_the_rest()
            raise
        finally:
            os.close(may_start)
            os.close(let_start)

    def _become_the_command(self, may_start: int, program: bytes) -> NoReturn:
        job = self._job
        try:
            if os.read(may_start, 1):
                for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
                    signal.signal(number, signal.SIG_DFL)
                if job.output is not None:
                    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                    os.dup2(job.output, 1)
                    os.dup2(job.output, 2)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The kernel writes these itself.
                linux.install_filter(program)
                os.execve(job.command[0], list(job.command), job.environment)
        except Exception as failure:
            os.write(2, f"ascend-backend: {failure}\n".encode())
        finally:
            os._exit(126)

    def _resume(self, thread: int, event: int, number: int) -> None:
        if event == linux.SECCOMP_EVENT:
            self._enter(SystemCall(thread))
        elif number == _RETURN_FROM_CALL:
            self._return(SystemCall(thread))
        elif event == linux.STOP_EVENT and number in _JOB_CONTROL:
            linux.resume(thread, linux.LISTEN)
        else:
            if event == linux.EXEC_EVENT:  # There are no registers left to restore.
                self._unreturned.pop(thread, None)
            linux.resume(thread, linux.CONTINUE, 0 if event else number)

    def _enter(self, call: SystemCall) -> None:
        try:
            if call.name not in holes.WRITES:
                redirection.HANDLERS[call.name](self._overlay, call)
        except OSError as failure:
            call.answer(-(failure.errno or errno.EIO))
        call.apply()
        if call.is_changed or call.name in holes.WRITES:
            self._unreturned[call.thread] = call
            linux.resume(call.thread, linux.CONTINUE_TO_RETURN)
        else:
            linux.resume(call.thread, linux.CONTINUE)

    def _return(self, returned: SystemCall) -> None:
        call = self._unreturned.pop(returned.thread)
        if call.is_changed:
            returned.restore(call.arguments)
        else:
            with contextlib.suppress(OSError):  # The zeros then merely take room.
                holes.dig(self._overlay, call, returned.result)
        linux.resume(returned.thread, linux.CONTINUE)

    def _kill_the_rest(self) -> None:
        self._process = None
        with contextlib.suppress(ChildProcessError):  # When none is left.
            while True:
                for thread in filter(_is_ours, self._threads):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(thread, signal.SIGKILL)
                thread, state = os.waitpid(-1, linux.WAIT_FOR_TRACEES)
                self._threads = {thread} if os.WIFSTOPPED(state) else set()  # It is newly born.


def _is_ours(thread: int) -> bool:
    """A thread that has called `exec` gives up its number without a word."""
    try:
        os.waitid(os.P_PID, thread, os.WEXITED | os.WNOHANG | os.WNOWAIT | linux.WAIT_FOR_TRACEES)
    except ChildProcessError:
        return False
    return True
