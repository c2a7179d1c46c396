"""How `transformers` (5.6 to 5.27) and PEFT (0.18 to 0.22) lay out a model."""

import inspect
import sys

from torch import nn


def block_names(model: nn.Module) -> set[str]:
    """The classes that the model's authors name as its blocks, for engines to keep whole."""
    names: set[str] = set()
    for module in model.modules():
        if _is_a(module, "transformers.modeling_utils", "PreTrainedModel"):
            names.update(module._no_split_modules or ())  # type: ignore[arg-type]
        elif _is_a(module, "transformers.modeling_layers", "GradientCheckpointingLayer"):
            names.add(type(module).__name__)
    return names


def calls_loss_function(model: nn.Module) -> bool:
    """Whether its forward hands the logits to `loss_function`, which may be replaced."""
    if not _is_a(model, "transformers.modeling_utils", "PreTrainedModel"):
        return False
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    return code is not None and "loss_function" in code.co_names


def wrapped_by_peft(wrapper: nn.Module) -> nn.Module | None:
    if _is_a(wrapper, "peft.peft_model", "PeftModel"):
        return wrapper.get_base_model()  # type: ignore[operator]
    return None


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether it is one layer with its adapters, which are no blocks though they are in lists."""
    is_tuned = _is_a(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
    return is_tuned or _is_a(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def _is_a(module: nn.Module, library: str, class_name: str) -> bool:
    kind = getattr(sys.modules.get(library), class_name, None)
    return kind is not None and isinstance(module, kind)
