"""Counts the padding in a job's batches, from the `attention_mask` that its model is given."""

from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.hooks import RemovableHandle

from ..._runtime.recordings import Recording
from ...fx_passes.pre_autograd.padding.padding import REFUSAL


class PaddingCounter:
    def __init__(self) -> None:
        self._masks: dict[int, Tensor] = {}  # Of the present step. Many modules are given each.
        self._tokens = 0
        self._padding = 0

    def install(self) -> RemovableHandle:
        return register_module_forward_hook(self._note_mask, with_kwargs=True)

    def _note_mask(
        self, module: nn.Module, args: object, kwargs: dict[str, Any], _: object
    ) -> None:
        mask = kwargs.get("attention_mask")
        if module.training and type(mask) is Tensor and mask.dim() == 2:
            self._masks[mask.data_ptr()] = mask

    def share(self) -> float | None:
        """The share of all tokens so far that were padding. It waits for the device."""
        for mask in self._masks.values():
            self._tokens += mask.numel()
            self._padding += int((mask.cpu() == 0).sum())
        self._masks.clear()
        return self._padding / self._tokens if self._tokens else None


def refusal_in(recording: Recording) -> str | None:
    """Why padding is computed, unless the option `skip_padding` is all that is missing."""
    rewrites = list(recording.rewrites)
    for loaded in recording.runs:
        rewrites += loaded.program.rewrites
    for rewrite in rewrites:
        text = rewrite.description
        is_refusal = rewrite.pass_name == "padding" and text.startswith(REFUSAL)
        if is_refusal and "skip_padding" not in text:
            return text
    return None
