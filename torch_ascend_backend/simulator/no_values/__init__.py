"""`simulate --no-values`: torch_npu checks, allocates and launches, but large tensors stay unset.

Memory that is never touched costs the host nothing, so a job of any size runs in seconds.
"""


def install() -> None:
    import torch

    from torch_ascend_backend.simulator.no_values import host, saving, values

    host.install()
    npu = torch.get_device_module("npu")
    saving.guard.has_weights = lambda: values.has_skipped() or npu.is_initialized()
    saving.guard.install()
