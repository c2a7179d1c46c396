"""What a tensor subclass with no memory needs, and how it tells who is about to receive it."""

from collections.abc import Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from . import InstructionTranslator, frames
from .features import Feature
from .layers import enable_python_dispatcher

DEFERRED_LOGITS = Feature("logits that pass through DDP, FSDP or ZeRO exist whole")

no_torch_function = DEFERRED_LOGITS.needs("torch._C:_disabled_torch_function_impl")
without_dispatch = DEFERRED_LOGITS.needs("torch._C:_DisableTorchDispatch")
keep_static = DEFERRED_LOGITS.needs("torch._dynamo:mark_static")
_make_wrapper = DEFERRED_LOGITS.needs("torch:Tensor._make_wrapper_subclass")


class ModuleCall(NamedTuple):
    module: nn.Module
    has_a_caller: bool  # Other than torch's own code, inside the compiled function.


def without_memory(kind: type, shape: Sequence[int], dtype: torch.dtype, device: Any) -> Any:
    return _make_wrapper(kind, shape, dtype=dtype, device=device)


def is_under(backend: str) -> bool:
    """Whether the innermost function from `torch.compile` that is running is for `backend`."""
    return _calls_under(backend) is not None


def module_calls_under(backend: str) -> list[ModuleCall]:
    """Those that are under way inside that function, the outermost first."""
    calls = []
    has_a_caller = False
    for code, module in reversed(_calls_under(backend) or []):
        if module is not None:
            calls.append(ModuleCall(module, has_a_caller))
        has_a_caller |= not code.co_filename.startswith(frames.TORCH_FOLDER)
    return calls


def _calls_under(backend: str) -> list[tuple[CodeType, nn.Module | None]] | None:
    """The code of each, from the innermost, and the module if it is a module's call.

    A way to ask torch which compiled function is running would retire this search.
    """
    calls: list[tuple[CodeType, nn.Module | None]] = []
    for frame in frames.running():
        if _is_compile_wrapper(frame.f_code):
            is_ours = frames.may_fall_back(frame.f_locals.get("callback"), backend)
            return calls if is_ours else None
        module = frame.f_locals["self"] if frames.calls_a_module(frame) else None
        calls.append((frame.f_code, module))
    return None


def _is_compile_wrapper(code: CodeType) -> bool:
    """torch 2.7 names it `_fn`, like several other wrappers, which hold no callback."""
    has_its_name = code.co_name in ("compile_wrapper", "_fn")
    is_torchs = code.co_filename.startswith(frames.TORCH_FOLDER)
    return has_its_name and is_torchs and "callback" in code.co_freevars


@DEFERRED_LOGITS.or_else(lambda: True)
def has_traced_a_hook() -> bool:
    """Whether the frame hooks one of its inputs, which Dynamo does after the graph has run."""
    return bool(InstructionTranslator.current_tx().output.side_effects.tensor_hooks)


def work_out_example(node: Node) -> None:
    """For a call that has been added to one of Dynamo's graphs."""
    args: Any = map_arg(node.args, lambda x: x.meta["example_value"])
    is_method = node.op == "call_method"
    function: Any = getattr(Tensor, str(node.target)) if is_method else node.target
    with args[0].fake_mode, enable_python_dispatcher():
        node.meta["example_value"] = function(*args)
