"""Takes one graph through AOTAutograd or the graph cache, to a function that runs it.

AOTAutograd traces the joint graph, and calls back to have it split and each half compiled. If the
graph cache has the halves, only `_load` is called.
"""

import contextlib
import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from .. import _torch_private as private
from .._codegen.program import Compiled, Program
from .._runtime import early_stop, overlap
from .._runtime.budget import calls
from .._runtime.loading import LoadedProgram
from .._torch_private import gradients
from ..fx_passes.graph.context import Options, Rewrite
from ..fx_passes.partition.split import Halves
from ..fx_passes.simplify import missing_gradients
from . import autocast, graph_cache, handover, stages
from .halves import Backward, Forward, Half, PrunableBackward
from .pruned_backward import PrunedBackward

# Adds to a forward's program what is known only outside its graph.
Annotate = Callable[[Program], None]


def compile_with_gradient(
    module: GraphModule, inputs: Sequence[object], options: Options, annotate: Annotate
) -> Compiled:
    def compile_it(module: GraphModule) -> Compiled:
        return _Compilation(module, inputs, options, annotate).run(inputs)

    return handover.without_idle_weights(autocast.compile_outside(module, compile_it), module)


class _Compilation:
    """AOTAutograd keeps its callbacks, and so this object, which therefore holds no input."""

    def __init__(
        self, module: GraphModule, inputs: Sequence[object], options: Options, annotate: Annotate
    ) -> None:
        self._module = module
        self._input_count = len(inputs)
        self._options = options
        self._annotate = annotate
        self._key = graph_cache.key_for(module, inputs, options)
        self._joint_rewrites: list[Rewrite] = []
        self._has_backward = False
        self._can_prune = False
        self._pauses = False
        self._forward: Forward | None = None

    def run(self, inputs: Sequence[object]) -> Compiled:
        capture = private.aot_autograd(
            partition_fn=self._split,
            fw_compiler=self._compiler(self._compile_forward),
            bw_compiler=self._compiler(self._compile_backward),
            keep_inference_input_mutations=True,
        )
        settings = private.aot_settings(
            backward_pass_autocast="off",  # As when `backward()` is called outside autocast.
            graphsafe_rng_functionalization=False,  # Or a checkpoint has generators of its own.
            guess_tangent_strides_as_outputs=False,  # Real gradients are far more often contiguous.
        )
        key = self._key
        caching = graph_cache.serving(key, self._load) if key else contextlib.nullcontext()
        with settings, caching:
            compiled = capture(self._module, inputs)
        if self._pauses:
            compiled = early_stop.finishing(compiled)
        if self._forward and self._forward.is_backward_pruned:
            compiled = gradients.passing_none(compiled)
        if self._forward and self._forward.mutated:
            compiled = overlap.guarded(compiled, self._module, self._forward.mutated)
        return compiled

    def _split(self, joint: GraphModule, inputs: object, **settings: Any) -> Halves:
        self._has_backward = True
        if self._options.activation_memory is not None:
            stages.name_results(joint, settings["num_fwd_outputs"], self._options)
        halves, self._joint_rewrites = stages.split(joint, self._options, inputs, settings)
        is_enabled = "missing_gradients" not in self._options.disable
        self._can_prune = is_enabled and missing_gradients.can_prune(halves[1].graph)
        return halves

    def _compiler(self, compile_half: Callable[[GraphModule], Half]) -> Callable[..., object]:
        """`compile_half`, in the form in which AOTAutograd wants it."""
        if self._key:
            return graph_cache.storing(compile_half)
        return lambda module, _: self._load(compile_half(module))

    def _compile_forward(self, module: GraphModule) -> Forward:
        if self._options.activation_memory is not None and not self._has_backward:
            # It may be the first run of a reentrant checkpoint.
            returned = len(private.tree_leaves(module.graph.output_node().args))
            stages.name_results(module, returned, self._options)
        program = stages.compile_graph(module, "forward", self._options)
        program.rewrites[:0] = self._joint_rewrites
        private.keep_saved_tensors()
        return Forward(program, private.mutated_inputs(self._input_count), self._can_prune)

    def _compile_backward(self, module: GraphModule) -> Backward | PrunableBackward:
        positions = tuple(missing_gradients.gradient_inputs(module.graph))
        results = len(private.tree_leaves(module.graph.output_node().args))
        if self._can_prune and len(positions) > 1:
            graph = graph_cache.storable_graph(module) if self._key else module
            return PrunableBackward(graph, positions, results)
        program = stages.compile_graph(module, "backward", self._options)
        return Backward(program, positions, results)

    def _load(self, half: Half) -> graph_cache.Runner:
        budget = self._options.activation_memory
        if not isinstance(half, Forward):
            backward = PrunedBackward(half, self._options, self._key)
            return backward if budget is None else calls.Backward(backward)
        self._forward = half
        program = copy.copy(half.program)  # The cache keeps it as it was.
        self._annotate(program)
        loaded = LoadedProgram(program, self._options)
        self._pauses = loaded.pauses
        return loaded if budget is None else calls.Forward(loaded, budget, bool(half.mutated))
