"""Compares a program on padded tiles with the same program on the valid elements alone."""

import math

import torch
from support import assert_same, in_float64, observe
from torch.utils._pytree import tree_leaves

import torch_ascend_backend as ascend

UNTOUCHED = -77


def padded(valid, shape):
    """A tile that holds `valid`, read from a tensor that is NaN everywhere else."""
    fill = math.nan if valid.is_floating_point() else 0
    amounts = []
    for extent, size in zip(valid.shape[::-1], shape[::-1]):
        amounts += [0, size - extent]
    source = torch.nn.functional.pad(valid, amounts, value=fill)
    return ascend.view(source, shape, [0] * len(shape), valid_shape=valid.shape)


def valid_elements(tile):
    out = torch.full(ascend.valid_shape(tile), UNTOUCHED, device=tile.device).to(tile.dtype)
    ascend.assemble(tile, [0] * tile.dim(), out)
    return out


def on_tiles(fn, *shapes):
    """`fn`, taking and giving plain tensors. Its first arguments become tiles of `shapes`."""

    def run(*args):
        tiles = [padded(x, shape) for x, shape in zip(args, shapes)]
        return [valid_elements(x) for x in tree_leaves(fn(*tiles, *args[len(shapes) :]))]

    return run


def assert_agrees(tiled, plain, args, tol=None):
    got, want = observe(tiled, args), observe(plain, args)
    # An empty box has no one shape: flattening it forgets how wide its rows were.
    for outputs in (got["outputs"], want["outputs"]):
        outputs[:] = [x if x.numel() else x.flatten() for x in outputs]
    assert_same(got, want, tol, in_float64(plain, args))


class Counting:
    """A backend that counts the graphs that it hands on."""

    def __init__(self, backend="ascend", **options):
        self.graphs = 0
        self._backend = torch._dynamo.lookup_backend(backend)
        self._settings = {"options": {"strict": True, **options}} if backend == "ascend" else {}

    def __call__(self, graph, inputs):
        self.graphs += 1
        return self._backend(graph, inputs, **self._settings)
