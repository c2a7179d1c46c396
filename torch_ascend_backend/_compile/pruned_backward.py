"""Runs a backward that is given None for the outputs with no gradient.

Only a call shows which those are: a model's logits get none beside its loss, unless the trainer
has a loss of its own. Each set of missing gradients gets a program, compiled when it first comes.
`fx_passes/simplify/missing_gradients.py` does the pruning.
"""

import dataclasses
import functools
import threading

from torch.fx import GraphModule

from .. import _torch_private as private
from .._codegen.program import Program
from .._common import cache
from .._common.notices import warn_once
from .._common.progress import showing
from .._runtime import garbage
from .._runtime.loading import LoadedProgram
from .._torch_private import gradients, layers
from ..fx_passes.graph.context import Options
from ..fx_passes.simplify.missing_gradients import without_gradients
from . import graph_cache, stages
from .graph_key import Key
from .halves import Backward, PrunableBackward

Missing = tuple[int, ...]  # The positions of the inputs that are None.

_MOST_FUSED = 8  # Sets of missing gradients. A loss that picks outputs at random has very many.
_MOST_KEPT = 64
_compiling = threading.RLock()  # Each device's backward has a thread, and fake tensors allow one.


class PrunedBackward:
    """Called as AOTAutograd calls a compiled backward, with a list of inputs to empty."""

    def __init__(self, half: Backward | PrunableBackward, options: Options, key: Key | None):
        self._boxed_call = True
        self._half = half
        self._options = options
        self._key = key
        self._loaded_for = functools.lru_cache(_MOST_KEPT)(self._load)
        self._compiled_count = 0

    def __call__(self, args: list[object]) -> object:
        garbage.collect_if_due()
        missing = tuple(position for position in self._half.gradients if args[position] is None)
        if missing and missing == self._half.gradients:
            args.clear()
            return [None] * self._half.results
        return self._loaded_for(missing)(args)

    def _load(self, missing: Missing) -> LoadedProgram:
        if isinstance(self._half, Backward):
            return LoadedProgram(self._half.program, self._options)
        with (
            _compiling,
            private.real_tensors(),
            layers.without_saved_tensor_hooks(),
            showing("compiling a backward"),
        ):
            return LoadedProgram(self._program_for(self._half.graph, missing), self._options)

    def _program_for(self, graph: GraphModule | bytes, missing: Missing) -> Program:
        self._compiled_count += 1
        if self._compiled_count > _MOST_FUSED:
            warn_once(
                f"more than {_MOST_FUSED} different sets of a graph's outputs have had gradients, "
                "so its backward runs in eager for further sets. Return only the outputs that "
                "the loss reads, or compute the loss inside the compiled function."
            )
            unfused = dataclasses.replace(self._options, disable=(*self._options.disable, "fuse"))
            return _compiled(graph, missing, unfused)
        compile_it = functools.partial(_compiled, graph, missing, self._options)
        if self._key and isinstance(graph, bytes):
            digest = cache.key_of(self._key.digest, graph, missing)
            return graph_cache.program_under(digest, compile_it)
        return compile_it()


def _compiled(graph: GraphModule | bytes, missing: Missing, options: Options) -> Program:
    module = gradients.unpickled(graph) if isinstance(graph, bytes) else graph
    return stages.compile_graph(without_gradients(module, missing), "backward", options)
