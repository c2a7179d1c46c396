"""`explain`: runs a function compiled, reports what happened, and puts everything back."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from .._codegen.program import EagerOp
from .._common.notices import Cause
from .._optimize.model import is_optimized
from .._runtime.kernel_site import KernelSite
from .._runtime.recordings import Recording, record
from .._torch_private import frames, ignoring_subclasses
from .._torch_private.frames import Place
from .._tracing import skipped
from .reachable import reachable_from
from .records import GraphBreak, KernelLaunch, Replay
from .report import Report
from .snapshot import Snapshot

_NO_GRAPH = Cause.NOT_TRACED.because(
    "Dynamo gave this backend no graph: it found no operators, skipped the function, "
    "or the function was compiled for another backend"
)


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Report how `fn(*args, **kwargs)` compiles, and its backward if anything needs a gradient.

    `fn` may be compiled or optimized already, and then its options apply. No input, parameter,
    buffer, `.grad` or random state is changed.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, not {type(fn).__name__}")
    is_compiled = frames.is_compiled(fn) or is_optimized(fn)
    compiled = fn if is_compiled else torch.compile(fn, backend="ascend")
    with (
        Snapshot((fn, args, kwargs)) as snapshot,
        record(snapshot.add) as recording,
        frames.watching_graph_breaks() as breaks,
    ):
        _run_backward(compiled(*args, **kwargs))
    reached = list(reachable_from((fn, args, kwargs)))
    if not (recording.runs or recording.uncompiled or skipped.known(recording.skipped, reached)):
        recording.uncompiled.append(EagerOp("the whole function", "forward", _NO_GRAPH, None))
    return report_of(recording, breaks, reached)


def report_of(
    recording: Recording, breaks: Iterable[Place] = (), reached: Iterable[object] = ()
) -> Report:
    kernels: list[KernelLaunch] = []
    eager_ops = list(recording.uncompiled)
    rewrites = list(recording.rewrites)
    places = list(breaks)
    replays = []
    launches_of = functools.cache(_launches_of)  # Each layer runs the same sites.
    for loaded in recording.runs:
        program = loaded.program
        if replayer := loaded.replayer:
            replays.append(Replay(program.phase, replayer.reason is None, replayer.reason))
        eager_ops += program.eager_ops
        rewrites += program.rewrites
        if program.graph_break:
            places.append(program.graph_break)
        for site in loaded.sites:
            if reason := site.replaced_because:
                operators = site.plan.operators
                eager_ops += [EagerOp(op, program.phase, reason, line) for op, line in operators]
            else:
                kernels += launches_of(site, program.phase)
    graph_breaks = [GraphBreak(*place) for place in dict.fromkeys(places)]
    uncompiled = skipped.known(recording.skipped, reached)
    return Report(kernels, eager_ops, rewrites, graph_breaks, replays, uncompiled)


def _launches_of(site: KernelSite, phase: str) -> list[KernelLaunch]:
    """On an NPU, adding up partial results is a launch of its own."""
    plan = site.plan
    launch = KernelLaunch(
        name=plan.kernel.name,
        phase=phase,
        target=plan.target.name,
        ops=[op for op, _ in plan.operators],
        source=plan.target.source(plan.kernel),
        lines=list(plan.kernel.comments),
        ends_because=plan.ends_because,
        choice=site.choice,
    )
    if plan.target.stages_are_launches and len(plan.kernel.stages) > 1:
        return [launch, replace(launch, name=f"{launch.name}_finish", ops=[])]
    return [launch]


def _run_backward(result: object) -> None:
    """Run the backward of every result that has one, without touching any `.grad`."""
    tensors = [x for x in reachable_from(result) if isinstance(x, Tensor)]
    roots = [x for x in tensors if x.grad_fn is not None]
    leaves = _leaves_behind(roots)
    if not leaves:
        return
    with ignoring_subclasses():
        ones = [torch.ones(root.shape, dtype=root.dtype, device=root.device) for root in roots]
        try:
            # Retained, because the inputs may belong to a graph that the caller still needs.
            torch.autograd.grad(roots, leaves, ones, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            # `fn` may have run its own backward, which is in the report already. Only these words
            # tell that apart, until autograd can be asked whether a graph has been freed.
            if "backward through the graph a second time" not in str(error):
                raise


def _leaves_behind(roots: list[Tensor]) -> list[Tensor]:
    leaves = []
    seen = set()
    pending = [root.grad_fn for root in roots]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
        if hasattr(node, "variable"):
            leaves.append(node.variable)
    return leaves
