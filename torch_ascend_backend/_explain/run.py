"""`explain`: runs a function compiled, reports what happened, and puts everything back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .. import _torch_private as private
from .._codegen.program import EagerOp
from .._runtime import recordings
from .._torch_private.basics import ignoring_subclasses
from .._tracing import skipped
from ..kernels.reasons import Cause
from .report import GraphBreak, KernelLaunch, Replay, Report
from .snapshot import Snapshot, reachable_from


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Report how `fn(*args, **kwargs)` compiles, and its backward if anything needs a gradient.

    `fn` may be compiled already, and then its options apply. No input, parameter, buffer, `.grad`
    or random state is changed.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, not {type(fn).__name__}")
    compiled = fn if private.is_compiled(fn) else torch.compile(fn, backend="ascend")
    with (
        Snapshot((fn, args, kwargs)) as snapshot,
        recordings.record(snapshot.add) as recording,
        private.watching_graph_breaks() as breaks,
    ):
        _run_backward(compiled(*args, **kwargs))
    reached = list(reachable_from((fn, args, kwargs)))
    if not (recording.runs or recording.uncompiled or skipped.known(recording.skipped, reached)):
        reason = "Dynamo gave this backend no graph: it found no operators, skipped the function, "
        reason += "or the function was compiled for another backend"
        recording.uncompiled.append(
            EagerOp("the whole function", "forward", Cause.NOT_TRACED.because(reason), None)
        )
    return report_of(recording, breaks, reached)


def report_of(
    recording: recordings.Recording,
    breaks: Iterable[tuple[str, str | None]] = (),
    reached: Iterable[object] = (),
) -> Report:
    kernels, eager_ops, rewrites, found = [], list(recording.uncompiled), [], list(breaks)
    replays, source_of = [], functools.cache(lambda site: site.plan.target.source(site.plan.kernel))
    for loaded in recording.runs:
        program = loaded.program
        if replayer := loaded.replayer:
            replays.append(Replay(program.phase, replayer.reason is None, replayer.reason))
        eager_ops += program.eager_ops
        rewrites += program.rewrites
        found += [program.graph_break] if program.graph_break else []
        for site in loaded.sites:
            plan, phase = site.plan, program.phase
            if reason := site.replaced_because:
                eager_ops += [EagerOp(op, phase, reason, line) for op, line in plan.operators]
                continue
            kernel, target = plan.kernel, plan.target
            shared = (source_of(site), list(kernel.comments), plan.ends_because, site.choice)
            operators = [op for op, _ in plan.operators]
            kernels.append(KernelLaunch(kernel.name, phase, target.name, operators, *shared))
            if target.stages_are_launches and len(kernel.stages) > 1:
                kernels.append(
                    KernelLaunch(f"{kernel.name}_finish", phase, target.name, [], *shared)
                )
    graph_breaks = [GraphBreak(*own) for own in dict.fromkeys(found)]
    uncompiled = skipped.known(recording.skipped, reached)
    return Report(kernels, eager_ops, rewrites, graph_breaks, replays, uncompiled)


def _run_backward(result: object) -> None:
    roots = [x for x in reachable_from(result) if isinstance(x, Tensor) and x.grad_fn is not None]
    leaves, seen, pending = [], set(), [root.grad_fn for root in roots]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
            leaves += [step.variable] if hasattr(step, "variable") else []
    if not leaves:
        return
    with ignoring_subclasses():
        ones = [torch.ones(root.shape, dtype=root.dtype, device=root.device) for root in roots]
        try:
            # Retained, because the inputs may belong to a graph that the caller still needs.
            torch.autograd.grad(roots, leaves, ones, retain_graph=True, allow_unused=True)
        except RuntimeError as error:
            if "backward through the graph a second time" not in str(error):
                raise  # Otherwise `fn` has run its own backward, which is in the report already.
