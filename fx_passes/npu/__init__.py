"""Passes and tables for what is particular to torch_npu."""
