"""What tracing has assumed, and which of torch's settings it reads."""

import contextlib
from collections.abc import Callable, Iterable, Iterator

import sympy
import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from . import TracingContext, aot_settings, checkpoints
from .features import GRAPH_CACHE

_inductor_config = GRAPH_CACHE.needs("torch._inductor.config:")
GRAPH_CACHE.needs("torch._inductor.config:unsafe_marked_cacheable_functions")
_overrideable_sdp_enabled = GRAPH_CACHE.needs("torch._C:_get_overrideable_sdp_enabled")
_sdp_priority_order = GRAPH_CACHE.needs("torch._C:_get_sdp_priority_order")


def _shape_env() -> ShapeEnv | None:
    context = TracingContext.try_get()
    return context.fake_mode.shape_env if context and context.fake_mode else None


def _integer_inputs(module: GraphModule) -> set[sympy.Expr]:
    """AOTAutograd's cache checks and restores the guards on these, and no others."""
    values = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return {x.node.expr for x in values if isinstance(x, torch.SymInt)}


def about_symbols(module: GraphModule) -> list[str]:
    """What else is known so far of symbolic sizes and floats."""
    if (env := _shape_env()) is None:
        return []
    facts = [guard.expr for guard in env.guards]
    facts += [check.expr for checks in env.deferred_runtime_asserts.values() for check in checks]
    kept = _integer_inputs(module)
    known: list[object] = [fact for fact in facts if not fact.free_symbols <= kept]
    known += [item for item in env.var_to_range.items() if item[0] not in kept]
    known += env.replacements.items()
    return sorted(set(map(str, known)))


@contextlib.contextmanager
def watching_guards(module: GraphModule) -> Iterator[Callable[[], bool]]:
    """Tells whether a guard was added that AOTAutograd's cache would lose, such as on a float."""
    context = TracingContext.try_get()
    env = _shape_env()
    on_symbols = env.guards if env else []
    on_aliasing = context.guards_context.aotautograd_guards if context else []
    symbols_before = len(on_symbols)
    aliasing_before = len(on_aliasing)
    kept = _integer_inputs(module)

    def would_lose_a_guard() -> bool:
        if len(on_aliasing) > aliasing_before:
            return True
        return not all(guard.expr.free_symbols <= kept for guard in on_symbols[symbols_before:])

    yield would_lose_a_guard


def settings(device_types: Iterable[str]) -> list[object]:
    """The switches that change what one of torch's functions expands into."""
    attention = torch.backends.cuda  # Every device reads these.
    autocast = [
        (kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in filter(torch.amp.is_autocast_available, device_types)
    ]
    return [
        torch.get_default_dtype(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_autocast_cache_enabled(),
        autocast,
        checkpoints.is_inside_one(),
        torch.backends.mkldnn.enabled,
        torch.backends.mha.get_fastpath_enabled(),
        torch.backends.opt_einsum.enabled,
        torch.backends.opt_einsum.strategy,
        attention.flash_sdp_enabled(),
        attention.mem_efficient_sdp_enabled(),
        attention.math_sdp_enabled(),
        attention.fp16_bf16_reduction_math_sdp_allowed(),
        _overrideable_sdp_enabled(),
        _sdp_priority_order(),
    ]


@contextlib.contextmanager
def vouching_for(names: Iterable[str]) -> Iterator[None]:
    """Let AOTAutograd cache calls of these functions, and traced gradients: our key covers both."""
    config = _inductor_config
    marked = {**config.unsafe_marked_cacheable_functions, **dict.fromkeys(names, "")}
    gradients = aot_settings(autograd_cache_allow_custom_autograd_functions=True)
    with config.patch(unsafe_marked_cacheable_functions=marked), gradients:
        yield
