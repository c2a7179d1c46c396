"""The operators through which valid shapes reach a graph. Each also runs as it is, in eager.

An *extent* is a 0-d int64 CPU tensor, or None for a dimension that is valid throughout. Being data,
it can change without recompiling. The `valid_shapes` pass swaps each operator for its `box`
overload, which takes integers instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._torch_private import below_autograd
from . import Kernel, define, library
from .tile_algebra import Sizes, apply_rule

Extents = Sequence[Tensor | None]
Gradients = Callable[..., tuple[Tensor, ...]]

ops = torch.ops.ascend


def as_extent(number: int) -> Tensor:
    return torch.tensor(number, dtype=torch.int64, device="cpu")


def read_extent(extent: Tensor) -> int:
    return int(extent)


def box_of(extents: Extents, shape: Sizes) -> list[int]:
    return [size if extent is None else int(extent) for extent, size in zip(extents, shape)]


def cells(x: Tensor, box: Sizes, starts: Sizes | None = None) -> Tensor:
    """The view of `x` that a box covers."""
    for dim, extent in enumerate(box):
        if extent != x.shape[dim]:
            x = x.narrow(dim, starts[dim] if starts else 0, extent)
    return x


def write(out: Tensor, x: Tensor, offsets: Sizes, box: Sizes) -> Tensor:
    starts = apply_rule("fit", box, x.shape, [*out.shape, *offsets])
    source = cells(x, box)
    # An empty copy is still recorded, so that gradients are zeros rather than missing.
    if source.numel() or (torch.is_grad_enabled() and x.requires_grad):
        cells(out, box, starts).copy_(source)
    return out


def _infer(rule: str, extents: Extents, shape: Sizes, numbers: Sizes, count: int) -> list[Tensor]:
    return [as_extent(n) for n in apply_rule(rule, box_of(extents, shape), shape, numbers)]


def _mask(x: Tensor, fill: float, box: Sizes) -> Tensor:
    if list(box) == list(x.shape):
        return x.clone(memory_format=torch.contiguous_format)
    return write(x.new_full(x.shape, fill), x, [0] * x.dim(), box)


def _window(x: Tensor, shape: Sizes, offsets: Sizes, box: Sizes) -> Tensor:
    starts = apply_rule("fit", box, shape, [*x.shape, *offsets])
    return write(x.new_zeros(shape), cells(x, box, starts), [0] * x.dim(), box)


def _place(out: Tensor, x: Tensor, offsets: Sizes, box: Sizes) -> Tensor:
    return write(out.clone(memory_format=torch.contiguous_format), x, offsets, box)


def _matmul(a: Tensor, b: Tensor, clear: bool, box: Sizes) -> Tensor:
    """`box` is the batch if any, rows, columns and inner size. `clear` zeroes what lies outside."""
    *batch, rows, columns, inner = box
    result = a.new_empty((*a.shape[:-1], b.shape[-1]))
    part = cells(result, box[:-1])
    if inner == 0 or (clear and part is not result):
        result.zero_()
    if inner and part.numel():
        a, b = cells(a, [*batch, rows, inner]), cells(b, [*batch, inner, columns])
        (torch.bmm if batch else torch.mm)(a, b, out=part)
    return result


def _define_marker(head: str, compute: Kernel, gradients: Gradients, at: Sizes = (0, 0)) -> None:
    """The two arguments `at` are, or have, the shapes of the tile and of the result."""
    (name, parameters), (tile_at, result_at) = head.removesuffix(")").split("("), at

    def shape(given: Tensor | Sizes) -> Sizes:
        return given.shape if isinstance(given, Tensor) else given

    def fake(*args: Any) -> Tensor:
        return args[0].new_empty(shape(args[result_at]))

    def with_extents(*args: Any) -> object:
        return compute(*args[:-1], box_of(args[-1], shape(args[tile_at])))

    operator = define(f"{name}({parameters}, Tensor?[] extents) -> Tensor", with_extents, fake)
    define(f"{name}.box({parameters}, SymInt[] box) -> Tensor", compute, fake)

    # `register_autograd` cannot take a list that mixes tensors with None.
    class TileMarker(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Tensor:
            ctx.arguments = [arg.shape if isinstance(arg, Tensor) else arg for arg in args]
            with below_autograd():
                return operator(*args)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            found = gradients(grad, *ctx.arguments)
            return *found, *[None] * (len(ctx.arguments) - len(found))

    library.impl(name, TileMarker.apply, "Autograd")


define(
    "tile_infer(str rule, Tensor?[] extents, SymInt[] shape, SymInt[] numbers, int count)"
    " -> Tensor[]",
    _infer,
    lambda *args: [torch.empty((), dtype=torch.int64, device="cpu") for _ in range(args[-1])],
)
_define_marker(
    "tile_mask(Tensor x, Scalar fill)",  # `x` inside the box, and `fill` outside it.
    _mask,
    lambda grad, _, fill, extents: (ops.tile_mask.default(grad, 0, extents),),
)
_define_marker(
    "tile_window(Tensor x, SymInt[] shape, SymInt[] offsets)",  # That box of `x`, and zeros.
    _window,
    lambda grad, whole, _, *box: (ops.tile_place.default(grad.new_zeros(whole), grad, *box),),
    at=(1, 1),
)
_define_marker(
    "tile_place(Tensor out, Tensor x, SymInt[] offsets)",  # A copy of `out` with the box of `x`.
    _place,
    lambda grad, _, shape, *box: (
        ops.tile_place.default(grad, grad.new_zeros(shape), *box),
        ops.tile_window.default(grad, shape, *box),
    ),
    at=(1, 0),
)
# What stands for a tile itself in Dynamo's graph. Rules never read it, so nothing should.
library.define("tile_handle(Tensor(a) x) -> Tensor(a)")
library.impl("tile_handle", torch.ops.aten.alias.default, "CompositeImplicitAutograd")
# Only the pass makes these two, after autograd and functionalisation.
_MATMUL = "tile_matmul(Tensor a, Tensor b, bool clear, SymInt[] box) -> Tensor"
define(_MATMUL, _matmul, lambda a, b, *_: a.new_empty((*a.shape[:-1], b.shape[-1])))
_WRITE = "tile_write_(Tensor(a!) out, Tensor x, SymInt[] offsets, SymInt[] box) -> Tensor(a!)"
define(_WRITE, write, lambda out, *_: out)
