"""Follows what Dynamo does with each Python frame, which it never tells a backend."""

import contextlib
import inspect
import logging
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame, exc
from torch.fx import GraphModule

from ..kernels.notices import log

Place = tuple[str, str | None]  # A reason, and the user's line.
TORCH_FOLDER = torch.__path__[0] + "/"
_CHECKPOINT_CALL = re.compile(r"checkpoint\w*\(")
_LOOP = re.compile(r"in a for/while loop\n<FrameSummary file (.*), line (\d+) in ")


class Ending(NamedTuple):
    """Why tracing ended, and where."""

    reason: str
    line: str | None
    is_in_checkpoint: bool = False


@dataclass
class Attempt:
    """One try at compiling a frame."""

    code: CodeType
    modules: list[torch.nn.Module]  # Those being called, and those that the frame names.
    is_outermost: bool  # Whether it is the function that the user compiled.
    failure: Ending | None = None  # If set, the frame runs in eager from now on.
    is_at_limit: bool = False
    breaks: list[Ending] = field(default_factory=list)


def follow(backend: str, during: Callable[..., Any], after: Callable[[Attempt], None]) -> None:
    """For the frames that are compiled for `backend`. Other backends' are left alone."""
    underway, breaks, start = contextlib.ExitStack(), torch._dynamo.utils.graph_break_reasons, 0
    logger, in_loop = convert_frame.log, list[Ending]()

    @_contained()
    def begin(*_: object) -> None:
        nonlocal start
        start = len(breaks)
        if attempt := _current(backend):
            underway.enter_context(during(attempt.code))
            if torch.__version__ < "2.13":  # Only a debug message tells of a break in a loop.
                _read_debug(logger, underway, in_loop)

    @_contained()
    def end(*_: object) -> None:
        error = sys.exc_info()[1]
        underway.close()
        if attempt := _current(backend):
            attempt.breaks = [ending_of(own.reason, own.user_stack) for own in breaks[start:]]
            attempt.failure = in_loop.pop() if in_loop else None
            if isinstance(error, exc.Unsupported | exc.UserError):
                cause = error.__cause__ if isinstance(error.__cause__, exc.Unsupported) else error
                attempt.failure = ending_of(str(cause), getattr(cause, "real_stack", None) or ())
            after(attempt)

    def logged(record: logging.LogRecord) -> bool:
        is_limit = str(record.msg).startswith("torch._dynamo hit config.")
        with _contained():
            if is_limit and (attempt := _current(backend)):
                last = record.getMessage().partition("last reason: ")[2].partition("\n")[0]
                guard = (last.partition(": ")[2] or last).partition("  #")[0].strip()
                attempt.failure, attempt.is_at_limit = Ending(guard, None), True
                after(attempt)
        return True

    handler = torch._dynamo.callback_handler
    handler.start_callbacks = _Lasting(begin, handler.start_callbacks)
    handler.end_callbacks = _Lasting(end, handler.end_callbacks)
    logger.addFilter(logged)


def _read_debug(logger: logging.Logger, until: contextlib.ExitStack, loops: list[Ending]) -> None:
    def read(record: logging.LogRecord, shown: int = logger.getEffectiveLevel()) -> bool:
        if (error := sys.exc_info()[1]) and (place := _LOOP.search(str(error))):
            cause, here = error.__cause__, traceback.FrameSummary(place[1], int(place[2]), "")
            reason = str(cause or "Data-dependent branching")
            loops[:] = [ending_of(reason, getattr(cause, "real_stack", None) or [here])]
        return record.levelno >= shown

    until.callback(logger.removeFilter, read)
    until.callback(logger.setLevel, logger.level)
    logger.addFilter(read)
    logger.setLevel(logging.DEBUG)


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Looking at a user's objects may raise, which is no reason for compiling to fail."""
    try:
        yield
    except Warning:
        raise
    except Exception:
        log.info("what Dynamo did with a frame could not be followed", exc_info=True)


class _Lasting(list[Callable[..., None]]):
    """Dynamo's callbacks, and one of ours that `torch.compiler.reset` does not drop."""

    def __init__(self, ours: Callable[..., None], others: Sequence[Callable[..., None]]) -> None:
        # A backward may compile inside a compiled function. To trace `ours` then would deadlock.
        super().__init__([torch._dynamo.disable(ours), *others])

    def clear(self) -> None:
        del self[1:]


def _current(backend: str) -> Attempt | None:
    entry = convert_frame.CatchErrorsWrapper.__call__.__code__
    outer = [frame for frame, _ in traceback.walk_stack(sys._getframe())]
    if (depth := next((n for n, own in enumerate(outer) if own.f_code is entry), None)) is None:
        return None
    compiler, frame = (outer[depth].f_locals[name] for name in ("self", "frame"))
    may_fall_back = False  # With `fullgraph` a failure is an error.
    while not hasattr(compiler, "compiler_name") and compiler is not None:
        may_fall_back |= isinstance(compiler, convert_frame.ConvertFrame)
        names = "_torchdynamo_orig_backend", "_torchdynamo_orig_callable"
        compiler = next((getattr(compiler, n) for n in names if hasattr(compiler, n)), None)
    if getattr(compiler, "compiler_name", None) != backend or not may_fall_back:
        return None
    outer, code = outer[depth + 1 :], frame.f_code
    # Only torch's frames are read, since reading a frame's variables keeps them alive.
    calls = [own.f_locals["self"] for own in outer if own.f_code.co_name == "_call_impl"]
    named = [*frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)]
    named += [own.__self__ for own in named if inspect.ismethod(own)]
    files = (own.f_code.co_filename for own in outer)
    first = next((f for f in files if not f.startswith(TORCH_FOLDER) or "eval_frame" in f), "")
    modules = [own for own in (*calls, *named) if issubclass(type(own), torch.nn.Module)]
    return Attempt(code, modules, is_outermost=first.startswith(TORCH_FOLDER))


def cost_of_compiling() -> tuple[int, float]:
    """The graphs that Dynamo has made so far, and the seconds spent, backwards included."""
    times = torch._dynamo.utils.compilation_time_metrics
    spent = [*times.get("_compile.compile_inner", ()), *times.get("backward._backward_impl", ())]
    return torch._dynamo.utils.counters["stats"]["unique_graphs"], sum(spent)


def is_disabled(function: object) -> bool:
    return bool(getattr(function, "_torchdynamo_disable", False))


def ending_of(reason: str, stack: Sequence[traceback.FrameSummary]) -> Ending:
    """In a sentence or two, and at the innermost line outside torch."""
    lines = [line.strip() for line in reason.strip().splitlines()]
    detail = [line.removeprefix("Explanation: ") for line in lines if line.startswith("Explan")]
    own = [frame for frame in stack if not frame.filename.startswith(TORCH_FOLDER)]
    line = next((f"{f.filename}:{f.lineno}: {f.line}" for f in (own or stack)[-1:]), None)
    is_in_checkpoint = any(_CHECKPOINT_CALL.search(frame.line or "") for frame in stack)
    return Ending(": ".join([*lines[:1], *detail[:1]]), line, is_in_checkpoint)


def graph_break_of(module: GraphModule) -> Place | None:
    """Why Dynamo ended this graph early, and where."""
    own = getattr(module, "compile_subgraph_reason", None)
    return ending_of(own.reason, own.user_stack)[:2] if own and own.graph_break else None


@contextlib.contextmanager
def watching_graph_breaks() -> Iterator[list[Place]]:
    """Collects the breaks that Dynamo meets, those that leave no graph included."""
    seen, found = torch._dynamo.utils.graph_break_reasons, list[Place]()
    counted = torch._dynamo.utils.counters["graph_break"]
    start, before = len(seen), dict(counted)
    yield found
    found += [ending_of(own.reason, own.user_stack)[:2] for own in seen[start:] if own.graph_break]
    fresh = [ending_of(why, ()).reason for why, n in counted.items() if n > before.get(why, 0)]
    found += [(reason, None) for reason in fresh if reason not in dict(found)]


def is_compiled(function: object) -> bool:
    """Whether `function` came from `torch.compile`, or is a module compiled in place."""
    if isinstance(function, torch.nn.Module):
        wrapped = isinstance(function, torch._dynamo.OptimizedModule)
        return wrapped or function._compiled_call_impl is not None
    return hasattr(function, "_torchdynamo_orig_callable")
