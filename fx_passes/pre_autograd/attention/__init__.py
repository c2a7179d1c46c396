"""Attention on the NPU, called or written out, becomes the fused operator in its best mode."""
