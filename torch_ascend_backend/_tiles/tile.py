"""The tensor that users hold, and the dispatch of torch's operators to their valid-shape rules."""

import copy
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from .. import _torch_private as private
from ..fx_passes.ops.tile_algebra import ValidShapeError
from ..fx_passes.ops.tile_markers import box_of, boxed, ops
from . import matmul, movement, normalisation, pointwise, reductions
from .padded import Function, Padded, data_of, mask, masked

# Before torch 2.8 Dynamo cannot trace a tensor subclass, so tiles break the graph and run in eager.
CAN_TRACE = private.TILES.is_available

# These say nothing about the elements. Dynamo also asks them of every tile that enters a graph.
_METADATA = """
    size dim ndimension numel nelement stride storage_offset untyped_storage data_ptr element_size
    get_device is_contiguous is_conj is_neg is_inference is_floating_point is_complex is_pinned
    has_names _is_view _is_zerotensor result_type __len__ __dir__ __hash__
    new_empty new_zeros new_ones new_full new_tensor
""".split()  # noqa: SIM905
# Every other property is metadata.
_DATA_PROPERTIES = frozenset(["data", "T", "mT", "H", "mH", "real", "imag"])
_PYTHON_METHODS = frozenset(
    name for name, member in vars(Tensor).items() if inspect.isfunction(member)
)


class Tile(Tensor):
    """A tensor of which only a box from the origin holds data. Made by `view`.

    Rules work on `_plain`, a plain tensor over the same memory, so no graph sees this class.
    """

    _plain: Tensor
    _extents: tuple[Tensor | None, ...]

    @classmethod
    def __torch_function__(cls, func: Function, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_traced = CAN_TRACE and torch.compiler.is_dynamo_compiling()
        dispatch = _dispatch if is_traced else _dispatch_in_eager
        return dispatch(func, args, kwargs or {})

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        box = box_of(self._extents, self._plain.shape)
        shapes = f"shape={tuple(self._plain.shape)}, valid_shape={tuple(box)}"
        return f"Tile({shapes}, valid elements:\n{boxed(self._plain.detach(), box)})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return wrap(Padded(copy.deepcopy(self._plain, memo), self._extents))


def _dispatch(func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Apply the rule of `func`, or raise ValidShapeError if it has none."""
    name = f"{func.__name__}"
    if name == "__get__":  # A property.
        name = f"{func.__self__.__name__}"  # type: ignore[attr-defined]
        if name in _PYTHON_METHODS:  # Dynamo looks these up as if they were properties.
            return lambda *more, **named: _dispatch(getattr(Tensor, name), (*args, *more), named)
        is_metadata = name not in _DATA_PROPERTIES
    else:
        is_metadata = name in _METADATA

    if is_metadata:
        if torch.compiler.is_dynamo_compiling():
            return func(*[data_of(unwrap(arg)) for arg in args], **kwargs)
        with private.ignoring_subclasses():
            return func(*args, **kwargs)

    writes_in_place = kwargs.get("out") is not None or kwargs.get("inplace")
    if name not in _RULES or writes_in_place:
        raise ValidShapeError(_no_rule(name))
    keywords = {key: unwrap(value) for key, value in kwargs.items()}
    positional = [unwrap(arg) for arg in args]
    return wrap(_RULES[name](func, *positional, **keywords))


# Dynamo may inline the rules into a user's function, but must not compile them by themselves after
# a graph break: it does not guard on `func`, and would run one operator for another.
_dispatch_in_eager = torch.compiler.disable(_dispatch)
private.skip_code(Tile.__torch_function__.__code__)


def _no_rule(name: str) -> str:
    is_in_place = name in _UPDATES or (name.endswith("_") and not name.endswith("__"))
    if is_in_place or name in _RULES:  # One that has a rule was given `out` or `inplace`.
        return (
            f"{name} has no valid-shape rule when it writes in place. Use the form that returns a "
            "new tile, and store a tile with ascend.assemble(tile, offsets, out)."
        )
    return (
        f"{name} has no valid-shape rule, so it could mistake a tile's padding for data. Write the "
        "tile into a plain tensor with ascend.assemble(tile, offsets, out), and apply it to that."
    )


def unwrap(x: Any) -> Any:
    """An argument as a rule takes it, with a `Padded` for each tile."""
    if isinstance(x, Tile):
        if not hasattr(x, "_plain"):
            raise ValidShapeError("iterating over a tile loses its valid shape: use tile.unbind()")
        with private.ignoring_subclasses():
            if x.requires_grad and not x._plain.requires_grad and torch.is_grad_enabled():
                _reconnect(x)
        return Padded(x._plain, x._extents)
    if type(x) in (list, tuple):
        return type(x)([unwrap(item) for item in x])
    return x


@torch.compiler.disable
def _reconnect(tile: Tile) -> None:
    """A custom `autograd.Function` gives its history to the tile, after `_plain` was made."""
    with private.ignoring_subclasses():
        tile._plain = mask(tile.as_subclass(Tensor), tile._extents)


@torch.compiler.assume_constant_result
def _is_in_custom_function() -> bool:
    """Whether Dynamo is now tracing the inside of an `autograd.Function`.

    This can go when Dynamo follows a gradient to a tensor that a subclass holds as an attribute.
    """
    tracer: Any = private.InstructionTranslator.current_tx().output.current_tracer
    while tracer is not None and "autograd" not in str(tracer.source_target):
        tracer = tracer.parent
    return tracer is not None


def wrap(x: Any) -> Any:
    """A rule's result as the user gets it. One with no dimensions is a plain tensor."""
    if type(x) in (list, tuple):
        return type(x)([wrap(item) for item in x])
    if isinstance(x, reductions.Extremes):
        return reductions.Extremes(wrap(x.values), wrap(x.indices))
    if not isinstance(x, Padded):
        return x
    if not x.rank:
        return x.data
    handle = x.data
    if torch.compiler.is_dynamo_compiling():
        if _is_in_custom_function():  # Traced, it would give no gradient to the tile's `_plain`.
            private.graph_break()
        handle = ops.tile_handle.default(x.data)
    tile = handle.as_subclass(Tile)
    tile._plain = x.data
    tile._extents = tuple(x.extents)
    return tile


def require_rules_were_applied(graph: Graph, inputs: Sequence[object]) -> None:
    """Refuse a graph in which Dynamo has taken a tile for a plain tensor.

    It does so for `abs(tile)`, and for tiles passed in a tuple. This kind of exception makes it run
    the function in eager with a warning, or fail under `fullgraph=True`. This can go when Dynamo
    honours `__torch_function__` in both cases.
    """
    placeholders = graph.find_nodes(op="placeholder")
    tiles = [node for node, x in zip(placeholders, inputs) if type(x) is Tile]
    tiles += graph.find_nodes(op="call_function", target=ops.tile_handle.default)
    users = [user for tile in tiles for user in tile.users if user.op != "output"]
    if users:
        name = getattr(users[0].target, "__name__", users[0].target)
        raise private.UnsupportedFakeTensorException(
            f"torch.compile traced {name} on a tile without its valid-shape rule. Pass tiles in a "
            "list and not a tuple, as in torch.cat([a, b]), and write tile.abs() for abs(tile)"
        )


def _backward(func: Function, *args: object, **kwargs: object) -> Any:
    return func(*data_of(args), **{key: data_of(value) for key, value in kwargs.items()})


def _grad(func: Function, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.autograd.grad`. The gradient of a tile is a tile of the same valid shape."""
    gradients = []
    for grad, x in zip(_backward(func, outputs, inputs, *args, **kwargs), inputs):
        is_tile = isinstance(x, Padded) and grad is not None
        gradients.append(masked(grad, x.extents) if is_tile else grad)
    return tuple(gradients)


_UPDATES = frozenset(["__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__set__"])
_RULES: dict[str, Function] = {
    **pointwise.RULES,
    **movement.RULES,
    **reductions.RULES,
    **normalisation.RULES,
    **matmul.RULES,
    "backward": _backward,
    "grad": _grad,
}
