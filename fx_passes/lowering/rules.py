"""The table of lowering rules, and the type conversions that rules share.

A rule takes a `Call` and then the operator's own arguments, with each tensor as an expression:

    @elementwise(aten.masked_fill)
    def _masked_fill(call, x, mask, value):
        return where(mask, call.convert(value), x)

It gives an expression for each result, or raises `Unsupported`. The caller casts, reshapes or
expands each to what was traced, so a rule may keep reduced dimensions and need not broadcast.

A rule promotes its own operands, in one of three ways. For a bfloat16 result, and a Python 0.1:

| Method | Gives | For |
|---|---|---|
| `call.convert` | 0.10009765625, as if it had been stored in the result's type | Copying |
| `call.numeric` | The same, but for a bool result it gives an int32 | Arithmetic |
| `call.unrounded` | 0.1 in float32, the type in which the result is computed | Coefficients |
"""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

import sympy
import torch

from ...kernels.ir import HALF_TYPES, ITEM_BYTES, Size, expr as ex, value_type
from ...kernels.ir.ops import FLOAT32_OVERFLOW
from ...kernels.ir.sizes import Shapes, product
from ..graph.nodes import shape_of

Argument: TypeAlias = ex.Expr | ex.Number | sympy.Expr  # A tensor, a number or a dynamic size.
Dims = int | Sequence[int] | None
Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

# Each table holds overloads, such as `aten.add.Tensor`, and whole operators, such as `aten.exp`.
RULES: dict[object, Rule] = {}
# Views cost nothing, so every kernel that reads one has its own copy.
VIEWS: set[object] = set()
# So do generators, which read no tensor.
GENERATORS: set[object] = set()
ELEMENTWISE: set[object] = set()
# The last bit of a half-type operand can change the result of these. See `rounding`.
EXACT_OPERANDS: set[object] = set()


class Unsupported(Exception):
    """The operator runs in eager. The message says why."""


def rule(*operators: object, kinds: Sequence[set[object]] = ()) -> Callable[[R], R]:
    """A decorator that makes a function the rule of `operators`, and lists them in `kinds`."""

    def register(function: R) -> R:
        for operator in operators:
            RULES[operator] = function
        for kind in kinds:
            kind.update(operators)
        return function

    return register


# Decorators for the usual kinds. `exact` marks a rule whose operands need eager's very bits, such
# as a maximum's or a norm's, and `discontinuous` an elementwise one that does, such as `<`.
view = partial(rule, kinds=[VIEWS])
generator = partial(rule, kinds=[GENERATORS])
elementwise = partial(rule, kinds=[ELEMENTWISE])
exact = partial(rule, kinds=[EXACT_OPERANDS])
discontinuous = partial(rule, kinds=[ELEMENTWISE, EXACT_OPERANDS])


def is_listed(operator: object, table: Container[object]) -> bool:
    """Whether `table` holds this overload, or the operator that it belongs to."""
    return operator in table or getattr(operator, "overloadpacket", None) in table


def rule_for(operator: object) -> Rule | None:
    return RULES.get(operator) or RULES.get(getattr(operator, "overloadpacket", None))


def type_name(dtype: torch.dtype) -> str:
    """The IR's name for a type. Raises Unsupported if the IR lacks it."""
    name = str(dtype).removeprefix("torch.")
    if name not in ITEM_BYTES:
        raise Unsupported(f"kernels do not compute in {name}")
    return name


def compute_type(dtype: torch.dtype) -> str:
    """The type in which a kernel computes with a tensor of `dtype`: float32 for a half type."""
    return value_type(type_name(dtype))


@dataclass
class Call:
    """One operator being lowered. Tensors arrive as expressions and sizes as ints or sympy."""

    result: Any  # As traced: a fake tensor, or a tuple of them.
    shapes: Shapes
    # What each operand stands for. An expression alone does not tell a half type from float32.
    fake_values: dict[ex.Expr, object] = field(default_factory=dict)

    @property
    def first_result(self) -> torch.Tensor:
        """The first result, as a fake tensor."""
        if isinstance(self.result, tuple | list):
            return next(result for result in self.result if result is not None)
        return self.result

    @property
    def shape(self) -> ex.Shape:
        """Of the first result."""
        return shape_of(self.first_result)

    def common_type(self, a: Argument, b: Argument) -> torch.dtype:
        """The type to which eager promotes two operands."""
        return torch.result_type(self._for_promotion(a), self._for_promotion(b))

    def _for_promotion(self, x: Argument) -> torch.Tensor | ex.Number:
        """Something that `torch.result_type` accepts, and promotes as it would `x`."""
        value = self.fake_values[x] if isinstance(x, ex.Expr) else x
        if isinstance(value, torch.Tensor | bool | int | float):
            return value
        if isinstance(value, torch.SymFloat):
            return 1.0
        if isinstance(value, torch.SymBool):
            return True
        return 1

    def convert(self, x: Argument, dtype: torch.dtype | None = None) -> ex.Expr:
        """`x` as eager converts it to `dtype`, by default the result's; halves are rounded."""
        dtype = dtype or self.first_result.dtype
        converted = as_value(x, compute_type(dtype))
        source = self.fake_values.get(x) if isinstance(x, ex.Expr) else None
        if isinstance(source, torch.Tensor) and source.dtype == dtype:
            return converted  # There is no cast in eager, so `rounding` decides.
        return rounded(converted, dtype)

    def unrounded(self, x: Argument) -> ex.Expr:
        """`x` in the type in which the result is computed, as eager keeps a coefficient."""
        dtype = compute_type(self.first_result.dtype)
        return as_value(x, "int32" if dtype == "bool" else dtype)

    def numeric(self, x: Argument, dtype: torch.dtype | None = None) -> ex.Expr:
        """As `convert`, but fit for arithmetic: a bool becomes an int32."""
        x = self.convert(x, dtype)
        return ex.cast(x, "int32") if x.dtype == "bool" else x


def as_value(x: Argument, dtype: str) -> ex.Expr:
    """Any argument as an expression of the IR's type `dtype`, with no rounding to a half type."""
    if isinstance(x, ex.ScalarArgument):
        # Convert it before the launch, where every type is cheap, if that gives the same number.
        if dtype == "float32" or (x.dtype == "bool" and dtype == "int64"):
            return ex.ScalarArgument(x.shape, dtype, x.key)
        return ex.cast(x, dtype)
    if isinstance(x, ex.Expr):
        return ex.cast(x, dtype)
    if isinstance(x, complex):
        raise Unsupported("kernels do not compute with complex numbers")
    if not isinstance(x, bool | int | float):  # A dynamic size.
        return as_value(ex.ScalarArgument((), "int64", x), dtype)

    if dtype == "float32" and abs(x) >= FLOAT32_OVERFLOW:
        x = math.copysign(math.inf, x)
    limit = 2 ** (8 * ITEM_BYTES[dtype] - 1)
    if dtype.startswith("int") and not -limit <= x < limit:
        raise Unsupported(f"{x} does not fit in {dtype}")
    return ex.full((), x, dtype)


def rounded(x: ex.Expr, dtype: torch.dtype) -> ex.Expr:
    """`x` as it would be after a store in `dtype`. Only half types change anything."""
    name = str(dtype).removeprefix("torch.")
    if name not in HALF_TYPES:
        return x
    if isinstance(x, ex.Full) and x.number in (0, 1, -1):
        return x
    return ex.apply(f"round_{name}", x)


def count(shape: Sequence[Size], dims: Sequence[int]) -> ex.Expr:
    """How many elements a reduction over `dims` combines, as a float."""
    return as_value(product(shape[dim] for dim in dims), "float32")


def mean(x: ex.Expr, dims: Sequence[int]) -> ex.Expr:
    return ex.reduce("sum", x, dims) / count(x.shape, dims)


def dims_of(x: ex.Expr, dims: Dims) -> list[int]:
    """Reduced dimensions, from 0. None, or an empty list, means all."""
    rank = len(x.shape)
    if rank == 0:
        return []
    if isinstance(dims, int):
        dims = [dims]
    return sorted(dim % rank for dim in dims or range(rank))
