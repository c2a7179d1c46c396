"""Spares a backward the zeros that autograd makes for outputs that get no gradient.

Such a graph has two backwards. Each call takes the one for the gradients that it is given.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.fx import GraphModule

from . import _stages
from ._codegen.program import Program
from ._codegen.python_source import sizes_text
from ._options import Options
from ._runtime.loading import LoadedProgram
from ._torch_private.tangents import leave_missing_gradients
from .fx_passes.graph import modules, nodes
from .fx_passes.graph.symbols import exposed_by
from .fx_passes.joint.missing_gradients import MISSING, likely_missing, tangents_of

Compiled = Callable[..., Sequence[object]]
NAME = "missing_gradients"


@dataclass
class SparingProgram(Program):
    """A backward that takes None for a gradient, or the forward that goes with one."""

    zeros: str = ""  # Defines `fill(args, skipped)`, which puts zeros in place of None.
    missing: tuple[int, ...] = ()
    lean: Program | None = None  # For when the arguments at `missing` are all None.


def applies_to(backward: GraphModule, options: Options) -> bool:
    return NAME not in options.disable and bool(likely_missing(backward.graph))


def spared(program: Program, module: GraphModule, options: Options) -> SparingProgram:
    if program.phase == "forward":
        return SparingProgram(**vars(program))
    graph = modules.copy_of(module.graph)
    inputs, missing = graph.find_nodes(op="placeholder"), likely_missing(graph)
    for tangent in missing:
        tangent.meta[MISSING] = True
    marked = modules.rebuilt(module, graph, modules.attributes_of(module))
    lean = _stages.compile_graph(marked, program.phase, options)
    has_worked = any(rewrite.pass_name == NAME for rewrite in lean.rewrites)
    return SparingProgram(
        **vars(program),
        zeros=_zeros_source(module),
        missing=tuple(map(inputs.index, missing)),
        lean=lean if has_worked else None,
    )


def _zeros_source(backward: GraphModule) -> str:
    inputs, tangents = backward.graph.find_nodes(op="placeholder"), tangents_of(backward.graph)
    sizes = {
        symbol: how.format(f"args[{position}]")
        for position, node in enumerate(inputs)
        if node not in tangents
        for symbol, how in exposed_by(node).items()
    }
    lines = ["import math", "import torch", "def fill(args, skipped):"]
    for node in tangents:
        at, value = inputs.index(node), nodes.traced(node)
        layout = f"{sizes_text(nodes.shape_of(node))}, {sizes_text(nodes.strides_of(node))}"
        where = f"dtype={value.dtype}, device={str(value.device)!r}"
        lines.append(f"    if args[{at}] is None and {at} not in skipped:")
        lines += [f"        {symbol} = {text}" for symbol, text in sizes.items()]
        lines.append(f"        args[{at}] = torch.empty_strided({layout}, {where}).zero_()")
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


def sparing(compiled: Compiled) -> Compiled:
    @functools.wraps(compiled)
    def forward(*args: object) -> Sequence[object]:
        outputs = compiled(*args)
        leave_missing_gradients(outputs, args)
        return outputs

    return forward
