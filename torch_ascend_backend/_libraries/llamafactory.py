"""LLaMA-Factory. Tested with 0.9.5."""

# Functions of whole logits: the module that calls each, its name there, and another spelling to
# compile in its place, if any.
LOSSES = (
    ("llamafactory.train.dpo.trainer", "get_batch_logps", None),
    ("llamafactory.train.kto.trainer", "get_batch_logps", None),
)
