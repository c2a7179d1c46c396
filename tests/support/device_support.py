"""What the device tests share. They run on real hardware as well as under the simulator."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch

from torch_ascend_backend._common import notices
from torch_ascend_backend._runtime import kernel_site, loading
from torch_ascend_backend.simulator import session, timeline

simulated_only = pytest.mark.skipif(
    not session.is_simulated(), reason="needs the simulator's clock or its record of launches"
)


def on_npu(*shape, dtype=torch.float32):
    return torch.randn(shape).to("npu", dtype)


def npu_leaf(*shape, dtype=torch.float32):
    return on_npu(*shape, dtype=dtype).requires_grad_()


@contextlib.contextmanager
def notices_given():
    """The backend's warnings inside the block, as a new process would give them."""
    for given in (notices._given, kernel_site.verdicts, loading._announced):
        given.clear()
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(item.message) for item in caught if "ascend backend" in str(item.message)]


def eager_ops(report, phase=None):
    return [op.op.partition(".")[2] for op in report.eager_ops if phase in (None, op.phase)]


def clock_model(**changes):
    return mock.patch.dict(timeline.model, changes)
