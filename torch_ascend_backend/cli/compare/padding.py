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
        """So far. It reads the masks, so call it between steps."""
        for mask in self._masks.values():
            self._tokens += mask.numel()
            self._padding += int((mask.cpu() == 0).sum())
        self._masks.clear()
        return self._padding / self._tokens if self._tokens else None


def refusal_in(recording: Recording) -> str | None:
    """Why padding is computed, unless `skip_padding` would cure that."""
    of_graphs = (rewrite for loaded in recording.runs for rewrite in loaded.program.rewrites)
    texts = [x.description for x in (*recording.rewrites, *of_graphs) if x.pass_name == "padding"]
    return next((x for x in texts if x.startswith(REFUSAL) and "skip_padding" not in x), None)
