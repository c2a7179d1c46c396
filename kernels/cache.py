"""The disk cache: private to its user, written atomically and checked on every read.

An entry is its payload followed by a digest of key and payload. A shared library still loads with
such a trailer, so one format serves code and data. Whatever fails the check counts as absent.
"""

import atexit
import contextlib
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
from pathlib import Path

from .notices import warn_once

_DIGEST_BYTES = hashlib.sha256().digest_size
_ABANDONED_AFTER_SECONDS = 3600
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
    return next((path for path in _places(kind, key) if _payload(path, key) is not None), None)


def read(kind: str, key: str) -> bytes | None:
    payloads = (_payload(path, key) for path in _places(kind, key))
    return next((payload for payload in payloads if payload is not None), None)


def write(kind: str, key: str, payload: bytes) -> Path:
    """Store an entry; in a temporary folder if the cache is read-only or full."""
    entry = payload + _digest(key, payload)
    try:
        return _replace(_private(cache_root() / kind) / key, entry)
    except OSError as error:
        return _replace(_private(_temporary_because(error) / kind) / key, entry)


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _places(kind: str, key: str) -> list[Path]:
    roots = [cache_root(), *([_temporary()] if _temporary.cache_info().currsize else [])]
    return [root / kind / key for root in roots]


def _payload(path: Path, key: str) -> bytes | None:
    try:
        _require_ours(path.parent)
        _require_ours(path)
        entry = path.read_bytes()
    except OSError:
        return None
    payload = entry[:-_DIGEST_BYTES]
    return payload if entry[-_DIGEST_BYTES:] == _digest(key, payload) else None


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
    by_group = folder.st_mode & stat.S_IWGRP and not _is_trusted_group(folder.st_gid)
    return bool(by_group or folder.st_mode & stat.S_IWOTH) and not folder.st_mode & stat.S_ISVTX


def _is_trusted_group(number: int) -> bool:
    """Root's, or the group of one that many systems give each user along with a umask of 002."""
    try:
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid()).pw_name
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
    folder, owner = tempfile.mkdtemp(prefix="torch-ascend-backend-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # A forked child runs these handlers too.
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
