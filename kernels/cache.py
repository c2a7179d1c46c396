"""The disk cache: private to its user, written atomically and checked on every read.

An entry is its payload followed by a digest of key and payload. A shared library still loads with
such a trailer, so one format serves code and data. Whatever fails the check counts as absent.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
from pathlib import Path

from .notices import warn_once

_DIGEST_BYTES = hashlib.sha256().digest_size


def key_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:40]


def cache_root() -> Path:
    """The cache folder, or a temporary one if that cannot be made or trusted."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    chosen = os.environ.get("TORCH_ASCEND_CACHE_DIR") or f"{user_cache}/torch-ascend-backend"
    try:
        return _private(Path(chosen).expanduser().resolve())
    except OSError as error:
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
    descriptor, partial = tempfile.mkstemp(dir=path.parent, suffix=".partial")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(entry)
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
    return path


def _private(folder: Path) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_ours(folder)
    for parent in folder.parents:
        mode = parent.stat().st_mode
        if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
            raise PermissionError(f"other users can replace what is in {parent}")
    return folder


def _require_ours(path: Path) -> None:
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"other users can write to {path}")


def _temporary_because(error: OSError) -> Path:
    warn_once(
        f"the cache folder cannot be used ({error}), so new kernels are kept for this process "
        "only. Set TORCH_ASCEND_CACHE_DIR to a folder that only you can write to.",
        topic="cache folder",
    )
    return _temporary()


@functools.cache
def _temporary() -> Path:
    folder, owner = tempfile.mkdtemp(prefix="torch-ascend-backend-"), os.getpid()
    # A forked child runs these handlers too, while its parent still needs the folder.
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    return Path(folder)
