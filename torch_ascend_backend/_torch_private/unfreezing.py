"""Has an older Dynamo notice that a weight was frozen or unfrozen.

To save time, Dynamo skips the guards of a module's parameters while the dictionary that holds them
is unchanged. `requires_grad_()` does not change it, so the old graph would go on running, and the
weight would never be trained. torch 2.13 checks for this, so dropping the releases before it
retires this module.
"""

import torch

from .features import UNFREEZING

_config = UNFREEZING.needs("torch._dynamo.config:")
_callbacks = UNFREEZING.needs("torch._dynamo:callback_handler")


@UNFREEZING.or_else(lambda: None)
def guard_every_weight() -> None:
    """For the frame that is being compiled, whose guards are built after the backend returns."""
    if torch.__version__ >= "2.13" or not _config.skip_tensor_guards_with_matching_dict_tags:
        return

    def restore(*_: object) -> None:
        _config.skip_tensor_guards_with_matching_dict_tags = True
        _callbacks.remove_end_callback(restore)

    _callbacks.register_end_callback(restore)
    _config.skip_tensor_guards_with_matching_dict_tags = False
