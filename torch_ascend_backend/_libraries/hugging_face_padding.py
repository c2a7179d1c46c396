"""What skipping padding needs to know of a `transformers` language model (5.6 to 5.27).

Around its blocks such a model treats each position alone: it embeds, normalises, and predicts the
next token. Its decoder hands on to each block any keyword that it does not know.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import hugging_face

_NO_LABEL = -100


def decoder_of(model: nn.Module) -> nn.Module | None:
    """The part that calls the blocks, if the model is a causal language model."""
    if not hugging_face.calls_loss_function(model):
        return None
    language_model: Any = model
    if not language_model.can_generate() or language_model.config.is_encoder_decoder:
        return None
    decoder: nn.Module = language_model.get_decoder()
    parameters = inspect.signature(type(decoder).forward).parameters.values()
    takes_any_keyword = any(x.kind is inspect.Parameter.VAR_KEYWORD for x in parameters)
    return decoder if decoder is not model and takes_any_keyword else None


def real_positions(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor | None:
    """For a call of the decoder, on the host. None unless a mask covers just this call's tokens."""
    mask = kwargs.get("attention_mask")
    given = *args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")
    tokens = next((x for x in given if isinstance(x, Tensor)), None)
    if type(mask) is not Tensor or tokens is None or mask.shape != tokens.shape[:2]:
        return None
    return mask.cpu() != 0


def labelled_positions(kwargs: Mapping[str, Any]) -> Tensor | None:
    """For a call of the model, on the host: those that have a label, or that predict one."""
    found = None
    for name in ("labels", "shift_labels"):
        if isinstance(labels := kwargs.get(name), Tensor) and labels.dim() == 2:
            has_label = labels.cpu() != _NO_LABEL
            if name == "labels":
                has_label = has_label | F.pad(has_label[:, 1:], (0, 1))
            found = has_label if found is None else torch.logical_or(found, has_label)
    return found
