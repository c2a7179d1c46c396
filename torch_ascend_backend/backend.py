"""The entry point that `torch.compile(backend="ascend")` finds. Nothing here is public."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from functorch.compile import min_cut_rematerialization_partition
from torch.fx import GraphModule

from . import _targets
from . import _torch_private as private
from ._codegen.dump import Dump
from ._codegen.generate import generate
from ._codegen.program import Program
from ._options import Options, parse_options
from ._runtime import graph_cache, overlap
from ._runtime.graph_cache import StoredProgram
from ._runtime.loading import LoadedProgram
from ._tiles.tile import require_rules_were_applied
from .fx_passes.graph import nodes
from .fx_passes.graph.context import Context
from .fx_passes.pipeline import run_passes
from .fx_passes.simplify import tidy_views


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
    mutated: list[int] = []

    def load(program: Program, changes: list[int]) -> LoadedProgram:
        if program.phase == "forward":
            program.graph_break = private.graph_break_of(captured)
            mutated[:] = changes
        return LoadedProgram(program, settings)

    def compiler_of(phase: str) -> Callable[..., Any]:
        def compile_phase(module: GraphModule, _: Any) -> Any:
            program, changes = compile_graph(module, phase, settings), []
            if phase == "forward":
                private.keep_saved_tensors()
                changes = private.mutated_inputs(len(example_inputs))
            return StoredProgram(program, changes) if key else load(program, changes)

        if key:
            return private.SerializableAOTDispatchCompiler(StoredProgram, compile_phase)
        return compile_phase

    capture = private.aot_autograd(
        fw_compiler=compiler_of("forward"),
        bw_compiler=compiler_of("backward"),
        partition_fn=functools.partial(_partition, settings),
        keep_inference_input_mutations=True,
    )
    with (
        private.aot_settings(
            backward_pass_autocast="off",  # As when `backward()` is called outside autocast.
            guess_tangent_strides_as_outputs=False,  # Real gradients are far more often contiguous.
        ),
        graph_cache.serving(key, load) if key else contextlib.nullcontext(),
    ):
        compiled = capture(captured, example_inputs)
    return overlap.guarded(compiled, captured, mutated) if mutated else compiled


def compile_graph(module: GraphModule, phase: str, options: Options) -> Program:
    named = [n.target for n in module.graph.nodes if n.op in ("get_attr", "call_module")]
    context = Context(
        phase,
        private.shapes_of(module),
        functools.cache(functools.partial(_targets.target_for, strict=options.strict)),
        {name: operator.attrgetter(name)(module) for name in named},
        strict=options.strict,
        cpu_ops=frozenset(options.cpu_ops),
        fusion_must_pay=_targets.FUSION_MUST_PAY,
    )
    dump = Dump(options.dump_dir, phase)
    for name, graph in run_passes(module.graph, context, options.disable):
        dump.graph(name, graph)
    program = generate(graph, context)
    dump.program(program)
    return program


def _partition(options: Options, joint: GraphModule, inputs: Any, **settings: Any) -> Any:
    if "tidy_views" not in options.disable:
        tidy_views.remove_inner_copies(joint.graph)
    # To meet a memory budget the partitioner would draw a dropout mask again in the backward.
    is_random = any(map(nodes.is_random, joint.graph.nodes))
    with private.aot_settings(**({"activation_memory_budget": 1.0} if is_random else {})):
        return min_cut_rematerialization_partition(joint, inputs, **settings)
