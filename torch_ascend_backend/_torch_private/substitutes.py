"""What a function that Dynamo traces in another's place may ask of the trace that it is in.

Much of it can go when `substitute_in_graph` takes methods and operators, and can name a backend.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from . import InstructionTranslator
from .features import ATTENTION_SUBSTITUTES

_comptime = ATTENTION_SUBSTITUTES.needs("torch._dynamo.comptime:comptime")
_Lazy = ATTENTION_SUBSTITUTES.needs("torch._dynamo.variables:LazyVariableTracker")
_Builder = ATTENTION_SUBSTITUTES.needs("torch._dynamo.variables.builder:VariableBuilder")
_AsTensorSource = ATTENTION_SUBSTITUTES.needs("torch._dynamo.source:FloatTensorSource")
_Restart = ATTENTION_SUBSTITUTES.needs("torch._dynamo.exc:UnspecializeRestartAnalysis")
ATTENTION_SUBSTITUTES.needs("torch._dynamo.output_graph:OutputGraph.add_graph_finalizer")

_BACKEND_MODULE = f"{__name__.partition('.')[0]}.backend"
_NOTES = "ascend_restarts"


def unsubstituted(function: Any) -> Callable[..., Any]:
    """The same code under another identity, for which Dynamo has no substitute."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def trace_instead(operator: Any, substitute: Any) -> None:
    """`substitute_in_graph` takes only functions. This mark fits an operator too."""
    substitute.default = operator.default  # Dynamo now looks for its attributes on the substitute.
    operator._torchdynamo_inline = substitute


def trace_method_instead(method: Any, substitute: Callable[..., Any]) -> None:
    """`substitute_in_graph` does not reach methods. This does, if the substitute is no closure."""
    method._torchdynamo_inline = substitute


@ATTENTION_SUBSTITUTES.or_else(lambda: None)
def options_being_compiled() -> Mapping[str, Any] | None:
    """The user's options if this trace is for our backend, and None if it is for another."""
    backend = InstructionTranslator.current_tx().output.compiler_fn
    # DDP's optimizer stands in front of the backend, and so does a wrapper for debugging.
    backend = getattr(getattr(backend, "__self__", None), "backend_compile_fn", backend)
    settings: Mapping[str, Any] = {}
    while not isinstance(backend, types.FunctionType | types.NoneType):
        settings = getattr(backend, "kwargs", settings)
        backend = _wrapped_by(backend)
    if backend is None or backend.__module__ != _BACKEND_MODULE:
        return None
    return settings.get("options") or {}


def _wrapped_by(wrapper: object) -> object:
    for name in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable", "compiler_fn"):
        if inner := getattr(wrapper, name, None):
            return inner
    return None


@torch.compiler.assume_constant_result
def is_for_us() -> bool:
    """In traced code: whether this trace is for our backend."""
    return options_being_compiled() is not None


def once_traced(finish: Callable[[GraphModule], None]) -> None:
    """Have `finish` see this trace's whole graph, before DDP splits it or a backend gets it."""
    InstructionTranslator.current_tx().output.add_graph_finalizer(finish)


def trace_again(reason: str) -> NoReturn:
    """Drop this trace of the frame. The next sees `was_traced_again(reason)`."""
    log = InstructionTranslator.current_tx().speculation_log
    vars(log).setdefault(_NOTES, set()).add(reason)
    raise _Restart(restart_reason=reason)


def was_traced_again(reason: str) -> bool:
    return reason in vars(InstructionTranslator.current_tx().speculation_log).get(_NOTES, ())


def keep_symbolic(values: tuple[object, ...]) -> None:
    """In traced code: if these inputs are first used here, their sizes or values are not fixed."""
    _comptime(_realize_as_dynamic)


def _realize_as_dynamic(context: Any) -> None:
    values = context.get_local("values")._i_will_not_complain_if_bc_breaks_VariableTracker()
    with torch._dynamo.config.patch(assume_static_by_default=False):
        _Lazy.realize_all(values)


def as_tensor_if_unused(numbers: Any) -> Any:
    """In traced code: an input list of ints that is first used here, as a tensor on the host.

    Dynamo would guard on the list's length. Instead the list is converted at each call, as Dynamo
    converts a symbolic float, and the tensor's size is symbolic. Anything else is given back,
    as every list is on torch 2.7, which looks at each argument of each call.
    """
    _comptime(_convert_unused_list)
    return numbers


def _convert_unused_list(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variable = frame.symbolic_locals["numbers"]
    if type(variable) is not _Lazy or variable.is_realized():
        return
    numbers = variable.peek_value()
    if type(numbers) not in (list, tuple) or {type(number) for number in numbers} != {int}:
        return
    tensor = torch.as_tensor(numbers)
    if not tensor.is_cpu:
        return
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    _AsTensorSource.reconstruct = _emit_conversion  # Dynamo uses this source only in guards.
    frame.symbolic_locals["numbers"] = _Builder(frame, _AsTensorSource(variable.source))(tensor)


def _emit_conversion(source: Any, codegen: Any) -> None:
    codegen.add_push_null(lambda: codegen.load_import_from("torch", "as_tensor"))
    codegen(source.base)
    codegen.call_function(1, False)
