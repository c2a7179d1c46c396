"""Keeps whole compiled graphs on disk, so that a new process skips AOTAutograd and the passes.

AOTAutograd's own cache decides whether an entry fits, guards included. It knows nothing of this
backend and checks nothing that it reads, so it works in a scratch folder, whose content is one
entry of our cache under a key that covers our source, the options and the targets.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from .. import _targets
from .. import _torch_private as private
from .._codegen.program import Program
from .._options import Options
from ..kernels import cache
from ..kernels.host.c_compiler import find_compiler
from ..kernels.host.target import HostTarget

# Takes a program and the positions of the inputs that it changes.
Loader = Callable[[Program, list[int]], Callable[[list[Any]], Any]]

_SMALLEST = 48  # Nodes. A smaller graph compiles about as fast as it would load.
# The gradient or the fake kernel of any other operator may change without our seeing it.
_KNOWN_OPERATORS = ("aten", "prims", "npu", "ascend", "_c10d_functional")
_loader: contextvars.ContextVar[Loader] = contextvars.ContextVar("loader")


class StoredProgram(private.OutputCode):
    def __init__(self, program: Program, changes: list[int]) -> None:
        self.program: Program | None = program
        self.changes = changes
        self._boxed_call = True
        self.post_compile()

    def __call__(self, args: Any) -> Any:
        return self._run(args)

    def __getstate__(self) -> dict[str, Any]:
        is_plain = self.program is not None and _pickles(self.program.objects)
        return {
            "program": self.program if is_plain else None,
            "changes": self.changes,
            "_boxed_call": True,
        }

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: Any) -> None:
        program, load = self.program, _loader.get()
        if program is None:
            raise LookupError("the graph holds objects that could not be stored")

        def load_and_run(args: list[Any]) -> Any:
            self._run = load(program, self.changes)
            return self._run(args)

        # A backward that never runs builds no kernels.
        self._run = load_and_run if program.phase == "backward" else load(program, self.changes)


def key_for(captured: GraphModule, inputs: Sequence[Any], options: Options) -> str | None:
    """None if the graph is not to be cached."""
    if not private.CAN_CACHE_GRAPHS or options.dump_dir or type(_targets.HOST) is not HostTarget:
        return None
    modules = [module for module in captured.modules() if isinstance(module, GraphModule)]
    nodes = [node for module in modules for node in module.graph.nodes]
    if len(nodes) < _SMALLEST or not all(map(_is_known, (node.target for node in nodes))):
        return None
    devices = {x.device for x in inputs if isinstance(x, torch.Tensor)}
    targets = {str(device): _targets.target_for(device, options.strict) for device in devices}
    compiler = find_compiler()
    return cache.key_of(
        _source_hash(),
        (sys.version, torch.__version__, getattr(sys.modules.get("torch_npu"), "__version__", "")),
        (
            options,
            _targets.FUSION_MUST_PAY,
            sorted(targets.items()),
            compiler and compiler.fingerprint,
        ),
        [module.code for module in modules],
        [node.meta.get("stack_trace") for node in nodes],  # Reports quote the user's lines.
    )


@contextlib.contextmanager
def serving(key: str, load: Loader) -> Iterator[None]:
    """Let AOTAutograd find, and add to, what is stored under `key`."""
    stored = cache.read("graphs", key)
    files: dict[str, bytes] = pickle.loads(stored) if stored else {}
    with tempfile.TemporaryDirectory(prefix="torch-ascend-graph-") as name:
        folder, token = Path(name), _loader.set(load)
        with contextlib.suppress(OSError):  # With no room for them, the graph is compiled again.
            for path, content in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(content)
        try:
            with private.caching_graphs_in(name):
                yield
        finally:
            _loader.reset(token)
        entries = (path for path in folder.glob("aotautograd/*/[!.]*") if path.is_file())
        now = {str(path.relative_to(folder)): path.read_bytes() for path in entries}
    if now.keys() - files.keys():
        with contextlib.suppress(OSError):
            cache.write("graphs", key, pickle.dumps(now | files))


def _is_known(target: Any) -> bool:
    is_operator = isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return not is_operator or str(target).partition(".")[0] in _KNOWN_OPERATORS


def _pickles(objects: dict[str, Any]) -> bool:
    if any(isinstance(value, torch.nn.Module) for value in objects.values()):
        return False
    try:
        pickle.dumps(objects)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        return False
    return True


@functools.cache
def _source_hash() -> str:
    package = Path(__file__).parents[1]
    folders = (package, package / "fx_passes", package / "kernels")  # A glob skips linked folders.
    paths = {
        path for folder in folders for path in folder.rglob("*") if path.suffix in (".py", ".h")
    }
    return cache.key_of(*(path.read_bytes() for path in sorted(paths)))
