"""The private places where Dynamo takes a registration.

Public hooks would retire this module: one for when a package is first traced, and one that allows a
function's side effects inside a checkpoint.
"""

import collections
import itertools
import sys
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch

from . import InstructionTranslator
from .features import LATE_REGISTRATION, OPTIMIZER_STEPS, Feature
from .substitutes import trace_method_instead, unsubstituted

_lazy_module_init = LATE_REGISTRATION.needs(
    "torch._dynamo.trace_rules:_lazy_module_init", collections.defaultdict(list)
)
_init_lazy_module = LATE_REGISTRATION.needs("torch._dynamo.trace_rules:_maybe_init_lazy_module")
comptime = OPTIMIZER_STEPS.needs("torch._dynamo.comptime:comptime")
LOGGING = Feature("a message that transformers logs in a forward breaks the graph")
_LoggerVariable = LOGGING.needs("torch._dynamo.variables.misc:LoggingLoggerVariable")
_ConstantVariable = LOGGING.needs("torch._dynamo.variables:ConstantVariable")


def _unchecked_on_older_torch(function: Callable[..., object], *args: object) -> object:
    """torch 2.7 has the switch only on its tracer, which `comptime` reaches while tracing."""
    comptime(_allow_side_effects)
    result = function(*args)
    comptime(_restore_side_effects)
    return result


def _allow_side_effects(_: object) -> None:
    tracer = vars(InstructionTranslator.current_tx().output.current_tracer)
    _were_allowed.append(tracer["allow_side_effects_under_checkpoint"])
    tracer["allow_side_effects_under_checkpoint"] = True


def _restore_side_effects(_: object) -> None:
    tracer = vars(InstructionTranslator.current_tx().output.current_tracer)
    tracer["allow_side_effects_under_checkpoint"] = _were_allowed.pop()


_were_allowed: list[bool] = []
_SWITCH = "_disable_side_effect_safety_checks_for_current_subtracer"
_unchecked: Callable[..., object] = getattr(torch._dynamo.utils, _SWITCH, _unchecked_on_older_torch)
_UNMARKED: dict[str, Callable[..., object]] = {}


def whenever_dynamo_meets(package: str, callback: Callable[[], None]) -> None:
    """Call `callback` each time that Dynamo looks up a function of `package`.

    Dynamo's start callbacks would be the natural place, but `torch._dynamo.reset()` drops them.
    """

    def run() -> None:
        try:
            callback()
        finally:
            _lazy_module_init[package].append(run)

    _lazy_module_init[package].append(run)


@LATE_REGISTRATION.or_else(lambda: None)
def function_being_looked_up() -> Any:
    """In a callback of `whenever_dynamo_meets`: what Dynamo has met.

    Dynamo passes its callbacks nothing, so this is read from its frame. An argument would do.
    """
    code = _init_lazy_module.__code__
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), 7)
    return next((frame.f_locals.get("obj") for frame, _ in callers if frame.f_code is code), None)


def allowed_inside_checkpoints(function: Callable[..., object]) -> Callable[..., object]:
    """A substitute for `function`, whose side effects Dynamo lets pass in a checkpoint."""
    return lambda *args: _unchecked(function, *args)


def allow_context_variable(variable: type) -> None:
    """Let Dynamo trace a context variable's `set` and `reset` in a checkpoint."""
    for name, traced in (("set", _traced_set), ("reset", _traced_reset)):
        method = getattr(variable, name)
        if name not in _UNMARKED:
            _UNMARKED[name] = unsubstituted(method)
            trace_method_instead(method, traced)


def _traced_set(self: object, value: object) -> object:
    return _unchecked(_UNMARKED["set"], self, value)


def _traced_reset(self: object, token: object) -> object:
    return _unchecked(_UNMARKED["reset"], self, token)


def log_while_tracing(methods: Collection[str], applies: Callable[[], bool]) -> None:
    """Have Dynamo call these methods of a logger as it traces, and not break the graph at them.

    Its `ignore_logging_functions` would lose the message. A setting that logs it would retire this.
    """
    as_before = _LoggerVariable.call_method

    def call_method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> object:
        is_known = all(x.is_python_constant() for x in (*args, *kwargs.values()))
        if name not in methods or not is_known or not applies():
            return as_before(self, tx, name, args, kwargs)
        values = [x.as_python_constant() for x in args]
        named = {key: x.as_python_constant() for key, x in kwargs.items()}
        getattr(self.value, name)(*values, **named)
        return _ConstantVariable.create(None)

    _LoggerVariable.call_method = call_method


def take_autocast_devices_as_constant() -> None:
    """ZeRO-3's linear asks for them, at which an older Dynamo cuts the graph in every layer.

    torch 2.13 traces the question, so dropping the releases before it retires this.
    """
    if torch.__version__ < "2.13":
        torch.compiler.assume_constant_result(torch.amp.is_autocast_available)


def take_foreach_devices_as_constant() -> None:
    """torch_npu's version asks the device for its name, which would cut every optimizer's graph.

    This can go when torch_npu marks the function itself.
    """
    function = sys.modules["torch.optim.optimizer"]._get_foreach_kernels_supported_devices
    torch.compiler.assume_constant_result(function)
