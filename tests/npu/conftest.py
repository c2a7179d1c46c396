"""Device tests: collected on real hardware, or under `ascend-backend simulate -m pytest`."""

import importlib.util


def _has_npu() -> bool:
    if importlib.util.find_spec("torch_npu") is None:
        return False
    try:
        import torch_npu
    except ImportError:  # the wheel is installed, but CANN is not
        return False
    return torch_npu.npu.is_available()


collect_ignore_glob = [] if _has_npu() else ["*"]
