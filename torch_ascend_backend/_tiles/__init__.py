"""Padded tiles: tensors of a fixed shape in which only a box, from the origin, holds data.

`api` has the public functions, and `tile` the tensor that users hold. That sends each of torch's
operators to its rule in `pointwise`, `movement`, `reductions`, `normalisation` or `matmul`. A rule
takes torch's function and then its arguments, under torch's own names, with a `Padded` for a tile.
"""
