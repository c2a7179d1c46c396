"""The stand-in for HCCL, on which torch_npu's real `ProcessGroupHCCL` runs.

`collectives.c` turns each of HCCL's calls into messages, and `channels.c` carries those between
processes. Without values only rank 0 runs, which `rank_zero.py` arranges.
"""
