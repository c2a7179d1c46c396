"""`optimize`: compiles a model block by block, inside whatever wraps each block.

Frameworks and engines cut a model's graph with checkpoints, hooks and buckets. All of those sit
around a block's `forward`, so they run in eager here, as their authors tested them. One graph
serves every block of a class.
"""
