"""LLaMA-Factory. Tested with 0.9.5."""

from .losses import Loss

LOSSES = (
    Loss("llamafactory.train.dpo.trainer", "get_batch_logps"),
    Loss("llamafactory.train.kto.trainer", "get_batch_logps"),
)
