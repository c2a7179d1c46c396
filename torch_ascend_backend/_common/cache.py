"""The disk cache: private to its user, written atomically and checked on every read.

An entry is its payload followed by a digest of key and payload. A shared library still loads with
such a trailer, so one format serves code and data. Whatever fails the check counts as absent.
"""

import atexit
import contextlib
import fcntl
import functools
import grp
import hashlib
import os
import pwd
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from . import eviction
from .notices import warn_once

_DIGEST_BYTES = hashlib.sha256().digest_size
_ABANDONED_AFTER_SECONDS = 3600
_LONGEST_TURN_SECONDS = 300
_POLL_SECONDS = 0.05
_temporary_lock = threading.Lock()


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:40]


def cache_root() -> Path:
    """The cache folder, or a temporary one if that cannot be made or trusted."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = os.environ.get("TORCH_ASCEND_CACHE_DIR") or f"{user_cache}/torch-ascend-backend"
    try:
        return _private(Path(chosen).expanduser().resolve())
    except (OSError, RuntimeError) as error:  # pathlib's, for a loop of links or no home folder.
        return _temporary_because(error)


def find(kind: str, key: str) -> Path | None:
    """The path of a whole, trustworthy entry."""
    for path in _places(kind, key):
        if _payload(path, key) is not None:
            return path
    return None


def read(kind: str, key: str) -> bytes | None:
    for path in _places(kind, key):
        if (payload := _payload(path, key)) is not None:
            return payload
    return None


def write(kind: str, key: str, payload: bytes) -> Path:
    """Store an entry; in a temporary folder if the cache is read-only or full."""
    entry = payload + _digest(key, payload)
    root = cache_root()
    eviction.make_room(root, len(entry))
    try:
        return _replace(_private(root / kind) / key, entry)
    except OSError as error:
        return _replace(_private(_temporary_because(error) / kind) / key, entry)


@contextlib.contextmanager
def turn_to_build(key: str) -> Iterator[None]:
    """Wait while another process builds the same thing, as each rank of a job is about to.

    This only saves work. So it goes on without the lock if that cannot be had, or takes too long.
    """
    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            path = _private(cache_root() / "building") / key
            descriptor = os.open(path, os.O_CREAT | os.O_WRONLY, 0o600)
            cleanup.callback(os.close, descriptor)  # That unlocks it, and so does being killed.
            cleanup.callback(_remove, path)
            _wait_for_lock(descriptor)
        yield


def _wait_for_lock(descriptor: int) -> None:
    deadline = time.monotonic() + _LONGEST_TURN_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(_POLL_SECONDS)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _places(kind: str, key: str) -> list[Path]:
    roots = [cache_root()]
    if _temporary.cache_info().currsize:  # It has been needed.
        roots.append(_temporary())
    return [root / kind / key for root in roots]


def _payload(path: Path, key: str) -> bytes | None:
    try:
        _require_ours(path.parent)
        _require_ours(path)
        entry = path.read_bytes()
    except OSError:
        return None
    payload = entry[:-_DIGEST_BYTES]
    if entry[-_DIGEST_BYTES:] != _digest(key, payload):
        return None
    eviction.note_use(path)
    return payload


def _replace(path: Path, entry: bytes) -> Path:
    unfinished = _private(path.parent / "partial")
    for other in unfinished.iterdir():  # Clear away what killed processes were writing.
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                other.unlink()
    return write_whole(path, entry, unfinished)


def write_whole(path: Path, content: bytes, through: Path, mode: int = 0o600) -> Path:
    """By way of a file in the folder `through`, so that nobody sees it half written."""
    descriptor, partial = tempfile.mkstemp(dir=through)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        os.chmod(partial, mode)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
    return path


def _private(folder: Path) -> Path:
    """Make the folder, and raise unless it is safe to load code from."""
    # One by one, because `parents=True` leaves their mode to the umask.
    for level in (*reversed(folder.parents), folder):
        if not level.is_dir():
            level.mkdir(mode=0o700, exist_ok=True)
    _require_ours(folder)
    for parent in folder.parents:
        if _lets_others_rename(parent.stat()):
            raise PermissionError(f"other users can replace what is in {parent}")
    if os.statvfs(folder).f_flag & getattr(os, "ST_NOEXEC", 0):
        raise PermissionError(f"{folder} is on a file system mounted noexec")
    return folder


def _lets_others_rename(folder: os.stat_result) -> bool:
    # In a user namespace the administrator, who owns "/", is not user 0.
    if folder.st_uid not in (0, os.geteuid(), os.stat("/").st_uid):
        return True
    if folder.st_mode & stat.S_ISVTX:  # In a sticky folder, only a file's owner renames it.
        return False
    by_group = folder.st_mode & stat.S_IWGRP and not _is_trusted_group(folder.st_gid)
    return bool(by_group or folder.st_mode & stat.S_IWOTH)


def _is_trusted_group(number: int) -> bool:
    """Root's, or the group of one that many systems give each user along with a umask of 002."""
    try:
        group = grp.getgrgid(number)
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return number == 0
    return number == 0 or (group.gr_name == user and set(group.gr_mem) <= {user})


def _require_ours(path: Path) -> None:
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {path}")


def _temporary_because(error: Exception) -> Path:
    warn_once(
        f"the cache folder cannot be used ({error}), so new kernels are kept for this process "
        "only. Set TORCH_ASCEND_CACHE_DIR to a folder that only you can write to.",
        topic="cache folder",
    )
    with _temporary_lock:  # Kernels are built on several threads, which must all get one folder.
        return _temporary()


@functools.cache
def _temporary() -> Path:
    folder = tempfile.mkdtemp(prefix="torch-ascend-backend-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child runs these handlers too.
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
