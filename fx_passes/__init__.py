"""Passes from graph to graph, and the lowering of fused groups to the kernel IR."""
