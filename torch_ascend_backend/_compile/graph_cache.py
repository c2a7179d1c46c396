"""Keeps whole compiled graphs on disk, so that a new process skips AOTAutograd and the passes.

AOTAutograd's own cache stores the wrappers and checks the guards on sizes. It knows nothing of this
backend and checks nothing that it reads, so it works in a scratch folder, whose content is one
entry of our cache, under the key that `graph_key` makes.
"""

import contextlib
import contextvars
import dataclasses
import pickle
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch.fx import GraphModule

from .. import _torch_private as private
from .._codegen.program import Program
from .._common import cache
from .._common.notices import Cause, log
from .._torch_private import assumptions, features, gradients
from ..fx_passes.graph.context import Constant, Options
from .graph_key import Key, key_of
from .halves import Forward, Half, PrunableBackward

Runner = Callable[[list[object]], object]
Loader = Callable[[Half], Runner]

_SMALLEST = 48  # Nodes. A smaller graph compiles about as fast as the cache would start.
_stores_any_size = contextvars.ContextVar("stores any size", default=False)
_loader: contextvars.ContextVar[Loader] = contextvars.ContextVar("loader")


class StoredHalf(private.OutputCode):
    """A compiled half as AOTAutograd's cache wants it: callable, and fit to be pickled."""

    def __init__(self, half: Half) -> None:
        self.half: Half | None = half
        self._boxed_call = True
        self.post_compile()

    def __call__(self, args: list[object]) -> object:  # type: ignore[override]
        return self._run(args)

    def __getstate__(self) -> dict[str, object]:
        return {"half": self.half and _storable_half(self.half), "_boxed_call": True}

    def prepare_for_serialization(self) -> None:
        pass

    def post_compile(self, *_: object) -> None:
        if self.half is None:
            raise LookupError("the graph holds objects that could not be stored")
        self._run = _loader.get()(self.half)


def storing(compile_half: Callable[[GraphModule], Half]) -> Callable[..., object]:
    """A compiler for AOTAutograd whose results it can cache."""
    return private.SerializableAOTDispatchCompiler(
        StoredHalf, lambda module, _: StoredHalf(compile_half(module))
    )


@features.GRAPH_CACHE.or_else(lambda: None)
def key_for(module: GraphModule, inputs: Sequence[object], options: Options) -> Key | None:
    """The key of the graph that AOTAutograd is to be given. None if it is not to be cached."""
    if options.dump_dir:
        return None
    graphs = (inner.graph for inner in module.modules() if isinstance(inner, GraphModule))
    if sum(len(graph.nodes) for graph in graphs) < _SMALLEST and not _stores_any_size.get():
        return None
    return key_of(module, inputs, options)


@contextlib.contextmanager
def storing_any_size() -> Iterator[None]:
    """For the pieces of a large graph, which pay for starting the cache together."""
    token = _stores_any_size.set(True)
    try:
        yield
    finally:
        _stores_any_size.reset(token)


@contextlib.contextmanager
def serving(key: Key, load: Loader) -> Iterator[None]:
    """Let AOTAutograd find, and add to, what is stored under `key`."""
    stored = cache.read("graphs", key.digest)
    files: dict[str, bytes] = pickle.loads(stored) if stored else {}
    halves: list[Half] = []

    def note_and_load(half: Half) -> Runner:
        halves.append(half)
        return load(half)

    with tempfile.TemporaryDirectory(prefix="torch-ascend-graph-") as name:
        folder = Path(name)
        token = _loader.set(note_and_load)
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
    may_store = all(_may_be_stored(half, key) for half in halves)
    if now.keys() - files.keys() and may_store and not would_lose_a_guard():
        with contextlib.suppress(OSError):
            cache.write("graphs", key.digest, pickle.dumps(now | files))


def program_under(digest: str, compile_it: Callable[[], Program]) -> Program:
    """For a program that is compiled later than its graph's entry is written."""
    if stored := cache.read("graphs", digest):
        return pickle.loads(stored)
    program = compile_it()
    storable = _storable_program(program)
    if storable and not _has_bug(program):
        with contextlib.suppress(OSError):
            cache.write("graphs", digest, pickle.dumps(storable))
    return program


def storable_graph(module: GraphModule) -> GraphModule | bytes:
    """`module` pickled, or itself if it would not come back, as with a symbolic float."""
    try:
        data = gradients.pickled(module)
        with private.real_tensors():
            gradients.unpickled(data)
    except Exception:
        log.info("a graph is not cached, because its backward cannot be pickled", exc_info=True)
        return module
    return data


def _may_be_stored(half: Half, key: Key) -> bool:
    if isinstance(half, PrunableBackward):
        return isinstance(half.graph, bytes)
    # An update depends on exactly how the inputs overlap.
    updates_shared_memory = isinstance(half, Forward) and half.mutated and key.inputs_share_memory
    return not (updates_shared_memory or _has_bug(half.program))


def _has_bug(program: Program) -> bool:
    """One that was contained must warn in each process, so its program is not stored."""
    return any(op.reason.cause is Cause.BUG for op in program.eager_ops)


def _storable_half(half: Half) -> Half | None:
    if isinstance(half, PrunableBackward):
        return half if isinstance(half.graph, bytes) else None
    program = _storable_program(half.program)
    return dataclasses.replace(half, program=program) if program else None


def _storable_program(program: Program) -> Program | None:
    objects = {name: _plain(value) for name, value in program.objects.items()}
    return dataclasses.replace(program, objects=objects) if _pickles(objects) else None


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
