"""Follows what Dynamo does with each Python frame, which it never tells a backend.

A backend is given graphs, and hears nothing of a frame that Dynamo gives up. Dynamo's start and end
callbacks do run for such a frame, but are not told which one it is, so they find it on the stack.
A callback that was given the frame and its outcome would retire most of this module.
"""

import contextlib
import inspect
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from .._common.notices import log
from .features import FRAMES

_convert_frame = FRAMES.needs("torch._dynamo.convert_frame:")
_ConvertFrame = FRAMES.needs("torch._dynamo.convert_frame:ConvertFrame")
_CatchErrorsWrapper = FRAMES.needs("torch._dynamo.convert_frame:CatchErrorsWrapper")
_exceeds_limit = FRAMES.needs("torch._dynamo.convert_frame:exceeds_recompile_limit")
_callback_handler = FRAMES.needs("torch._dynamo:callback_handler")
_Unsupported = FRAMES.needs("torch._dynamo.exc:Unsupported")
_UserError = FRAMES.needs("torch._dynamo.exc:UserError")
_OptimizedModule = FRAMES.needs("torch._dynamo:OptimizedModule")
_Translator = FRAMES.needs("torch._dynamo.symbolic_convert:InstructionTranslatorBase")
_CheckpointVariable = FRAMES.needs(
    "torch._dynamo.variables.higher_order_ops:CheckpointHigherOrderVariable"
)
_graph_breaks = FRAMES.needs("torch._dynamo.utils:graph_break_reasons", [])
_guard_failures = FRAMES.needs("torch._dynamo.utils:guard_failures")
_counters = FRAMES.needs("torch._dynamo.utils:counters", {"graph_break": {}})
_compile_times = FRAMES.needs("torch._dynamo.utils:compilation_time_metrics")

Place = tuple[str, str | None]  # A reason, and the user's line.
TORCH_FOLDER = torch.__path__[0] + "/"
_FAILED_GUARD = re.compile(r"\S+/(?P<compile>\d+): (?P<guard>.*)")  # As in "0/7: word == 'a'".


class Ending(NamedTuple):
    """Why tracing ended, and where."""

    reason: str
    line: str | None

    @property
    def place(self) -> Place:
        return self.reason, self.line


@dataclass
class Attempt:
    """One try at compiling a frame."""

    code: CodeType
    modules: list[torch.nn.Module]  # Those being called, from the innermost, and those it names.
    is_outermost: bool  # Whether it is the function that the user compiled.
    failure: Ending | None = None  # If set, the frame runs in eager from now on.
    is_at_limit: bool = False
    lost_a_checkpoint: bool = False  # Whether one could not be traced, and runs whole in eager.
    breaks: list[Ending] = field(default_factory=list)


During = Callable[[Attempt], contextlib.AbstractContextManager[Any]]


@FRAMES.or_else(lambda: None)
def follow(backend: str, during: During, after: Callable[[Attempt], None]) -> None:
    """For the frames that are compiled for `backend`. Other backends' are left alone."""
    follower = _Follower(backend, during, after)
    handler = _callback_handler
    handler.start_callbacks = _Lasting(follower.begin, handler.start_callbacks)
    handler.end_callbacks = _Lasting(follower.end, handler.end_callbacks)
    # At the recompile limit Dynamo gives up before it runs any callback.
    _convert_frame.exceeds_recompile_limit = follower.exceeds_recompile_limit
    _CheckpointVariable.call_function = follower.for_checkpoints(_CheckpointVariable.call_function)
    if torch.__version__ < "2.13":
        _Translator.maybe_has_backedge = follower.for_loops(_Translator.maybe_has_backedge)


class _Follower:
    """Dynamo compiles one frame at a time, under its lock."""

    def __init__(self, backend: str, during: During, after: Callable[[Attempt], None]) -> None:
        self._backend = backend
        self._during = during
        self._after = after
        self._underway = contextlib.ExitStack()
        self._earlier_breaks = 0
        self._break_in_loop: Ending | None = None
        self._lost_a_checkpoint = False

    def begin(self, *_: object) -> None:
        self._earlier_breaks = len(_graph_breaks)
        self._break_in_loop = None
        self._lost_a_checkpoint = False
        with _contained():
            if attempt := _current_attempt(self._backend):
                self._underway.enter_context(self._during(attempt))

    def end(self, *_: object) -> None:
        error = sys.exc_info()[1]  # Dynamo calls this from a `finally`.
        with _contained():
            self._underway.close()
            if attempt := _current_attempt(self._backend):
                attempt.breaks = _breaks_after(self._earlier_breaks)
                attempt.failure = _failure_of(error) or self._break_in_loop
                attempt.lost_a_checkpoint = self._lost_a_checkpoint
                self._after(attempt)

    def exceeds_recompile_limit(self, *args: object, **kwargs: object) -> tuple[bool, str]:
        """Gives Dynamo's own answer."""
        answer = _exceeds_limit(*args, **kwargs)
        with _contained():
            if answer[0] and (attempt := _current_attempt(self._backend)):
                attempt.failure = Ending(_last_failed_guard(attempt.code), None)
                attempt.is_at_limit = True
                self._after(attempt)
        return answer

    def for_checkpoints(self, trace_checkpoint: Callable[..., object]) -> Callable[..., object]:
        """A graph break's record does not say whether it came from inside a checkpoint."""

        def watched(*args: object, **kwargs: object) -> object:
            try:
                return trace_checkpoint(*args, **kwargs)
            except _Unsupported:
                self._lost_a_checkpoint = True
                raise

        return watched

    def for_loops(self, is_in_loop: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """At each graph break Dynamo asks whether it is in a loop, and if so skips the frame.

        From torch 2.13 on `end` sees that as an exception, so dropping older releases retires this.
        """

        def watched(translator: Any) -> bool:
            if not is_in_loop(translator):
                return False
            with _contained():
                # Of all breaks, only a branch on a tensor raises nothing.
                branch = ending_of("Data-dependent branching", [translator.frame_summary()])
                self._break_in_loop = _failure_of(sys.exc_info()[1]) or branch
            return True

        return watched


class _Lasting(list[Callable[..., None]]):
    """Dynamo's callbacks, and one of ours that `torch.compiler.reset` does not drop."""

    def __init__(self, ours: Callable[..., None], others: Sequence[Callable[..., None]]) -> None:
        # A backward may compile inside a compiled function. To trace `ours` then would deadlock.
        super().__init__([torch.compiler.disable(ours), *others])

    def clear(self) -> None:
        del self[1:]


@contextlib.contextmanager
def _contained() -> Iterator[None]:
    """Looking at a user's objects may raise, which is no reason for compiling to fail."""
    try:
        yield
    except Warning:
        raise
    except Exception:
        log.info("what Dynamo did with a frame could not be followed", exc_info=True)


@FRAMES.or_else(bool)
def is_whole_function(module: GraphModule) -> bool:
    """Whether the graph that is being compiled is all of what was given to `torch.compile`."""
    stack = _stack_from_dynamos_entry()
    if not stack or graph_break_of(module):
        return False
    return _is_outermost(stack[1:])


def running() -> Iterator[FrameType]:
    """Python's frames, from the caller's own outwards.

    Do not keep the first of them. A frame that holds itself is a reference cycle, which keeps the
    variables of all its callers, such as a model's logits, until Python next collects garbage.
    """
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _stack_from_dynamos_entry() -> list[FrameType]:
    """Outwards. It is empty unless Dynamo is compiling a frame."""
    entry = _CatchErrorsWrapper.__call__.__code__
    return list(itertools.dropwhile(lambda frame: frame.f_code is not entry, running()))


@FRAMES.or_else(lambda: None)
def _frame_for(backend: str) -> tuple[Any, list[FrameType]] | None:
    """The frame that Dynamo is compiling for `backend`, and its callers from the innermost."""
    stack = _stack_from_dynamos_entry()
    if not stack:  # The callbacks also run when a backward is compiled.
        return None
    entry, *callers = stack
    wrapper, compiled = (entry.f_locals[name] for name in entry.f_code.co_varnames[:2])
    return (compiled, callers) if may_fall_back(wrapper, backend) else None


def may_fall_back(compiler: Any, backend: str) -> bool:
    """Whether Dynamo's wrappers lead to `backend`, and a failure is no error: no `fullgraph`."""
    catches_failures = False
    while compiler is not None and not hasattr(compiler, "compiler_name"):
        catches_failures |= isinstance(compiler, _ConvertFrame)
        older_name = getattr(compiler, "_torchdynamo_orig_callable", None)
        compiler = getattr(compiler, "_torchdynamo_orig_backend", older_name)
    return catches_failures and getattr(compiler, "compiler_name", None) == backend


def _current_attempt(backend: str) -> Attempt | None:
    found = _frame_for(backend)
    if found is None:
        return None
    frame, callers = found
    return Attempt(frame.f_code, _modules_around(frame, callers), _is_outermost(callers))


def _modules_around(frame: Any, callers: list[FrameType]) -> list[torch.nn.Module]:
    # Of the callers only torch's are read, since reading a frame's variables keeps them alive.
    called = [caller.f_locals["self"] for caller in callers if calls_a_module(caller)]
    named = [*frame.f_locals.values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    owners = [value.__self__ for value in named if inspect.ismethod(value)]
    candidates: list[Any] = [*called, *named, *owners]
    return [value for value in candidates if issubclass(type(value), torch.nn.Module)]


def calls_a_module(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_call_impl"


def _is_outermost(callers: list[FrameType]) -> bool:
    """Whether only torch's code lies between the frame and `torch.compile`'s wrapper."""
    for caller in callers:
        file = caller.f_code.co_filename
        if not file.startswith(TORCH_FOLDER):
            return False
        if "eval_frame" in file:
            return True
    return False


@FRAMES.or_else(list)
def _breaks_after(earlier: int) -> list[Ending]:
    return [ending_of(found.reason, found.user_stack) for found in _graph_breaks[earlier:]]


def _failure_of(error: BaseException | None) -> Ending | None:
    if not isinstance(error, _Unsupported | _UserError):
        return None
    cause = error.__cause__ if isinstance(error.__cause__, _Unsupported) else error
    return ending_of(str(cause), getattr(cause, "real_stack", None) or ())


@FRAMES.or_else(str)
def _last_failed_guard(code: CodeType) -> str:
    """Of the latest compile of `code`, since the earlier ones may differ in more ways."""
    # Dynamo keeps a failed guard only as text.
    failures = [found for text in _guard_failures[code] if (found := _FAILED_GUARD.match(text))]
    if not failures:
        return "unknown"
    latest = max(reversed(failures), key=lambda found: int(found["compile"]))
    guard, _, _comment = latest["guard"].partition("  #")
    return guard.strip()


@FRAMES.or_else(lambda: (0, 0.0))
def cost_of_compiling() -> tuple[int, float]:
    """The graphs that Dynamo has made so far, and the seconds spent, backwards included."""
    forwards = _compile_times.get("_compile.compile_inner", ())
    backwards = _compile_times.get("backward._backward_impl", ())
    return _counters["stats"]["unique_graphs"], sum(forwards) + sum(backwards)


def ending_of(reason: str, stack: Sequence[traceback.FrameSummary]) -> Ending:
    """In a sentence or two, and at the innermost line outside torch."""
    lines = [line.strip() for line in reason.strip().splitlines()]
    explanation = next((line for line in lines if line.startswith("Explanation: ")), "")
    headline = lines[0] if lines else ""
    summary = headline + explanation.removeprefix("Explanation")
    if not stack:
        return Ending(summary, None)
    outside_torch = [frame for frame in stack if not frame.filename.startswith(TORCH_FOLDER)]
    last = (outside_torch or stack)[-1]
    return Ending(summary, f"{last.filename}:{last.lineno}: {last.line}")


@FRAMES.or_else(lambda: None)
def graph_break_of(module: GraphModule) -> Place | None:
    """Why Dynamo ended this graph early, and where."""
    ended = getattr(module, "compile_subgraph_reason", None)
    if ended is None or not ended.graph_break:
        return None
    return ending_of(ended.reason, ended.user_stack).place


@contextlib.contextmanager
def watching_graph_breaks() -> Iterator[list[Place]]:
    """Collects the breaks that Dynamo meets, those that leave no graph included."""
    earlier = len(_graph_breaks)
    counts_before = dict(_counters["graph_break"])
    found: list[Place] = []
    yield found
    found += [ending.place for ending in _breaks_after(earlier)]
    # A break that left no graph was only counted, so its line is not known.
    placed = {reason for reason, _ in found}
    for message, count in _counters["graph_break"].items():
        reason = ending_of(message, ()).reason
        if count > counts_before.get(message, 0) and reason not in placed:
            found.append((reason, None))


def is_disabled(function: object) -> bool:
    return bool(getattr(function, "_torchdynamo_disable", False))


def is_compiled(function: object) -> bool:
    """Whether `function` came from `torch.compile`, or is a module compiled in place."""
    if isinstance(function, torch.nn.Module):
        in_place = getattr(function, "_compiled_call_impl", None) is not None
        return in_place or isinstance(function, _OptimizedModule)
    return hasattr(function, "_torchdynamo_orig_callable")
