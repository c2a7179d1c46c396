"""The `replay` option: a compiled graph is captured once, and then replayed in one launch."""
