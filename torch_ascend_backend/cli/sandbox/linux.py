"""Linux's system calls and registers on x86-64 and aarch64, with `ptrace` and `seccomp`."""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Iterable
from dataclasses import dataclass

# Each call's number on x86-64, and on aarch64, which has only the newer spellings.
NUMBERS = {
    "access": (21, None),
    "bind": (49, 200),
    "chdir": (80, 49),
    "chmod": (90, None),
    "chown": (92, None),
    "chroot": (161, 51),
    "connect": (42, 203),
    "creat": (85, None),
    "execve": (59, 221),
    "execveat": (322, 281),
    "faccessat": (269, 48),
    "faccessat2": (439, 439),
    "fchmod": (91, 52),
    "fchmodat": (268, 53),
    "fchown": (93, 55),
    "fchownat": (260, 54),
    "fremovexattr": (199, 16),
    "fsetxattr": (190, 7),
    "futimesat": (261, None),
    "getcwd": (79, 17),
    "getxattr": (191, 8),
    "inotify_add_watch": (254, 27),
    "io_uring_setup": (425, 425),
    "lchown": (94, None),
    "lgetxattr": (192, 9),
    "link": (86, None),
    "linkat": (265, 37),
    "listxattr": (194, 11),
    "llistxattr": (195, 12),
    "lremovexattr": (198, 15),
    "lsetxattr": (189, 6),
    "lstat": (6, None),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "mount": (165, 40),
    "move_mount": (429, 429),
    "newfstatat": (262, 79),
    "open": (2, None),
    "open_by_handle_at": (304, 265),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pivot_root": (155, 41),
    "readlink": (89, None),
    "readlinkat": (267, 78),
    "removexattr": (197, 14),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "rmdir": (84, None),
    "setxattr": (188, 5),
    "stat": (4, None),
    "statfs": (137, 43),
    "statx": (332, 291),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "truncate": (76, 45),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "utime": (132, None),
    "utimensat": (280, 88),
    "utimes": (235, None),
    "write": (1, 64),
    "writev": (20, 66),
}
# This is `fchmodat2`. It and all later calls are refused, as a kernel before 6.6 refuses them.
_FIRST_UNKNOWN = 452

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_REMOVEDIR = 0x200
AT_SYMLINK_FOLLOW = 0x400
AT_EMPTY_PATH = 0x1000
RENAME_NOREPLACE = 1
LARGE_WRITE = 1 << 20


@dataclass(frozen=True)
class Processor:
    column: int  # Of `NUMBERS`.
    audit_code: int  # By which seccomp names it.
    registers: int  # How many the kernel's array has. The rest are positions in that array.
    arguments: tuple[int, ...]
    number: int
    result: int
    stack_pointer: int


_X86_64 = Processor(
    column=0,
    audit_code=0xC000003E,
    registers=27,
    arguments=(14, 13, 12, 7, 9, 8),
    number=15,
    result=10,
    stack_pointer=19,
)
_AARCH64 = Processor(
    column=1,
    audit_code=0xC00000B7,
    registers=34,
    arguments=(0, 1, 2, 3, 4, 5),
    number=8,
    result=0,
    stack_pointer=31,
)
_PROCESSOR = _AARCH64 if platform.machine() == "aarch64" else _X86_64
_NAMES = {numbers[_PROCESSOR.column]: name for name, numbers in NUMBERS.items()}

_libc = ctypes.CDLL(None, use_errno=True)


def is_supported() -> bool:
    return platform.system() == "Linux" and platform.machine() in ("x86_64", "aarch64")


def _call(function: str, *arguments: int) -> None:
    if _libc[function](*map(ctypes.c_long, arguments)) == -1:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")


# Tracing

CONTINUE = 7
CONTINUE_TO_RETURN = 24
LISTEN = 0x4208
EXEC_EVENT = 4
SECCOMP_EVENT = 7
STOP_EVENT = 128
WAIT_FOR_TRACEES = 0x40000000 | 0x20000000  # __WALL and __WNOTHREAD.

_SEIZE = 0x4206
_GET_REGISTERS = 0x4204
_SET_REGISTERS = 0x4205
_GENERAL_REGISTERS = 1
_AARCH64_CALL_NUMBER = 0x404
# Mark returns from calls; follow fork, vfork, clone and exec; hear seccomp; die with the tracer.
_OPTIONS = 0x1 | 0x2 | 0x4 | 0x8 | 0x10 | 0x80 | 0x100000
_RED_ZONE = 128
_MOST_PATH_BYTES = 4096


def seize(process: int) -> None:
    _call("ptrace", _SEIZE, process, 0, _OPTIONS)


def resume(thread: int, how: int, signal: int = 0) -> None:
    _call("ptrace", how, thread, 0, signal)


class SystemCall:
    """One that a thread is stopped in. Changes take effect at `apply`."""

    def __init__(self, thread: int) -> None:
        self.thread = thread
        self._registers = (ctypes.c_long * _PROCESSOR.registers)()
        self._transfer(_GET_REGISTERS, _GENERAL_REGISTERS, self._registers)
        self.name = _NAMES.get(self._registers[_PROCESSOR.number], "")
        self.arguments: list[int] = [self._registers[at] for at in _PROCESSOR.arguments]
        self.result: int = self._registers[_PROCESSOR.result]  # Once it has returned.
        self.is_changed = False
        self._is_skipped = False
        self._free_stack = self._registers[_PROCESSOR.stack_pointer] - _RED_ZONE

    def integer(self, position: int) -> int:
        """An argument of type `int`, whose register's upper half is undefined."""
        return ctypes.c_int(self.arguments[position]).value

    def read(self, position: int, size: int = _MOST_PATH_BYTES) -> bytes:
        """What an argument points to. It is shorter where the memory ends."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.arguments[position])
        finally:
            os.close(memory)

    def write(self, address: int, data: bytes) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            if os.pwrite(memory, data, address) != len(data):
                raise OSError(errno.EFAULT, "a traced thread's memory cannot be written")
        finally:
            os.close(memory)

    def replace(self, position: int, value: int | bytes) -> None:
        """Bytes are put beyond the end of the thread's stack, and passed by address."""
        if isinstance(value, bytes):
            self._free_stack = (self._free_stack - len(value)) & ~15
            self.write(self._free_stack, value)
            value = self._free_stack
        self._registers[_PROCESSOR.arguments[position]] = value
        self.is_changed = True

    def answer(self, result: int) -> None:
        """Skip the call, which then returns this. A negative number is an error."""
        self._put_back(self.arguments)
        self._registers[_PROCESSOR.result] = result
        self._is_skipped = True
        self.is_changed = False

    def apply(self) -> None:
        if self._is_skipped and _PROCESSOR is _AARCH64:
            self._transfer(_SET_REGISTERS, _AARCH64_CALL_NUMBER, ctypes.c_int(-1))
        elif self._is_skipped:
            self._registers[_PROCESSOR.number] = -1
        if self._is_skipped or self.is_changed:
            self._transfer(_SET_REGISTERS, _GENERAL_REGISTERS, self._registers)

    def restore(self, arguments: list[int]) -> None:
        """On return, since compiled code counts on finding its registers as it left them."""
        self._put_back(arguments)
        self._registers[_PROCESSOR.result] = self.result
        self._transfer(_SET_REGISTERS, _GENERAL_REGISTERS, self._registers)

    def _put_back(self, arguments: list[int]) -> None:
        for at, value in zip(_PROCESSOR.arguments, arguments):
            self._registers[at] = value

    def _transfer(self, request: int, kind: int, data: "ctypes._CData") -> None:
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(data), ctypes.sizeof(data))
        _call("ptrace", request, self.thread, kind, ctypes.addressof(vector))


# The filter, a classic BPF program that the kernel runs at each system call

_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_TRACE = 0x7FF00000
_REFUSE = 0x00050000 | errno.ENOSYS
# Offsets in the kernel's `seccomp_data`.
_NUMBER_FIELD = 0
_PROCESSOR_FIELD = 4
_FIRST_ARGUMENT_FIELD = 16
# Calls that matter only for some values of an argument: its position, a test, and whether to
# trace if that holds. `fstat` is a `newfstatat` with an empty path.
_CONDITIONS = {
    "newfstatat": (3, _IF_ANY_BIT, AT_EMPTY_PATH, False),
    "write": (2, _IF_AT_LEAST, LARGE_WRITE, True),
}


def filter_program(traced: Iterable[str], refused: Iterable[str]) -> bytes:
    program = [
        _instruction(_LOAD, _PROCESSOR_FIELD),
        _instruction(_IF_EQUAL, _PROCESSOR.audit_code, skip_if_true=1),
        _instruction(_RETURN, _REFUSE),
        _instruction(_LOAD, _NUMBER_FIELD),
        _instruction(_IF_AT_LEAST, _FIRST_UNKNOWN, skip_if_false=1),
        _instruction(_RETURN, _REFUSE),
    ]
    actions = {name: [_instruction(_RETURN, _REFUSE)] for name in refused}
    actions |= {name: _tracing(name) for name in traced}
    for name, action in actions.items():
        if (number := NUMBERS[name][_PROCESSOR.column]) is not None:
            program += [_instruction(_IF_EQUAL, number, skip_if_false=len(action)), *action]
    return b"".join([*program, _instruction(_RETURN, _ALLOW)])


def _tracing(name: str) -> list[bytes]:
    if name not in _CONDITIONS:
        return [_instruction(_RETURN, _TRACE)]
    position, test, operand, traces_if_true = _CONDITIONS[name]
    return [
        _instruction(_LOAD, _FIRST_ARGUMENT_FIELD + 8 * position),
        _instruction(test, operand, skip_if_false=1),
        _instruction(_RETURN, _TRACE if traces_if_true else _ALLOW),
        _instruction(_RETURN, _ALLOW if traces_if_true else _TRACE),
    ]


def _instruction(code: int, operand: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, operand)


def install_filter(program: bytes) -> None:
    """For this process and all that it starts, for good."""
    no_new_privileges = 38
    set_seccomp = 22
    by_filter = 2
    instructions = ctypes.create_string_buffer(program)
    description = (ctypes.c_size_t * 2)(len(program) // 8, ctypes.addressof(instructions))
    _call("prctl", no_new_privileges, 1, 0, 0, 0)
    _call("prctl", set_seccomp, by_filter, ctypes.addressof(description), 0, 0)
