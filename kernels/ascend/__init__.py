"""The NPU target: chips, what they decline, and launching through triton-ascend."""
