"""`optimize` itself."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from .._common import overrides
from .._common.notices import warn_once
from .._libraries import deepspeed_leaves, hugging_face, hugging_face_blocks, hugging_face_images
from .._options import parse_options
from . import forwards, losses, padding, trl_head, zero_overflow
from .compiled_forward import CompiledForward
from .compiler import Compiler
from .units import units_of, unwrapped

Model = TypeVar("Model", bound=nn.Module)


def optimize(model: Model, options: Mapping[str, Any] | None = None) -> Model:
    """Compile a model in place, block by block, with its loss, and return it.

    Call it before or after PEFT, and before an engine such as FSDP or DeepSpeed wraps the model.
    `options` are those of `torch.compile(..., backend="ascend")`. Compiling happens at the first
    call. The model keeps its class, its hooks and the keys of its `state_dict`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"optimize takes an nn.Module, not {type(model).__name__}")
    options = overrides.applied_to(options)
    units = units_of(model)
    blocks = [unit.module for unit in units if unit.is_block]
    packing = compiler = Compiler(options, sharers=len(units))
    skips_padding = bool(blocks and packing.options.get("skip_padding"))
    if skips_padding:
        # Only the model can tell whether a block's result may be zeros at its padded positions.
        disable = [*parse_options(None, options).disable, "padding"]
        compiler = Compiler({**packing.options, "disable": disable}, sharers=len(units))
    recorded = hugging_face_blocks.recorded_outputs(model)
    for unit in units:
        _compile_unit(unit.module, CompiledForward(unit.module, compiler, packing, recorded))
    deepspeed_leaves.hook_under_zero3(forwards.is_replaced)
    for block in blocks:
        if forwards.is_replaced(block):
            deepspeed_leaves.mark(block)
        _leave_loops_over_images(block)
    if blocks:
        for owner in _owners_of_losses(model):
            losses.compile_loss(owner, compiler)
            trl_head.serve(owner, compiler)
    zero_overflow.serve(model, compiler)
    if skips_padding:
        padding.skip_in(unwrapped(model), blocks)
    return model


def is_optimized(model: object) -> bool:
    """Whether it is a module, and `optimize` has been given it or a part of it."""
    return isinstance(model, nn.Module) and any(map(forwards.is_replaced, model.modules()))


def _compile_unit(module: nn.Module, forward: CompiledForward) -> None:
    if not forwards.replace(module, forward):
        warn_once(
            f"{type(module).__name__} runs in eager, since its forward was replaced by a "
            "function that optimize cannot look into. Call optimize before whatever replaces it."
        )


def _leave_loops_over_images(block: nn.Module) -> None:
    for part in block.modules():
        if part is not block and hugging_face_images.loops_over_images(part):
            forwards.replace(part, hugging_face_images.attend)


def _owners_of_losses(model: nn.Module) -> list[nn.Module]:
    """The model inside its wrappers, and those of its parts that take a loss of their own."""
    outermost = unwrapped(model)
    inner = [x for x in outermost.modules() if hugging_face.calls_loss_function(x)]
    return list(dict.fromkeys([outermost, *inner]))
