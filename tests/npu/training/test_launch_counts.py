"""Launches and bytes for each step on the simulated NPU. These are counts, not timings."""

import pytest
import workloads
from support import compiled

from torch_ascend_backend.simulator import record_launches, session

pytestmark = pytest.mark.skipif(not session.is_simulated(), reason="needs the launch record")

LAUNCHES = {
    "softmax_grad": 1,
    "masked_softmax": 2,
    "reshape_chain": 1,
    "add_rms_norm": 3,
    "swiglu": 2,
    "rotary": 2,
    "cross_entropy": 4,
    "small_chain": 1,
    "gpt2": 109,
    "llama": 145,
    "bert": 146,
}
SLOW = ("gpt2", "bert")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in LAUNCHES],
)
def test_a_step_takes_few_launches_and_no_more_bytes_than_eager(name):
    workload = getattr(workloads, name)(workloads.Setting(device="npu"))
    # Which candidates are timed depends on the memory that earlier tests have left free.
    function = compiled(workload.function, tune=False)
    workload.step(function)
    with record_launches() as ours:
        workload.step(function)
    with record_launches() as eager:
        workload.step()
    assert any(launch.startswith("fused_") for launch in ours)
    assert len(ours) == LAUNCHES[name]
    assert ours.bytes_read <= eager.bytes_read
    assert ours.bytes_written <= eager.bytes_written
