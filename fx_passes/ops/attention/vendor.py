"""torch_npu's fused attention and its gradient, in each version that a release or chip has."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

MOST_PACKED_HEADS = 256
STATISTICS_WIDTH = 8  # The operator gives each row's maximum and sum as this many numbers.
HIDDEN_ROWS = 2  # The `inner_precise` under which a row may see no key, and then gives zeros.

_ASCEND_950 = 260  # The first of its numbers in `get_soc_version`.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_HEADS = 2048
_WIDEST = 512
_WIDEST_IF_COMPATIBLE = 256
_ENDS = ("actual_seq_qlen", "actual_seq_kvlen")

Arguments = Mapping[str, Any]  # Those of `npu_fusion_attention`, by name.


def is_capturing() -> bool:
    return bool(torch.get_device_module("npu").is_current_stream_capturing())


def has_third_version() -> bool:
    """Whether eager calls `npu_fusion_attention_v3`, which raises on the 950."""
    if not hasattr(torch.ops.npu, "npu_fusion_attention_v3"):
        return False
    return bool(torch.get_device_module("npu").utils.get_soc_version() < _ASCEND_950)


def can_fuse(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """torch_npu's own rule, for (batch, head, length, width). No length is looked at."""
    if dtype not in _FLOATS or not query.dim() == key.dim() == value.dim() == 4:
        return False
    widths = [int(x.size(3)) for x in (query, key, value)]
    if dtype == torch.float32 and any(width % 4 for width in widths):
        return False
    if getattr(torch.get_device_module("npu"), "are_compatible_impl_enabled", bool)():
        switches = torch.backends.cuda  # They hold for every device.
        only_math = switches.math_sdp_enabled() and not switches.flash_sdp_enabled()
        if only_math or max(widths) > _WIDEST_IF_COMPATIBLE:
            return False
    heads = int(query.size(1))
    groups = int(key.size(1))
    return 0 < groups <= heads <= _MOST_HEADS and heads % groups == 0 and widths[0] <= _WIDEST


def forward(is_v3: bool, arguments: Arguments) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, each row's maximum and sum, and the generator's state if there is dropout."""
    results = _call("npu_fusion_attention", is_v3, arguments)
    result, maxima, sums, _, *generator_state = results
    if arguments["keep_prob"] == 1:
        return result, maxima, sums, result.new_empty(0)
    state = torch.cat(generator_state) if is_v3 else torch.tensor(generator_state, device="cpu")
    return result, maxima, sums, state


def gradient(
    is_v3: bool, arguments: Arguments, upstream: Tensor, saved: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Those of the query, key, value, bias and sink. `saved` is what `forward` gave."""
    result, maxima, sums, state = saved
    arguments = {**arguments, "dy": upstream}
    arguments["scale_value"] = arguments.pop("scale", 1.0)
    arguments |= {"attention_in": result, "softmax_max": maxima, "softmax_sum": sums}
    if arguments["keep_prob"] != 1:
        generator_state = state.split(1) if is_v3 else state.tolist()
        arguments |= zip(("seed", "offset", "numels"), generator_state)
    return _call("npu_fusion_attention_grad", is_v3, arguments)


def _call(name: str, is_v3: bool, arguments: Arguments) -> Any:
    # Older releases have fewer parameters.
    given = {key: x for key, x in arguments.items() if x is not None}
    if is_v3:
        given |= {key: torch.tensor(given[key], device="cpu") for key in _ENDS if key in given}
        return getattr(torch.ops.npu, f"{name}_v3").default(**given)
    return getattr(torch.ops.npu, name).default(**on_one_stream(given))


def on_one_stream(arguments: Arguments) -> Arguments:
    """For the versions before the third, so that a graph that holds them can be captured.

    They make dropout's stream wait for the main one and never join it again, and CANN cannot end a
    capture in that state. `sync` leaves out the wait, and with nothing dropped does nothing else.
    This can go when they skip the wait during a capture, as the third version does.
    """
    return {**arguments, "sync": True} if arguments.get("keep_prob", 1.0) == 1 else arguments
