"""What becomes of each system call that names a file.

Most go ahead with the overlay's path in place of their own. Removals and renames are done by the
overlay itself. An OSError that is raised here becomes the call's result.
"""

import errno
import os
import socket
import struct
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from . import linux
from .linux import SystemCall
from .overlay import Entry, Overlay, error

# These reach files by other routes. Programs take them for missing, and use the ordinary ones.
REFUSED = (
    "openat2",
    "io_uring_setup",
    "open_by_handle_at",
    "mount",
    "move_mount",
    "chroot",
    "pivot_root",
)
_UNIX_FAMILY = struct.pack("H", socket.AF_UNIX)


class Operand(NamedTuple):
    """How a call names a file: the positions of its arguments."""

    path: int | None
    folder: int | None = None  # A descriptor from which a relative path starts.
    flags: int | None = None  # Those that begin with AT_.
    follows: bool = True


_FIRST = Operand(0)
_FIRST_LINK = Operand(0, follows=False)
_SECOND_LINK = Operand(1, follows=False)
_AT = Operand(1, folder=0)
_LINK_AT = Operand(1, folder=0, follows=False)
_SECOND_LINK_AT = Operand(3, folder=2, follows=False)
_DESCRIPTOR = Operand(None, folder=0)


class _Named(NamedTuple):
    """An operand, looked up."""

    entry: Entry
    operand: Operand
    text: str


def _look_up(overlay: Overlay, call: SystemCall, operand: Operand) -> _Named:
    flags = 0 if operand.flags is None else call.integer(operand.flags)
    text = ""
    if operand.path is not None and call.arguments[operand.path]:
        text = _text(call.read(operand.path))
        if not (text or flags & linux.AT_EMPTY_PATH):
            raise error(errno.ENOENT)
    elif operand.folder is None:
        raise error(errno.EFAULT)
    follows = operand.follows and not flags & linux.AT_SYMLINK_NOFOLLOW
    descriptor = linux.AT_FDCWD if operand.folder is None else call.integer(operand.folder)
    path = _absolute(call, text, descriptor)
    return _Named(overlay.look_up(path, follows or not text, call.thread), operand, text)


def _text(data: bytes) -> str:
    return os.fsdecode(data.partition(b"\0")[0])


def _absolute(call: SystemCall, text: str, descriptor: int = linux.AT_FDCWD) -> str:
    if text.startswith("/"):
        return text
    start = "cwd" if descriptor == linux.AT_FDCWD else f"fd/{descriptor}"
    return f"/proc/{call.thread}/{start}/{text}"


def _send_to(call: SystemCall, named: _Named, path: str) -> None:
    """A call that writes is always given our path, so a mistake in the look-up does no harm."""
    if named.operand.path is not None and named.text:
        ending = b"/\0" if named.text.endswith("/") else b"\0"
        call.replace(named.operand.path, os.fsencode(path) + ending)


def _send_if_moved(call: SystemCall, named: _Named, path: str) -> None:
    if named.entry.is_moved or path != named.entry.content:
        _send_to(call, named, path)


def _read(operand: Operand, overlay: Overlay, call: SystemCall) -> None:
    named = _look_up(overlay, call, operand)
    _send_if_moved(call, named, overlay.for_reading(named.entry))


def _change_folder(overlay: Overlay, call: SystemCall) -> None:
    named = _look_up(overlay, call, _FIRST)
    _send_if_moved(call, named, named.entry.content)


def _current_folder(overlay: Overlay, call: SystemCall) -> None:
    actual = os.readlink(f"/proc/{call.thread}/cwd")
    if overlay.is_scratch(actual):
        apparent = os.fsencode(overlay.apparent_path(actual)) + b"\0"
        if len(apparent) > call.arguments[1]:
            raise error(errno.ERANGE)
        call.write(call.arguments[0], apparent)
        call.answer(len(apparent))


def _open(operand: Operand, flags_at: int, overlay: Overlay, call: SystemCall) -> None:
    _open_with(operand, call.integer(flags_at), overlay, call)


def _open_with(operand: Operand, flags: int, overlay: Overlay, call: SystemCall) -> None:
    is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
    follows = not (is_exclusive or flags & os.O_NOFOLLOW)
    named = _look_up(overlay, call, operand._replace(follows=follows))
    entry = named.entry
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        _send_to(call, named, overlay.shadow_of(entry.content))
    elif is_exclusive or (flags & os.O_CREAT and not os.path.lexists(entry.content)):
        _send_to(call, named, overlay.for_creating(entry))
    elif flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC):
        _send_to(call, named, overlay.for_writing(entry, keeps_content=not flags & os.O_TRUNC))
    else:
        _send_if_moved(call, named, overlay.for_reading(entry))


def _create(operand: Operand, overlay: Overlay, call: SystemCall) -> None:
    named = _look_up(overlay, call, operand)
    _send_to(call, named, overlay.for_creating(named.entry))


def _link(old: Operand, new: Operand, overlay: Overlay, call: SystemCall) -> None:
    """To a copy, since the real file could be written through a link."""
    follows = old.flags is not None and bool(call.integer(old.flags) & linux.AT_SYMLINK_FOLLOW)
    source = _look_up(overlay, call, old._replace(follows=follows))
    is_real = overlay.is_protected(source.entry.content)
    if is_real and not (source.text and os.path.isfile(source.entry.content)):
        raise error(errno.EPERM if os.path.lexists(source.entry.content) else errno.ENOENT)
    _create(new, overlay, call)
    _send_to(call, source, overlay.copied(source.entry))


def _remove(operand: Operand, is_folder: bool, overlay: Overlay, call: SystemCall) -> None:
    overlay.remove(_look_up(overlay, call, operand).entry, is_folder)
    call.answer(0)


def _remove_at(overlay: Overlay, call: SystemCall) -> None:
    _remove(_LINK_AT, bool(call.integer(2) & linux.AT_REMOVEDIR), overlay, call)


def _rename(old: Operand, new: Operand, overlay: Overlay, call: SystemCall) -> None:
    overlay.rename(_look_up(overlay, call, old).entry, _look_up(overlay, call, new).entry)
    call.answer(0)


def _rename_with_flags(overlay: Overlay, call: SystemCall) -> None:
    flags = call.integer(4)
    if flags & ~linux.RENAME_NOREPLACE:
        raise error(errno.EINVAL)  # As from a file system that cannot exchange two names.
    if flags and os.path.lexists(_look_up(overlay, call, _SECOND_LINK_AT).entry.content):
        raise error(errno.EEXIST)
    _rename(_LINK_AT, _SECOND_LINK_AT, overlay, call)


def _change_mode(operand: Operand, overlay: Overlay, call: SystemCall) -> None:
    named = _look_up(overlay, call, operand)
    if os.path.isfile(named.entry.content):
        _send_to(call, named, overlay.copied(named.entry))
    else:
        _change_attributes(operand, overlay, call)


def _change_attributes(operand: Operand, overlay: Overlay, call: SystemCall) -> None:
    """A real file is not worth copying for its owner or its times, so nothing is done."""
    named = _look_up(overlay, call, operand)
    os.lstat(named.entry.content)
    if overlay.is_protected(named.entry.content):
        call.answer(0)
    else:
        _send_to(call, named, named.entry.content)


def _use_socket(creates: bool, overlay: Overlay, call: SystemCall) -> None:
    address = call.read(1, max(call.integer(2), 0))
    text = _text(address[len(_UNIX_FAMILY) :])
    if not (address.startswith(_UNIX_FAMILY) and text):
        return
    entry = overlay.look_up(_absolute(call, text), not creates, call.thread)
    if creates and os.path.lexists(entry.content):
        raise error(errno.EADDRINUSE)
    path = overlay.for_creating(entry) if creates else overlay.for_reading(entry)
    if entry.is_moved or path != entry.content:
        address = _UNIX_FAMILY + os.fsencode(path) + b"\0"
        call.replace(1, address)
        call.replace(2, len(address))


Handler = Callable[[Overlay, SystemCall], None]
_HANDLERS: dict[str, Handler] = {
    "stat access statfs getxattr listxattr execve": partial(_read, _FIRST),
    "lstat readlink lgetxattr llistxattr": partial(_read, _FIRST_LINK),
    "inotify_add_watch": partial(_read, Operand(1)),
    "faccessat": partial(_read, _AT),
    "readlinkat": partial(_read, _LINK_AT),
    "statx": partial(_read, _AT._replace(flags=2)),
    "newfstatat faccessat2": partial(_read, _AT._replace(flags=3)),
    "execveat": partial(_read, _AT._replace(flags=4)),
    "chdir": _change_folder,
    "getcwd": _current_folder,
    "open": partial(_open, _FIRST, 1),
    "openat": partial(_open, _AT, 2),
    "creat": partial(_open_with, _FIRST, os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    "truncate": partial(_open_with, _FIRST, os.O_WRONLY),
    "mkdir mknod": partial(_create, _FIRST_LINK),
    "mkdirat mknodat": partial(_create, _LINK_AT),
    "symlink": partial(_create, _SECOND_LINK),
    "symlinkat": partial(_create, Operand(2, folder=1, follows=False)),
    "link": partial(_link, _FIRST, _SECOND_LINK),
    "linkat": partial(_link, _AT._replace(flags=4), _SECOND_LINK_AT),
    "unlink": partial(_remove, _FIRST_LINK, False),
    "rmdir": partial(_remove, _FIRST_LINK, True),
    "unlinkat": _remove_at,
    "rename": partial(_rename, _FIRST_LINK, _SECOND_LINK),
    "renameat": partial(_rename, _LINK_AT, _SECOND_LINK_AT),
    "renameat2": _rename_with_flags,
    "chmod": partial(_change_mode, _FIRST),
    "fchmodat": partial(_change_mode, _AT),
    "chown utime utimes setxattr removexattr": partial(_change_attributes, _FIRST),
    "lchown lsetxattr lremovexattr": partial(_change_attributes, _FIRST_LINK),
    "futimesat": partial(_change_attributes, _AT),
    "utimensat": partial(_change_attributes, _AT._replace(flags=3)),
    "fchownat": partial(_change_attributes, _AT._replace(flags=4)),
    "fchmod fchown fsetxattr fremovexattr": partial(_change_attributes, _DESCRIPTOR),
    "bind": partial(_use_socket, True),
    "connect": partial(_use_socket, False),
}
HANDLERS = {name: handler for names, handler in _HANDLERS.items() for name in names.split()}
