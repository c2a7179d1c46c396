"""Runs the real torch_npu with no NPU. Only `record_launches` is public; submodules are private.

Importing this package imports no torch, because the command line needs it where torch is broken.
"""

from .timeline import record_launches

__all__ = ["record_launches"]
