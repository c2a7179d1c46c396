"""`simulate --no-values`: torch_npu checks, allocates and launches, but large tensors stay unset.

Memory that is never touched costs the host nothing, so a job of any size runs in seconds.
"""
