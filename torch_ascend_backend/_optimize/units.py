"""Finds the modules whose `forward` is compiled.

A *block* is a module with parts of its own that stands in a list, as a transformer's layers do.
The modules above the blocks stay in eager: that is where checkpoints are called and masks are
made. Whatever else they hold is compiled module by module. In a language model:

    Qwen3ForCausalLM            eager
      model                     eager
        embed_tokens            eager: one of torch's operators, with nothing to fuse
        layers[0], layers[1]    blocks
        norm, rotary_emb        compiled, each alone
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from .._libraries import distributed, hugging_face

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Unit(NamedTuple):
    module: nn.Module
    is_block: bool


def units_of(model: nn.Module) -> list[Unit]:
    """Each module once, even if the model uses it in several places."""
    named = hugging_face.block_names(model)
    found = _with_blocks(model, named) or _without_blocks(unwrapped(model))
    return list({id(unit.module): unit for unit in found}.values())


def _with_blocks(module: nn.Module, named: set[str]) -> list[Unit]:
    """The units inside `module`, or none if it holds no block."""
    module = unwrapped(module)
    if hugging_face.is_adapter_layer(module):
        return []
    units: list[Unit] = []
    for child in map(unwrapped, module.children()):
        if _is_block(child, module, named):
            units.append(Unit(child, is_block=True))
        else:
            units += _with_blocks(child, named) or _without_blocks(child)
    return units if any(unit.is_block for unit in units) else []


def _is_block(module: nn.Module, parent: nn.Module, named: set[str]) -> bool:
    if not _has_forward(module) or not _has_parts(module):
        return False
    if any(_is_named(inner, named) for inner in module.modules() if inner is not module):
        return False  # A stage, whose own forward calls the blocks.
    if _is_named(module, named):
        return True
    if isinstance(parent, nn.ModuleList):
        return True
    # Any few layers may be put in a Sequential. Blocks repeat.
    alike = [x for x in map(unwrapped, parent.children()) if class_of(x) is class_of(module)]
    return isinstance(parent, _CONTAINERS) and len(alike) > 1


def _without_blocks(module: nn.Module) -> Iterator[Unit]:
    if not _has_forward(module):
        for child in module.children():
            yield from _without_blocks(unwrapped(child))
    elif _has_parts(module) or not _is_one_operator(module):
        yield Unit(module, is_block=False)


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrappers of an engine, a checkpoint or PEFT, which stay in eager."""
    inner = distributed.wrapped_by(module) or hugging_face.wrapped_by_peft(module)
    return module if inner is None else unwrapped(inner)


def class_of(module: nn.Module) -> type:
    return distributed.class_before_sharding(module)


def _is_named(module: nn.Module, named: set[str]) -> bool:
    return class_of(module).__name__ in named and _has_parts(module)


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _has_parts(module: nn.Module) -> bool:
    has_children = next(module.children(), None) is not None
    return has_children and not hugging_face.is_adapter_layer(module)


def _is_one_operator(module: nn.Module) -> bool:
    """Embeddings stay in eager too: frameworks hook them, and engines and PEFT replace them."""
    is_torchs = type(module).forward.__module__.startswith("torch.nn.")
    is_plain = is_torchs and not isinstance(module, nn.RMSNorm)
    return is_plain or isinstance(module, nn.Embedding) or hugging_face.is_adapter_layer(module)
