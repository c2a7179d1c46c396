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
Gradients = tuple[Tensor, ...]

ops = torch.ops.ascend


def as_extent(number: int) -> Tensor:
    return torch.tensor(number, dtype=torch.int64, device="cpu")


def read_extent(extent: Tensor) -> int:
    return int(extent)


def box_of(extents: Extents, shape: Sizes) -> list[int]:
    """The valid shape, as integers."""
    return [size if extent is None else int(extent) for extent, size in zip(extents, shape)]


def boxed(x: Tensor, box: Sizes, starts: Sizes | None = None) -> Tensor:
    """The view of `x` that a box covers."""
    for dim, extent in enumerate(box):
        if extent != x.shape[dim]:
            x = x.narrow(dim, starts[dim] if starts else 0, extent)
    return x


def write(out: Tensor, x: Tensor, offsets: Sizes, box: Sizes) -> Tensor:
    """Copy that box of `x` into `out` at `offsets`, in place."""
    starts = apply_rule("fit", box, x.shape, [*out.shape, *offsets])
    source = boxed(x, box)
    # An empty copy is still recorded, so that gradients are zeros rather than missing.
    if source.numel() or (torch.is_grad_enabled() and x.requires_grad):
        boxed(out, box, starts).copy_(source)
    return out


def _infer(rule: str, extents: Extents, shape: Sizes, numbers: Sizes, count: int) -> list[Tensor]:
    """A rule of `tile_algebra`, from extents to extents. `count` is how many it gives."""
    results = apply_rule(rule, box_of(extents, shape), shape, numbers)
    return [as_extent(result) for result in results]


def _fake_infer(
    rule: str, extents: Extents, shape: Sizes, numbers: Sizes, count: int
) -> list[Tensor]:
    return [torch.empty((), dtype=torch.int64, device="cpu") for _ in range(count)]


def _mask(x: Tensor, fill: float, box: Sizes) -> Tensor:
    """`x` inside the box, and `fill` outside it."""
    if list(box) == list(x.shape):
        return x.clone(memory_format=torch.contiguous_format)
    return write(x.new_full(x.shape, fill), x, [0] * x.dim(), box)


def _mask_gradients(grad: Tensor, x_shape: Sizes, fill: float, extents: Extents) -> Gradients:
    return (ops.tile_mask.default(grad, 0, extents),)


def _window(x: Tensor, shape: Sizes, offsets: Sizes, box: Sizes) -> Tensor:
    """A tile of `shape` that holds the box of `x` at `offsets`, and zeros."""
    starts = apply_rule("fit", box, shape, [*x.shape, *offsets])
    return write(x.new_zeros(shape), boxed(x, box, starts), [0] * x.dim(), box)


def _window_gradients(
    grad: Tensor, x_shape: Sizes, shape: Sizes, offsets: Sizes, extents: Extents
) -> Gradients:
    return (ops.tile_place.default(grad.new_zeros(x_shape), grad, offsets, extents),)


def _place(out: Tensor, x: Tensor, offsets: Sizes, box: Sizes) -> Tensor:
    """A copy of `out`, with the box of `x` at `offsets`."""
    return write(out.clone(memory_format=torch.contiguous_format), x, offsets, box)


def _place_gradients(
    grad: Tensor, out_shape: Sizes, x_shape: Sizes, offsets: Sizes, extents: Extents
) -> Gradients:
    of_out = ops.tile_place.default(grad, grad.new_zeros(x_shape), offsets, extents)
    of_x = ops.tile_window.default(grad, x_shape, offsets, extents)
    return of_out, of_x


def _matmul(a: Tensor, b: Tensor, clear: bool, box: Sizes) -> Tensor:
    """`box` is the batch if any, rows, columns and inner size. `clear` zeroes what lies outside."""
    *batch, rows, columns, inner = box
    result = _empty_product(a, b)
    part = boxed(result, [*batch, rows, columns])
    if inner == 0 or (clear and part is not result):
        result.zero_()
    if inner and part.numel():
        multiply = torch.bmm if batch else torch.mm
        multiply(boxed(a, [*batch, rows, inner]), boxed(b, [*batch, inner, columns]), out=part)
    return result


def _empty_product(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


def _shape_of(given: Tensor | Sizes) -> Sizes:
    return given.shape if isinstance(given, Tensor) else given


def _define_marker(
    name: str,
    parameters: str,
    compute: Kernel,
    gradients: Callable[..., Gradients],
    tile_at: int,
    result_at: int,
) -> None:
    """Define an operator that takes extents last, and its overload that takes a box.

    The arguments at `tile_at` and `result_at` are, or have, the tile's shape and the result's.
    `gradients` is given the operator's arguments, with its shape in place of each tensor.
    """

    def fake(*args: Any) -> Tensor:
        return args[0].new_empty(_shape_of(args[result_at]))

    def with_extents(*args: Any) -> object:
        *leading, extents = args
        return compute(*leading, box_of(extents, _shape_of(args[tile_at])))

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
            of_tensors = gradients(grad, *ctx.arguments)
            of_others = [None] * (len(ctx.arguments) - len(of_tensors))
            return *of_tensors, *of_others

    library.impl(name, TileMarker.apply, "Autograd")


define(
    "tile_infer(str rule, Tensor?[] extents, SymInt[] shape, SymInt[] numbers, int count)"
    " -> Tensor[]",
    _infer,
    _fake_infer,
)
_define_marker("tile_mask", "Tensor x, Scalar fill", _mask, _mask_gradients, tile_at=0, result_at=0)
_define_marker(
    "tile_window",
    "Tensor x, SymInt[] shape, SymInt[] offsets",
    _window,
    _window_gradients,
    tile_at=1,
    result_at=1,
)
_define_marker(
    "tile_place",
    "Tensor out, Tensor x, SymInt[] offsets",
    _place,
    _place_gradients,
    tile_at=1,
    result_at=0,
)

# What stands for a tile itself in Dynamo's graph. Rules never read it, so nothing should.
library.define("tile_handle(Tensor(a) x) -> Tensor(a)")
library.impl("tile_handle", torch.ops.aten.alias.default, "CompositeImplicitAutograd")

# Only the pass makes these two, after autograd and functionalisation.
define(
    "tile_matmul(Tensor a, Tensor b, bool clear, SymInt[] box) -> Tensor", _matmul, _empty_product
)
define(
    "tile_write_(Tensor(a!) out, Tensor x, SymInt[] offsets, SymInt[] box) -> Tensor(a!)",
    write,
    lambda out, *_: out,
)
