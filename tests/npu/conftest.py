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
# By the start of a test's name. docs/ascend.md lists those that a user could meet.
_NOT_BEFORE_TORCH_2_10 = {
    "test_a_checkpointed_dropout_is_drawn_again": "this torch_npu cannot, so its results are kept",
    "test_a_checkpoint_around_a_replayed_block": _OFFSETS,
    "test_dropout_draws_anew_at_each_replay": "this torch_npu's eager dropout cannot be captured",
    "test_workload_gives_the_cpus_results_in_the_known_launches": _EAGER,
    "test_graph_runs_only_at_replay": _EAGER,
    "test_operator[kl_div]": _EAGER,
    "test_what_has_no_reference_raises": _EAGER,
}


def pytest_collection_modifyitems(items):
    for item in items if torch.__version__ < "2.10" else ():
        for start, reason in _NOT_BEFORE_TORCH_2_10.items():
            if item.name.startswith(start):
                item.add_marker(pytest.mark.xfail(reason=reason, strict=False))
