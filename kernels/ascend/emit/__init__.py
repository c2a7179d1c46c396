"""Triton text for Ascend: tiles, and how each part of the IR is spelled."""
