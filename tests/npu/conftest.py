"""Device tests: collected on real hardware, or under `ascend-backend simulate -m pytest`."""

import importlib.util

import pytest
import torch


def _has_npu() -> bool:
    if importlib.util.find_spec("torch_npu") is None:
        return False
    try:
        import torch_npu
    except ImportError:  # the wheel is installed, but CANN is not
        return False
    return torch_npu.npu.is_available()


collect_ignore_glob = [] if _has_npu() else ["*"]

_EAGER = "eager itself differs on this torch_npu"
_OFFSETS = "the simulator cannot see this torch_npu's random offsets during a capture"
_CLIPPING = "this Dynamo cannot trace clipping"
_NORM = "some bf16 norms are not offered to CANN's own operator"
_COUNTS = "the counts are those of 2.13.0, and differ by one or two"
_WORKLOAD = "test_workload_gives_the_cpus_results_in_the_known_launches"
_STEP = "test_a_step_takes_few_launches_and_no_more_bytes_than_eager"
# By the start of a test's name. docs/ascend.md lists those that a user could meet.
_NOT_BEFORE_TORCH_2_10 = {
    "test_a_checkpointed_dropout_is_drawn_again": "this torch_npu cannot, so its results are kept",
    "test_a_checkpoint_around_a_replayed_block": _OFFSETS,
    "test_dropout_draws_anew_at_each_replay[<lambda>]": "eager's dropout cannot be captured",
    f"{_WORKLOAD}[bert]": _EAGER,
    f"{_WORKLOAD}[gpt2]": _EAGER,
    "test_graph_runs_only_at_replay": _EAGER,
    "test_operator[kl_div]": _EAGER,
    "test_rollouts_and_updates_of_one_model": "eager's generate gives a mask that is refused",
    "test_launches_do_not_grow_with_the_tensors": _CLIPPING,
    "test_steps_as_in_eager": _CLIPPING,
    "test_vendor_operators_win_when_they_are_fastest[torch.bfloat16]": _NORM,
    "test_without_triton_rms_norm_is_still_fused[gemma-torch.bfloat16]": _NORM,
    "test_vendor_operators_take_mixed_types_and_dynamic_sizes": _NORM,
    "test_each_direction_is_one_launch": "this torch_npu adds fills to each replay",
    "test_a_graph_that_cannot_be_captured_runs_and_says_why[wait": "nonzero breaks the graph",
    "test_mhc_pre_compiled": "this Dynamo breaks the graph at sym_min of two constants",
    "test_sample_of_workloads[Ascend950": "the compiler of CANN 8.5 does not know this chip",
}
if torch.__version__ < "2.9":
    _NOT_BEFORE_TORCH_2_10 |= {f"{_WORKLOAD}[llama]": _EAGER, f"{_STEP}[llama]": _COUNTS}
else:
    _NOT_BEFORE_TORCH_2_10 |= {
        "test_a_mask_of_positions_becomes_a_mode[False]": "a negated triu stays a dense mask",
        f"{_STEP}[gpt2]": _COUNTS,
    }


def pytest_collection_modifyitems(items):
    for item in items if torch.__version__ < "2.10" else ():
        for start, reason in _NOT_BEFORE_TORCH_2_10.items():
            if item.name.startswith(start):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=False))
