"""`explain`: runs a function compiled, reports what happened, and puts everything back."""

import collections
import contextlib
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._codegen.program import EagerOp
from .._runtime.recordings import Recording, record
from .._runtime.support import distinct_cells
from .._torch_private import frames, ignoring_subclasses, set_versions
from .._torch_private.frames import Place
from .._tracing import skipped
from ..kernels.notices import Cause
from .report import GraphBreak, KernelLaunch, Replay, Report

Objects = Iterable[object]
_MAX_OBJECTS = 200_000


def explain(fn: Callable[..., object], /, *args: object, **kwargs: object) -> Report:
    """Report how `fn(*args, **kwargs)` compiles, and its backward if anything needs a gradient.

    `fn` may be compiled already, and then its options apply. No input, parameter, buffer, `.grad`
    or random state is changed.
    """
    if not callable(fn):
        raise TypeError(f"explain takes a function or a module, not {type(fn).__name__}")
    compiled = fn if frames.is_compiled(fn) else torch.compile(fn, backend="ascend")
    with (
        Snapshot((fn, args, kwargs)) as snapshot,
        record(snapshot.add) as recording,
        frames.watching_graph_breaks() as breaks,
    ):
        _run_backward(compiled(*args, **kwargs))
    reached = list(reachable_from((fn, args, kwargs)))
    if not (recording.runs or recording.uncompiled or skipped.known(recording.skipped, reached)):
        reason = "Dynamo gave this backend no graph: it found no operators, skipped the function, "
        reason += "or the function was compiled for another backend"
        whole = EagerOp("the whole function", "forward", Cause.NOT_TRACED.because(reason), None)
        recording.uncompiled.append(whole)
    return report_of(recording, breaks, reached)


def report_of(recording: Recording, breaks: Iterable[Place] = (), reached: Objects = ()) -> Report:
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
                kernels.append(replace(kernels[-1], name=f"{kernel.name}_finish", ops=[]))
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


def reachable_from(root: object) -> Iterator[object]:
    """What `root` holds in containers, attributes, closures and the globals that its code names."""
    seen: dict[int, object] = {}
    pending = collections.deque([root])
    while pending and len(seen) < _MAX_OBJECTS:
        item = pending.popleft()
        is_leaf = isinstance(item, str | int | float | type | types.ModuleType)
        if not is_leaf and id(item) not in seen:
            seen[id(item)] = item
            yield item
            pending += _held_by(item)


def _held_by(item: object) -> list[object]:
    if isinstance(item, Tensor):
        return []
    if isinstance(item, dict):
        return [*item.keys(), *item.values()]
    if isinstance(item, list | tuple | set | collections.deque):
        return list(item)
    if isinstance(item, types.MethodType):
        return [item.__self__, item.__func__]
    if isinstance(item, functools.partial):
        return [item.func, item.args, item.keywords]
    if isinstance(item, types.FunctionType):
        if wrapped := getattr(item, "__wrapped__", None):
            return [wrapped]
        if item.__globals__.get("__name__", "").partition(".")[0] == "torch":
            return []
        held = [item.__globals__.get(name) for name in _names_in(item.__code__)]
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # Not assigned yet.
                held.append(cell.cell_contents)
        return [*held, item.__defaults__, item.__kwdefaults__]
    return list(getattr(item, "__dict__", {}).values())


def _names_in(code: types.CodeType) -> list[str]:
    inner = (own for own in code.co_consts if isinstance(own, types.CodeType))
    return [*code.co_names, *(name for own in inner for name in _names_in(own))]


class Snapshot(contextlib.ExitStack):
    """Saves the tensors and the random state that can be reached, and restores them on exit."""

    def __init__(self, root: object) -> None:
        super().__init__()
        self._saved: set[int] = set()
        self.callback(random.setstate, random.getstate())
        self.callback(torch.set_rng_state, torch.get_rng_state())
        if numpy := sys.modules.get("numpy"):
            self.callback(numpy.random.set_state, numpy.random.get_state())
        for device in (getattr(torch, name, None) for name in ("npu", "cuda")):
            if device and device.is_initialized():
                self.callback(device.set_rng_state_all, device.get_rng_state_all())
        self.add(list(reachable_from(root)))

    def add(self, items: Iterable[object]) -> None:
        for item in items:
            if id(item) in self._saved:
                continue
            if isinstance(item, Tensor):
                self._saved.add(id(item))
                with ignoring_subclasses():
                    self._save_tensor(item)
            elif isinstance(item, torch.Generator):
                self.callback(item.set_state, item.get_state())
            elif isinstance(item, torch.nn.Module):  # It may assign a new tensor to a name.
                for table in (item._parameters, item._buffers):
                    self.callback(_refill, table, dict(table))
            elif isinstance(item, torch.optim.Optimizer):  # A first step creates its state.
                self.callback(_refill, item.state, {k: dict(v) for k, v in item.state.items()})

    def _save_tensor(self, tensor: Tensor) -> None:
        if tensor.is_leaf or tensor.retains_grad:
            self.callback(setattr, tensor, "grad", tensor.grad)
            self.add([tensor.grad])
        if not tensor.is_meta and tensor.layout == torch.strided and not tensor.is_nested:
            version = None if tensor.is_inference() else tensor._version
            copy = tensor.detach().to("cpu", copy=True)
            self.callback(_restore, tensor, tensor.data, copy, version)


def _refill(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    table.clear()
    table.update(content)


def _restore(tensor: Tensor, data: Tensor, copy: Tensor, version: int | None) -> None:
    # Whatever its version says: batch norm and `.data` change a tensor without counting.
    with ignoring_subclasses(), torch.inference_mode(version is None):
        if not torch.equal(data.cpu(), copy):
            distinct_cells(data, data.stride()).copy_(distinct_cells(copy, data.stride()))
        if (tensor.shape, tensor.stride()) != (data.shape, data.stride()):
            tensor.data = data
        if version is not None and tensor._version != version:
            set_versions((tensor,), (version,))
