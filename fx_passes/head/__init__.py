"""A model's head and its loss together, so that a whole vocabulary's scores are seldom in memory.

`losses` rewrites the joint graph, with `algebra`, so that each half walks the classes once.
`slices` then cuts each half's walk, matmuls included, into slices of the classes.
"""
