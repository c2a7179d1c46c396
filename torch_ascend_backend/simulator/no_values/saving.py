"""Keeps a run whose weights are worthless from writing a checkpoint, or removing a real one.

torch's and safetensors' own writers are skipped. Any other route stops the script, before it has
changed the file. No function here names torch, so Dynamo leaves them all alone.
"""

import contextlib
import functools
import importlib
import io
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

_WEIGHTS = re.compile(r".*(\.(pt|pth|ckpt|safetensors|distcp|onnx|gguf)|model.*\.bin)(\.\w+)?")
_DATA = re.compile(r".*\.(bin|pkl|pickle|npy|npz|h5)")  # Perhaps weights, once there are any.
_MAGIC = (b"PK\x03\x04", b"\x93NUMPY", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
_SAVERS = ("save_pretrained", "save_model", "save_state", "save_checkpoint", "_save_checkpoint")
_KEEP_CACHES = r"torch_ascend_backend\.(_|kernels)|torch\._(inductor|functorch)|huggingface_hub"
_KEEP_CACHES += "|modelscope"
_EVENTS = frozenset({"open", "os.mkdir", "os.remove", "os.rename", "os.truncate", "shutil.rmtree"})
_STARTED, _WRITING = time.time(), os.O_WRONLY | os.O_RDWR


class Guard:
    def __init__(self) -> None:
        self.has_weights: Callable[[], bool] = lambda: True
        self.stop: Callable[[str], NoReturn] = sys.exit
        self.skipped: list[str] = []

    @functools.cache  # noqa: B019  There is one guard, for the life of the process.
    def install(self) -> None:
        for name in ("torch", "torch.serialization", "torch.jit"):
            self._skip(importlib.import_module(name), "save")
        self._skip(importlib.import_module("torch.jit").RecursiveScriptModule, "save")
        with contextlib.suppress(ImportError):
            importlib.import_module("safetensors")
        for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
            self._skip(sys.modules.get(name), "serialize_file")
        examine = self._examine
        sys.addaudithook(lambda event, args: event in _EVENTS and examine(event, args))

    def _skip(self, owner: object, name: str) -> None:
        def save(*args: object, **kwargs: object) -> object:
            target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
            path = target.name if isinstance(target, io.BufferedWriter) else target
            is_file = isinstance(path, str | os.PathLike)
            if not is_file or not (self.has_weights() or os.path.exists(str(path))) or _is_cache():
                return real(*args, **kwargs)
            self._stop_a_saver(str(path))
            self.skipped.append(str(path))
            print(f"ascend-backend: not saved, as this is no real run: {path}", file=sys.stderr)
            return None

        if hasattr(owner, name):
            real = getattr(owner, name)
            setattr(owner, name, save)

    def _examine(self, event: str, args: tuple[object, ...]) -> None:
        if event == "open" and not (isinstance(args[2], int) and args[2] & _WRITING):
            return
        named = args[: 2 if event == "os.rename" else 1]
        paths = [Path(os.fsdecode(x)) for x in named if isinstance(x, str | bytes | os.PathLike)]
        if not paths or paths[0].parent.name == "__pycache__" or _is_cache():
            return
        self._stop_a_saver(str(paths[-1]))
        written = paths[-1] if event in ("open", "os.rename") else None
        for path in paths[0].rglob("*") if event == "shutil.rmtree" else paths:
            if self._is_checkpoint(path, is_written=path is written):
                self._refuse(str(path))

    def _is_checkpoint(self, path: Path, is_written: bool) -> bool:
        is_old = path.is_file() and path.stat().st_mtime < _STARTED
        if not self.has_weights():
            return is_old and bool(_WEIGHTS.fullmatch(path.name))
        if _WEIGHTS.fullmatch(path.name) or _DATA.fullmatch(path.name):
            return is_old or is_written
        if not is_old or not os.access(path, os.R_OK):
            return False
        with path.open("rb") as file:
            return file.read(8).startswith(_MAGIC)

    def _stop_a_saver(self, path: str) -> None:
        """These write several files. Even their empty folder would be taken for a checkpoint."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if frame.f_code.co_name in _SAVERS and frame.f_globals["__name__"] != "__main__":
                owner = frame.f_locals.get("self")  # A tokenizer or a configuration may be saved.
                if frame.f_code.co_name != "save_pretrained" or hasattr(owner, "state_dict"):
                    self._refuse(path)

    def _refuse(self, path: str) -> NoReturn:
        self.stop(f"the script was stopped before it could save or remove {path}")


def _is_cache() -> bool:
    names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(re.match(_KEEP_CACHES, str(name)) for name in names)


guard = Guard()
