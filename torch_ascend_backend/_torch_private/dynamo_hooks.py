"""The private places where Dynamo takes a registration, and what tracing a step our way needs."""

import inspect
import itertools
import sys
import traceback
import types
from collections.abc import Callable, Hashable
from types import FunctionType

import torch
import torch._dynamo
from torch._dynamo import trace_rules
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import LazyVariableTracker, UserFunctionVariable
from torch.utils.hooks import RemovableHandle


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
_UNMARKED: dict[str, types.FunctionType] = {}


def whenever_dynamo_meets(package: str, callback: Callable[[], None]) -> None:
    """Call `callback` each time that Dynamo looks up a function of `package`.

    Dynamo's start callbacks would be the natural place, but `torch._dynamo.reset()` drops them.
    """

    def run() -> None:
        try:
            callback()
        finally:
            trace_rules._lazy_module_init[package].append(run)

    trace_rules._lazy_module_init[package].append(run)


def hooks_registered() -> int:
    """A count that grows whenever a hook is put on any module or tensor."""
    return RemovableHandle.next_id


def allowed_inside_checkpoints(function: types.FunctionType) -> Callable[..., object]:
    """A substitute for `function`, whose side effects Dynamo lets pass in a checkpoint."""
    copy = _copy_of(function)
    return lambda *args: _unchecked(copy, *args)


def _copy_of(function: types.FunctionType) -> types.FunctionType:
    """The same code under another identity, for which Dynamo has no substitute."""
    return types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)


def allow_context_variable(variable: type) -> None:
    """Let Dynamo trace a context variable's `set` and `reset` in a checkpoint."""
    for name, traced in (("set", _traced_set), ("reset", _traced_reset)):
        method = getattr(variable, name)
        if name not in _UNMARKED:
            _UNMARKED[name] = _copy_of(method)
            # `substitute_in_graph` does not reach methods. This mark does, if it is no closure.
            method._torchdynamo_inline = traced


def _traced_set(self: object, value: object) -> object:
    return _unchecked(_UNMARKED["set"], self, value)


def _traced_reset(self: object, token: object) -> object:
    return _unchecked(_UNMARKED["reset"], self, token)


class LoggedWhileTracing:
    """An entry of Dynamo's set of ignored logger methods that logs the message and then matches.

    A plain entry would lose the message. One that is not known while tracing does not match, and
    breaks the graph as it did before.
    """

    def __init__(self, method: Hashable) -> None:
        self.method = method

    def __repr__(self) -> str:
        return "None"  # torch writes its settings into reproduction scripts, which must still run.

    def __hash__(self) -> int:
        return hash(self.method)

    def __eq__(self, other: object) -> bool:
        if other is not self.method:
            return False
        call = sys._getframe(1).f_locals  # Dynamo's LoggingLoggerVariable.call_method
        try:
            method, args = call["method"], [arg.as_python_constant() for arg in call["args"]]
            kwargs = {name: arg.as_python_constant() for name, arg in call["kwargs"].items()}
        except (KeyError, AttributeError, NotImplementedError):
            return False
        method(*args, **kwargs)
        return True

    def register(self) -> None:
        """Dynamo's settings belong to a thread, so each one that compiles must call this."""
        config, names = torch._dynamo.config, ("ignore_logging_functions", "ignore_logger_methods")
        next(getattr(config, name) for name in names if hasattr(config, name)).add(self)


def plain_step(wrapped: Callable[..., object]) -> FunctionType:
    """An optimizer's own `step`, beneath the wrappers of the hooks and of a scheduler."""
    return inspect.unwrap(wrapped, stop=lambda f: not hasattr(f, "hooked"))


def function_being_looked_up() -> object:
    """In a callback of `whenever_dynamo_meets`: what Dynamo has met."""
    code = trace_rules._maybe_init_lazy_module.__code__
    callers = itertools.islice(traceback.walk_stack(sys._getframe(1)), 6)
    return next((frame.f_locals.get("obj") for frame, _ in callers if frame.f_code is code), None)


def trace_into(function: Callable[..., object]) -> None:
    """Let Dynamo inline a function of a file that it skips."""
    trace_rules.get_torch_obj_rule_map().setdefault(function, UserFunctionVariable)


def backend_name(context: ComptimeContext) -> str | None:
    compiler = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.compiler_fn
    return getattr(compiler, "_compiler_name", None)


def real_object(context: ComptimeContext, name: str) -> object:
    """What a local variable of the function being traced stands for."""
    variable = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
    return getattr(variable, "value", None)


def keep_numbers_unknown(context: ComptimeContext) -> None:
    """Make inputs of the floats in the local `numbers`, without the recompile that Dynamo needs."""
    variable = context.get_local("numbers")._i_will_not_complain_if_bc_breaks_VariableTracker()
    with torch._dynamo.config.patch(assume_static_by_default=False):
        LazyVariableTracker.realize_all(variable)


def note_step_for_schedulers(optimizer: torch.optim.Optimizer) -> None:
    """Dynamo drops what traced code stores on an optimizer, so a scheduler would warn."""
    vars(optimizer)["_opt_called"] = True


def make_state(optimizer: torch.optim.Optimizer, lists: int) -> None:
    """Give each parameter that has a gradient the state that a first step would."""
    for group in optimizer.param_groups:
        optimizer._init_group(group, *([] for _ in range(lists)))  # type: ignore[attr-defined]


def take_foreach_devices_as_constant() -> None:
    """torch_npu's version asks the device for its name, which would cut every optimizer's graph."""
    function = sys.modules["torch.optim.optimizer"]._get_foreach_kernels_supported_devices
    torch.compiler.assume_constant_result(function)
