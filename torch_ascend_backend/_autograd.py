"""Takes one graph through AOTAutograd or the graph cache, to a function that runs it."""

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import GraphModule

from . import _stages, _torch_private as private
from ._codegen.program import Compiled, Program
from ._codegen.python_source import layout_text
from ._runtime import graph_cache, overlap
from ._runtime.graph_cache import StoredProgram
from ._runtime.loading import LoadedProgram
from .fx_passes.graph import nodes
from .fx_passes.graph.context import Options, Rewrite
from .fx_passes.graph.nodes import tangents_of
from .fx_passes.graph.symbols import exposed_by
from .fx_passes.joint.missing_gradients import likely_missing, marked

_PASS = "missing_gradients"


def compile_with_gradient(
    module: GraphModule, inputs: Sequence[object], options: Options, annotate: Callable[..., None]
) -> Compiled:
    """`annotate` adds to the forward's program what is known only outside this graph."""
    key = graph_cache.key_for(module, inputs, options)
    joint_rewrites: list[Rewrite] = []
    mutated: list[int] = []
    spares = False  # Whether the backward takes None for an output that gets no gradient.

    def split(*joint: object, **settings: object) -> tuple[GraphModule, GraphModule]:
        nonlocal spares
        halves = _stages.split(options, joint_rewrites, *joint, **settings)  # type: ignore[arg-type]
        spares = _PASS not in options.disable and bool(likely_missing(halves[1].graph))
        return halves

    def load(program: Program, changes: list[int]) -> Callable[..., object]:
        nonlocal spares
        spares = isinstance(program, SparingProgram)  # It may come from the cache.
        if isinstance(program, SparingProgram) and program.phase == "backward":
            return SparingBackward(program, options)
        if program.phase == "forward":
            program = copy.copy(program)  # The cache keeps it as it was.
            annotate(program)
            mutated[:] = changes
        return LoadedProgram(program, options)

    def compiler_of(phase: str) -> Callable[..., object]:
        def compile_phase(half: GraphModule, _: object) -> object:
            program, changes = _stages.compile_graph(half, phase, options), []
            program = spared(program, half, options) if spares else program
            if phase == "forward":
                program.rewrites[:0] = joint_rewrites
                private.keep_saved_tensors()
                changes = private.mutated_inputs(len(inputs))
            return StoredProgram(program, changes) if key else load(program, changes)

        storing = private.SerializableAOTDispatchCompiler(StoredProgram, compile_phase)  # type: ignore[arg-type]
        return storing if key else compile_phase

    compilers = {"fw_compiler": compiler_of("forward"), "bw_compiler": compiler_of("backward")}
    compilers |= {"partition_fn": split}
    capture = private.aot_autograd(**compilers, keep_inference_input_mutations=True)
    with (
        private.aot_settings(
            backward_pass_autocast="off",  # As when `backward()` is called outside autocast.
            graphsafe_rng_functionalization=False,  # Or a checkpoint has generators of its own.
            guess_tangent_strides_as_outputs=False,  # Real gradients are far more often contiguous.
        ),
        graph_cache.serving(key, load) if key else contextlib.nullcontext(),
    ):
        compiled = capture(module, inputs)
    compiled = _sparing(compiled) if spares else compiled
    return overlap.guarded(compiled, module, mutated) if mutated else compiled


@dataclass
class SparingProgram(Program):
    """A backward that is spared the zeros for outputs with no gradient, or its forward.

    Such a graph has two backwards. Each call takes the one for the gradients that it is given.
    """

    zeros: str = ""  # Defines `fill(args, skipped)`, which puts zeros in place of None.
    missing: tuple[int, ...] = ()
    lean: Program | None = None  # For when the arguments at `missing` are all None.


def spared(program: Program, module: GraphModule, options: Options) -> SparingProgram:
    if program.phase == "forward":
        return SparingProgram(**vars(program))
    inputs, missing = module.graph.find_nodes(op="placeholder"), likely_missing(module.graph)
    lean = _stages.compile_graph(marked(module), program.phase, options)
    helps = any(rewrite.pass_name == _PASS for rewrite in lean.rewrites)
    zeros, at = _zeros_source(module), tuple(map(inputs.index, missing))
    return SparingProgram(**vars(program), zeros=zeros, missing=at, lean=lean if helps else None)


def _zeros_source(backward: GraphModule) -> str:
    inputs, tangents = backward.graph.find_nodes(op="placeholder"), tangents_of(backward.graph)
    found = ((at, exposed_by(node)) for at, node in enumerate(inputs) if node not in tangents)
    sizes = {symbol: how.format(f"args[{at}]") for at, own in found for symbol, how in own.items()}
    lines = ["import math", "import torch", "def fill(args, skipped):"]
    for node in tangents:
        at, value = inputs.index(node), nodes.traced(node)
        where = f"dtype={value.dtype}, device={str(value.device)!r}"
        lines.append(f"    if args[{at}] is None and {at} not in skipped:")
        lines += [f"        {symbol} = {text}" for symbol, text in sizes.items()]
        lines += [f"        args[{at}] = torch.empty_strided({layout_text(node)}, {where}).zero_()"]
    return "\n".join(lines)


class SparingBackward:
    def __init__(self, program: SparingProgram, options: Options) -> None:
        self._boxed_call = True
        self._missing = program.missing if program.lean else ()
        programs = {True: program.lean or program, False: program}
        # One that never runs builds no kernels.
        self._loaded = functools.cache(lambda is_lean: LoadedProgram(programs[is_lean], options))
        namespace: dict[str, Callable[..., None]] = {}
        exec(compile(program.zeros, "<ascend missing gradients>", "exec"), namespace)
        self._fill = namespace["fill"]

    def __call__(self, args: list[object]) -> object:
        is_lean = all(args[position] is None for position in self._missing)
        self._fill(args, self._missing if is_lean else ())
        return self._loaded(is_lean)(args)


def _sparing(compiled: Compiled) -> Compiled:
    def forward(*args: object) -> Sequence[object]:  # With `wraps`, an older Dynamo unwraps it.
        private.leave_missing_gradients(outputs := compiled(*args), args)
        return outputs

    return forward
