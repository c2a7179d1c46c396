"""Device tests: collected on real hardware, or under `ascend-backend simulate -m pytest`."""

import importlib.util
from typing import NamedTuple

import pytest
import torch

from torch_ascend_backend.simulator.session import is_simulated


def _has_npu() -> bool:
    if importlib.util.find_spec("torch_npu") is None:
        return False
    try:
        import torch_npu
    except ImportError:  # the wheel is installed, but CANN is not
        return False
    return torch_npu.npu.is_available()


collect_ignore_glob = [] if _has_npu() else ["*"]


class Expected(NamedTuple):
    """A failure on torch_npu 2.7.1 or 2.9.0. Any other failure, or a pass, is an error."""

    test: str  # The start of its name.
    reason: str
    message: str  # A pattern for what it raises.
    release: str = "2."  # The start of torch's version, if only one fails.


_WORKLOAD = "test_workload_gives_the_cpus_results_in_the_known_launches"
_STEP = "test_a_step_takes_few_launches_and_no_more_bytes_than_eager"
_COUNTS = "the counts of launches are those of 2.13.0", r"^assert \d+ == \d+\n \+  where \d+ = len"
_FILLS = "this torch_npu adds fills to each capture and replay", "aclnnInplaceFillScalar"
_NORM = "some bf16 norms are not offered to CANN's own operator", "aclnnRmsNorm|npu_rms_norm"

# docs/ascend.md lists those that a user could meet. None excuses a wrong value of the backend's.
_EXPECTED = [
    Expected(f"{_WORKLOAD}[bert]", *_COUNTS),
    Expected(f"{_WORKLOAD}[gpt2]", *_COUNTS),
    Expected(f"{_WORKLOAD}[llama]", *_COUNTS, release="2.7"),
    Expected(f"{_STEP}[gpt2]", *_COUNTS, release="2.9"),
    Expected("test_each_direction_is_one_launch", *_FILLS),
    Expected("test_graph_runs_only_at_replay", *_FILLS),
    Expected("test_vendor_operators_win_when_they_are_fastest[torch.bfloat16]", *_NORM),
    Expected("test_without_triton_rms_norm_is_still_fused[gemma-torch.bfloat16]", *_NORM),
    Expected("test_vendor_operators_take_mixed_types_and_dynamic_sizes", *_NORM),
    Expected(
        "test_a_checkpointed_dropout_is_drawn_again",
        "this torch_npu cannot, so its results are kept",
        "^assert not .*kept the results of",
    ),
    Expected(
        "test_dropout_draws_anew_at_each_replay[<lambda>]",
        "eager's dropout cannot be captured",
        "philox_engine_inputs",
    ),
    Expected("test_operator[kl_div]", "torch_npu's own result is not the CPU's", "not close"),
    Expected(
        "test_rollouts_and_updates_of_one_model",
        "eager's generate gives a mask that is refused",
        "CANN requires a mask of 2 or 4 dimensions",
    ),
    Expected(
        "test_a_graph_that_cannot_be_captured_runs_and_says_why[wait",
        "nonzero breaks the graph",
        "aten.nonzero",
    ),
    Expected(
        "test_mhc_pre_compiled", "this Dynamo breaks the graph at sym_min of constants", "sym_min"
    ),
    Expected(
        "test_sample_of_workloads[Ascend950",
        "the compiler of CANN 8.5 does not know this chip",
        "does not know Ascend950",
    ),
]


def pytest_collection_modifyitems(items):
    if torch.__version__ >= "2.10":
        return
    for item in items:
        for expected in _EXPECTED:
            is_here = torch.__version__.startswith(expected.release)
            if is_here and item.name.startswith(expected.test):
                raises = pytest.RaisesExc(Exception, match=expected.message)
                mark = pytest.mark.xfail(reason=expected.reason, raises=raises, strict=True)
                item.add_marker(mark)
        # It compares values, so it must not be excused on a real device.
        if item.name.startswith("test_a_checkpoint_around_a_replayed_block") and is_simulated():
            why = "the simulator cannot see this torch_npu's random offsets during a capture"
            item.add_marker(pytest.mark.skip(reason=why))
