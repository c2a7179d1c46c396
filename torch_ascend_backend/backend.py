"""The entry point that `torch.compile(backend="ascend")` finds. Nothing here is public."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from . import _stages, _tracing
from . import _torch_private as private
from ._codegen.program import Program
from ._options import parse_options
from ._runtime import graph_cache, overlap
from ._runtime.graph_cache import StoredProgram
from ._runtime.loading import LoadedProgram
from ._tiles.tile import require_rules_were_applied
from .fx_passes.graph.context import Rewrite

_tracing.install()  # `torch.compile` imports this module before Dynamo traces anything.


def ascend(
    captured: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    settings = parse_options(mode, options)
    require_rules_were_applied(captured.graph, example_inputs)
    key = graph_cache.key_for(captured, example_inputs, settings)
    rewritten, early_rewrites = _stages.before_autograd(captured, settings)
    joint_rewrites: list[Rewrite] = []
    mutated: list[int] = []

    def load(program: Program, changes: list[int]) -> LoadedProgram:
        if program.phase == "forward":
            program.graph_break = private.graph_break_of(captured)
            mutated[:] = changes
        return LoadedProgram(program, settings)

    def compiler_of(phase: str) -> Callable[..., Any]:
        def compile_phase(module: GraphModule, _: Any) -> Any:
            program, changes = _stages.compile_graph(module, phase, settings), []
            if phase == "forward":
                program.rewrites[:0] = early_rewrites + joint_rewrites
                private.keep_saved_tensors()
                changes = private.mutated_inputs(len(example_inputs))
            return StoredProgram(program, changes) if key else load(program, changes)

        if key:
            return private.SerializableAOTDispatchCompiler(StoredProgram, compile_phase)
        return compile_phase

    capture = private.aot_autograd(
        fw_compiler=compiler_of("forward"),
        bw_compiler=compiler_of("backward"),
        partition_fn=functools.partial(_stages.split, settings, joint_rewrites),
        keep_inference_input_mutations=True,
    )
    with (
        private.aot_settings(
            backward_pass_autocast="off",  # As when `backward()` is called outside autocast.
            guess_tangent_strides_as_outputs=False,  # Real gradients are far more often contiguous.
        ),
        graph_cache.serving(key, load) if key else contextlib.nullcontext(),
    ):
        compiled = capture(rewritten, example_inputs)
    return overlap.guarded(compiled, captured, mutated) if mutated else compiled
