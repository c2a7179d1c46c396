"""Takes one graph through AOTAutograd or the graph cache, to a function that runs it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Sequence

from torch.fx import GraphModule

from . import _sparing, _stages
from . import _torch_private as private
from ._codegen.program import Program
from ._options import Options
from ._runtime import graph_cache, overlap
from ._runtime.graph_cache import StoredProgram
from ._runtime.loading import LoadedProgram
from .fx_passes.graph.context import Rewrite

Compiled = Callable[..., Sequence[object]]


def compile_with_gradient(
    module: GraphModule,
    example_inputs: Sequence[object],
    options: Options,
    annotate: Callable[[Program], None],
) -> Compiled:
    """`annotate` adds to the forward's program what is known only outside this graph."""
    key = graph_cache.key_for(module, example_inputs, options)
    joint_rewrites: list[Rewrite] = []
    mutated: list[int] = []
    spares = False  # Whether the backward takes None for an output that gets no gradient.

    def split(*joint: object, **settings: object) -> tuple[GraphModule, GraphModule]:
        nonlocal spares
        halves = _stages.split(options, joint_rewrites, *joint, **settings)  # type: ignore[arg-type]
        spares = _sparing.applies_to(halves[1], options)
        return halves

    def load(program: Program, changes: list[int]) -> Callable[..., object]:
        nonlocal spares
        spares = isinstance(program, _sparing.SparingProgram)  # It may come from the cache.
        if isinstance(program, _sparing.SparingProgram) and program.phase == "backward":
            return _sparing.SparingBackward(program, options)
        if program.phase == "forward":
            program = copy.copy(program)  # The cache keeps it as it was.
            annotate(program)
            mutated[:] = changes
        return LoadedProgram(program, options)

    def compiler_of(phase: str) -> Callable[..., object]:
        def compile_phase(half: GraphModule, _: object) -> object:
            program, changes = _stages.compile_graph(half, phase, options), []
            program = _sparing.spared(program, half, options) if spares else program
            if phase == "forward":
                program.rewrites[:0] = joint_rewrites
                private.keep_saved_tensors()
                changes = private.mutated_inputs(len(example_inputs))
            return StoredProgram(program, changes) if key else load(program, changes)

        if key:
            return private.SerializableAOTDispatchCompiler(StoredProgram, compile_phase)  # type: ignore[arg-type]
        return compile_phase

    capture = private.aot_autograd(
        fw_compiler=compiler_of("forward"),
        bw_compiler=compiler_of("backward"),
        partition_fn=split,
        keep_inference_input_mutations=True,
    )
    with (
        private.aot_settings(
            backward_pass_autocast="off",  # As when `backward()` is called outside autocast.
            graphsafe_rng_functionalization=False,  # Or a checkpoint has generators of its own.
            guess_tangent_strides_as_outputs=False,  # Real gradients are far more often contiguous.
        ),
        graph_cache.serving(key, load) if key else contextlib.nullcontext(),
    ):
        compiled = capture(module, example_inputs)
    compiled = _sparing.sparing(compiled) if spares else compiled
    return overlap.guarded(compiled, module, mutated) if mutated else compiled
