"""Keeps whole compiled graphs on disk, so that a new process skips AOTAutograd and the passes.

AOTAutograd's own cache stores the wrappers and checks the guards on sizes. It knows nothing of this
backend and checks nothing that it reads, so it works in a scratch folder, whose content is one
entry of our cache, under the key that `graph_key` makes.
"""

import contextlib
import contextvars
import copy
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch.fx import GraphModule

from .. import _torch_private as private
from .._codegen.program import Program
from .._torch_private import assumptions
from ..fx_passes.graph.context import Constant, Options
from ..kernels import cache
from ..kernels.notices import Cause
from .graph_key import Key, key_of

Runner = Callable[[list[object]], object]
# Takes a program and the positions of the inputs that it changes.
Loader = Callable[[Program, list[int]], Runner]

_SMALLEST = 48  # Nodes. A smaller graph compiles about as fast as it would load.
_loader: contextvars.ContextVar[Loader] = contextvars.ContextVar("loader")


class StoredProgram(private.OutputCode):
    def __init__(self, program: Program, changes: list[int]) -> None:
        self.program: Program | None = program
        self.changes, self._boxed_call = changes, True
        self.post_compile()

    def __call__(self, args: list[object]) -> object:  # type: ignore[override]
        return self._run(args)

    def __getstate__(self) -> dict[str, object]:
        if program := copy.copy(self.program):
            program.objects = {name: _plain(value) for name, value in program.objects.items()}
        program = program if program and _pickles(program.objects) else None
        return {"program": program, "changes": self.changes, "_boxed_call": True}

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: object) -> None:
        program, load = self.program, _loader.get()
        if program is None:
            raise LookupError("the graph holds objects that could not be stored")

        def load_and_run(args: list[object]) -> object:
            self._run = load(program, self.changes)
            return self._run(args)

        # A backward that never runs builds no kernels.
        self._run = load_and_run if program.phase == "backward" else load(program, self.changes)


def key_for(module: GraphModule, inputs: Sequence[object], options: Options) -> Key | None:
    """The key of the graph that AOTAutograd is to be given. None if it is not to be cached."""
    if not private.CAN_CACHE_GRAPHS or options.dump_dir:
        return None
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
    if sum(len(graph.nodes) for graph in graphs) < _SMALLEST:
        return None
    return key_of(module, inputs, options)


@contextlib.contextmanager
def serving(key: Key, load: Loader) -> Iterator[None]:
    """Let AOTAutograd find, and add to, what is stored under `key`."""
    stored = cache.read("graphs", key.digest)
    files: dict[str, bytes] = pickle.loads(stored) if stored else {}
    may_store = True

    def look_and_load(program: Program, changes: list[int]) -> Runner:
        nonlocal may_store
        # A fault must warn in each process. An update depends on exactly how inputs overlap.
        has_fault = any(op.reason.cause is Cause.FAULT for op in program.eager_ops)
        may_store &= not ((changes and key.inputs_share_memory) or has_fault)
        return load(program, changes)

    with tempfile.TemporaryDirectory(prefix="torch-ascend-graph-") as name:
        folder, token = Path(name), _loader.set(look_and_load)
        with contextlib.suppress(OSError):  # With no room for them, the graph is compiled again.
            for path, content in files.items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(content)
        try:
            with (
                private.caching_graphs_in(name),
                assumptions.vouching_for(sorted(key.functions)),  # Their order is in its key.
                assumptions.watching_guards(key.module) as would_lose_a_guard,
            ):
                yield
        finally:
            _loader.reset(token)
        entries = (path for path in folder.glob("aotautograd/*/[!.]*") if path.is_file())
        now = {str(path.relative_to(folder)): path.read_bytes() for path in entries}
    if now.keys() - files.keys() and may_store and not would_lose_a_guard():
        with contextlib.suppress(OSError):
            cache.write("graphs", key.digest, pickle.dumps(now | files))


def _plain(value: object) -> object:
    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return value
    with private.real_tensors():
        return Constant(value.cpu(), value.device)


def _pickles(objects: Mapping[str, object]) -> bool:
    with contextlib.suppress(pickle.PicklingError, TypeError, AttributeError, RuntimeError):
        has_module = any(isinstance(value, torch.nn.Module) for value in objects.values())
        return not has_module and bool(pickle.dumps(objects))
    return False
