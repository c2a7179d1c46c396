"""Padded tiles: tensors of a fixed shape in which only a box, from the origin, holds data.

`api` has the public functions, and `tile` the tensor that users hold. That sends each of torch's
operators to its rule in `pointwise`, `movement`, `reductions`, `normalisation` or `matmul`. A rule
takes torch's function and then its arguments, under torch's own names, with a `Padded` for a tile.

For a tile of [8, 16] with two valid rows, the extents are `[tensor(2), None]`. Its `amax(0)` fills
the six rows of padding with `-inf`, calls torch's own `amax`, and gives a result that is all valid.
"""
