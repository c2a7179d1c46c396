import ctypes
import os
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from device_support import clock_model

from torch_ascend_backend.simulator import record_launches
from torch_ascend_backend.simulator.graphs import REPLAY_LAUNCH, launch_generated
from torch_ascend_backend.simulator.memory import host_view


def doubled(x):
    """What a generated kernel does."""
    out = torch.empty_like(x)
    source, target = host_view(x), host_view(out)
    launch_generated("doubled", [x], [out], lambda: torch.mul(source, 2, out=target))
    return out


def captured(function):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = function()
    return graph, result


def test_launches_and_bytes_are_recorded():
    x, row = torch.ones(10, 100, device="npu"), torch.ones(100, device="npu")
    with record_launches() as outer:
        y = x + row.expand(10, 100)
        with record_launches() as inner:
            z = doubled(y.view(-1))
    assert (outer, outer.bytes_read, outer.bytes_written) == (["aclnnAdd", "doubled"], 8400, 8000)
    assert (inner, inner.bytes_read, inner.bytes_written) == (["doubled"], 4000, 4000)
    assert z.sum().item() == 4000


def test_launches_of_the_backward_thread_are_recorded():
    loss = torch.ones(4, device="npu", requires_grad=True).tanh().sum()
    with record_launches() as names:
        loss.backward()
    assert "aclnnTanhBackward" in names


def test_events_read_the_clock_model():
    x = torch.ones(1000, device="npu")
    marks = [torch.npu.Event(enable_timing=True) for _ in range(3)]
    with clock_model(launch_us=1000, generated_launch_us=5000, bytes_per_us=4):
        marks[0].record()
        x.exp()
        marks[1].record()
        doubled(x)
        marks[2].record()
    marks[2].synchronize()
    assert [a.elapsed_time(b) for a, b in pairwise(marks)] == pytest.approx([3, 7])


def test_side_stream_and_pinned_copy():
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        y = torch.ones(3).pin_memory().to("npu", non_blocking=True) + 1
    torch.npu.current_stream().wait_event(side.record_event())
    assert side.query() and y.to("cpu", non_blocking=True).tolist() == [2, 2, 2]


def test_graph_runs_only_at_replay_and_on_the_captured_addresses():
    x, total = torch.ones(4, device="npu"), torch.zeros(4, device="npu")
    with record_launches() as names:
        graph, y = captured(lambda: total.add_(doubled(x + 1)).clone())
    assert (names, total.tolist()) == ([], [0] * 4)
    graph.replay()
    x.fill_(2)
    with record_launches() as names:
        graph.replay()
    assert (names, names.bytes_written, y.tolist()) == ([REPLAY_LAUNCH], 64, [10] * 4)


def test_graph_captures_a_backward_pass():
    x = torch.ones(4, device="npu", requires_grad=True)
    graph, (gradient,) = captured(lambda: torch.autograd.grad((x * x).sum(), x))
    x.detach().fill_(3)
    graph.replay()
    assert gradient.tolist() == [6] * 4


def test_graph_keeps_the_cpu_scalar_that_it_captured():
    x, factor = torch.ones(2, device="npu"), torch.tensor(2.0)
    graph, y = captured(lambda: x * factor)
    factor.fill_(5)
    graph.replay()
    assert y.tolist() == [2, 2]


@pytest.mark.parametrize(
    "drop", [F.dropout, lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)]
)
def test_dropout_draws_anew_at_each_replay(drop):
    if drop is not F.dropout and "950" in torch.npu.get_device_name():
        pytest.skip("on the 950, torch_npu refuses to capture attention with dropout")
    x = torch.randn(1, 1, 16, 16, device="npu")
    graph, y = captured(lambda: drop(x))
    draws = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        draws.append(y.cpu())
    assert not torch.equal(draws[0], draws[1]) and torch.equal(draws[0], draws[2])


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero])
def test_waiting_for_the_device_during_capture_raises(wait):
    x = torch.ones(1, device="npu")
    with pytest.raises(RuntimeError, match="107027"):
        captured(lambda: wait(x + 1))
    assert (x + 1).item() == 2


def on_a_second_stream(x, is_joined):
    first = torch.npu.current_stream()
    second = torch.npu.Stream()
    second.wait_stream(first)
    with torch.npu.stream(second):
        result = x + 1
    if is_joined:
        first.wait_stream(second)
    return result


def test_a_capture_may_use_a_second_stream():
    x = torch.ones(2, device="npu")
    graph, y = captured(lambda: on_a_second_stream(x, is_joined=True))
    graph.replay()
    assert y.tolist() == [2, 2]


def test_a_capture_must_join_its_streams():
    """Asked of the runtime itself, since torch_npu does not recover from such a failure."""
    runtime = ctypes.CDLL("libascendcl.so")
    first, second, event, graph = (ctypes.c_void_p() for _ in range(4))
    runtime.aclrtCreateStream(ctypes.byref(first))
    runtime.aclrtCreateStream(ctypes.byref(second))
    runtime.aclrtCreateEventWithFlag(ctypes.byref(event))

    def status_after(*waits):
        runtime.aclmdlRICaptureBegin(first)
        for waiting, recording in waits:
            runtime.aclrtRecordEvent(event, recording)
            runtime.aclrtStreamWaitEvent(waiting, event)
        return runtime.aclmdlRICaptureEnd(first, ctypes.byref(graph))

    fork, join = (second, first), (first, second)
    assert status_after(fork) == status_after(fork, join, fork) == 107025
    assert status_after() == status_after(fork, join) == status_after(fork, fork, join) == 0


CUDA_SCRIPT = """
import os
os.environ["TASK_QUEUE_ENABLE"] = "2"
import torch_npu
from torch_npu.contrib import transfer_to_npu
import torch
x = torch.ones(3).cuda().requires_grad_()
(x * x).sum().backward()
print(x.grad.device, x.grad.tolist())
try:
    with torch.npu.graph(torch.npu.NPUGraph()):
        x + 1
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
def test_cuda_script_with_the_task_queue_and_expandable_segments():
    environment = os.environ | {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}
    command = [sys.executable, "-c", CUDA_SCRIPT]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    result, refusal = done.stdout.splitlines()[-2:]
    assert result == "npu:0 [2.0, 2.0, 2.0]" and "TASK_QUEUE_ENABLE = 2" in refusal
