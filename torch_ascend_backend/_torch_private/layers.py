"""Fake tensors, and what compiling one of Dynamo's graphs in pieces needs to know of torch."""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from . import ConstantSource, FakeTensor, TracingContext, aot_settings, without_autocast
from .features import COMPILING, MANY_TENSORS, REPEATED_LAYERS

enable_python_dispatcher = COMPILING.needs("torch._dispatch.python:enable_python_dispatcher")
RestartAnalysis = COMPILING.needs("torch._dynamo.exc:RestartAnalysis")
# Dynamo and AOTAutograd use this while they trace, but Dynamo does not while it calls a backend.
without_saved_tensor_hooks = COMPILING.needs(
    "torch._dynamo.utils:_disable_saved_tensors_hooks_during_tracing"
)

ENTER_AUTOCAST = REPEATED_LAYERS.needs("torch.amp:_enter_autocast")
EXIT_AUTOCAST = REPEATED_LAYERS.needs("torch.amp:_exit_autocast")
SET_GRAD = REPEATED_LAYERS.needs("torch._C:_set_grad_enabled")
MODES = (ENTER_AUTOCAST, EXIT_AUTOCAST, SET_GRAD)
ENTER_INFERENCE = REPEATED_LAYERS.needs("torch.autograd.grad_mode:_enter_inference_mode")
EXIT_INFERENCE = REPEATED_LAYERS.needs("torch.autograd.grad_mode:_exit_inference_mode")
CHECKPOINT = REPEATED_LAYERS.needs("torch._higher_order_ops.wrap:tag_activation_checkpoint")
LOG_USAGE = REPEATED_LAYERS.needs("torch._C:_log_api_usage_once")
_set_conj = REPEATED_LAYERS.needs("torch._C:_set_conj")
_set_neg = REPEATED_LAYERS.needs("torch._C:_set_neg")

_FakeTensorMode = MANY_TENSORS.needs("torch._subclasses.fake_tensor:FakeTensorMode")


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def is_plain(value: object) -> bool:
    """Whether a traced value means the same in any graph. Floats are resolved graph by graph."""
    if isinstance(value, torch.Tensor):
        return type(value) is FakeTensor and value.layout == torch.strided
    return not isinstance(value, torch.SymFloat)


def was_changed(value: object) -> bool:
    return times_changed(value) > 0


def times_changed(value: object) -> int:
    """How often tracing has written to a fake value's memory, through any view."""
    if not isinstance(value, torch.Tensor) or value.is_inference():
        return 0
    return value._version - int(_was_put_in_a_buffer(value))


def _was_put_in_a_buffer(value: torch.Tensor) -> bool:
    """As ZeRO's weights are. Dynamo makes such a fake with `set_`, which counts as a change."""
    is_weight = isinstance(value, torch.nn.Parameter) and value._base is None
    return is_weight and isinstance(offset := value.storage_offset(), int) and offset > 0


def notes_on(owner: Node | GraphModule) -> Hashable:
    """What is kept beside the code and changes its meaning, such as a checkpoint's policy."""
    notes = [owner.meta.get(key) for key in ("custom", "recompute")]
    return repr(notes), id(owner.meta.get("_checkpoint_context_fn"))


def fresh_fake(value: object) -> Any:
    """A leaf like `value` that shares nothing with it, in the mode that AOTAutograd will use."""
    if not isinstance(value, torch.Tensor):
        return value
    mode = TracingContext.get().fake_mode
    assert mode
    with mode, mode.shape_env.suppress_guards():
        layout = value.shape, value.stride()
        extent = 1 + sum((size - 1) * step for size, step in zip(*layout))
        offset = value.storage_offset()
        if isinstance(offset, int) and offset == 0:
            fresh = torch.empty_strided(*layout, dtype=value.dtype, device=value.device)
        else:
            whole = torch.empty([offset + extent], dtype=value.dtype, device=value.device)
            fresh = whole.as_strided(*layout, offset).detach()
    _set_conj(fresh, value.is_conj())
    _set_neg(fresh, value.is_neg())
    return fresh.requires_grad_(value.requires_grad)


@contextlib.contextmanager
def compiling_pieces() -> Iterator[bool]:
    """Gives whether the caller is DDP's optimizer, which will make a call on fake tensors.

    AOTAutograd would then fake each piece's first call, and count one backward for each bucket.
    """
    context = TracingContext.get()
    is_for_ddp = context.fakify_first_call
    settings = {"force_non_lazy_backward_lowering": True} if is_for_ddp else {}
    context.fakify_first_call = False
    try:
        with aot_settings(**settings):
            yield is_for_ddp
    finally:
        context.fakify_first_call = is_for_ddp


def run_on_fakes(module: GraphModule, inputs: list[object]) -> tuple[object, ...]:
    with TracingContext.get().fake_mode, enable_python_dispatcher():
        return torch.fx.Interpreter(module).run(*inputs)


@contextlib.contextmanager
def calling_on_fakes(like: torch.Tensor) -> Iterator[None]:
    """Operators give fake tensors, as when `like` was traced, and add no guard."""
    assert isinstance(like, FakeTensor)
    mode = like.fake_mode
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with mode, unguarded, enable_python_dispatcher(), torch.no_grad(), without_autocast():
        yield


def stand_ins(typical: int = 1 << 24) -> Callable[[bool, torch.Tensor], torch.Tensor]:
    """Makes a fake vector, or else one number, like a model. Its length is no graph's symbol."""
    env = ShapeEnv()
    mode = _FakeTensorMode(shape_env=env)
    symbol = env.create_symbol(typical, ConstantSource("length"), DimDynamic.DYNAMIC)
    length = env.create_symintnode(symbol, hint=typical)

    def like(is_flat: bool, model: torch.Tensor) -> torch.Tensor:
        shape = [length] if is_flat else []
        dtype = model.dtype
        device = model.device
        with mode:
            return torch.empty(shape, dtype=dtype, device=device)

    return like
