"""The few files that outlive the overlay: those that were asked for, and downloaded models."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .overlay import Overlay


@dataclass(frozen=True)
class Kept:
    paths: Sequence[Path] = ()  # Files, or folders with all that was written in them.
    files: Sequence[Path] = ()  # Not kept if they turn out to be folders.


def keep(overlay: Overlay, kept: Kept, environment: Mapping[str, str]) -> None:
    """Move what is to be kept from scratch to its real place. No download replaces a file."""
    written: list[tuple[str, str]] = []  # Each real path, and its copy in scratch.
    for top in map(os.path.realpath, kept.paths):
        written += overlay.written_under(top)
    for file in map(os.path.realpath, kept.files):
        written += [(path, copy) for path, copy in overlay.written_under(file) if path == file]
    downloads = [*_from_hugging_face(overlay, environment), *_from_modelscope(overlay, environment)]
    written += [(path, copy) for path, copy in downloads if not os.path.lexists(path)]
    for path, copy in dict(written).items():
        folder = os.path.dirname(path)
        os.makedirs(folder, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as staging:  # So that none is half written.
            os.replace(shutil.move(copy, staging), path)


def _from_hugging_face(
    overlay: Overlay, environment: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """A download is a blob and links to it. What a script saves in a snapshot is neither."""
    caches = environment.get("XDG_CACHE_HOME") or "~/.cache"
    home = environment.get("HF_HOME") or f"{caches}/huggingface"
    hub = _resolved(environment.get("HF_HUB_CACHE") or f"{home}/hub")
    for path, copy in overlay.written_under(hub):
        section = Path(path).relative_to(hub).parts[1:2]  # As in `models--NAME/blobs/HASH`.
        if section in (("blobs",), ("refs",)) or os.path.islink(copy):
            yield path, copy


def _from_modelscope(overlay: Overlay, environment: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Its files are plain ones, in `OWNER/NAME`, so only a model that is wholly new is kept."""
    hub = environment.get("MODELSCOPE_CACHE") or "~/.cache/modelscope/hub"
    models = _resolved(f"{hub}/models")
    for path, copy in overlay.written_under(models):
        parts = Path(path).relative_to(models).parts
        if len(parts) > 2 and not Path(models, *parts[:2]).exists():
            yield path, copy


def _resolved(path: str) -> str:
    return os.path.realpath(os.path.expanduser(path))
