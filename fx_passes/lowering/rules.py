"""The table of lowering rules, and the type conversions that rules share."""

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar

import sympy
import torch

from ...kernels.ir import HALF_TYPES, ITEM_BYTES, Size, expr as ex, value_type
from ...kernels.ir.sizes import Shapes, product
from ..graph.nodes import shape_of

Argument: TypeAlias = ex.Expr | ex.Number | sympy.Expr  # A tensor, a number or a dynamic size.
Dims = int | Sequence[int] | None
Rule = Callable[..., Any]  # Takes a Call and the operator's arguments; gives its results.
R = TypeVar("R", bound=Rule)

RULES: dict[object, Rule] = {}  # By overload, or else by operator.
VIEWS: set[object] = set()  # These cost nothing, so every kernel that reads one has its own copy.
GENERATORS: set[object] = set()  # So do these, which read no tensor.
ELEMENTWISE: set[object] = set()
EXACT_OPERANDS: set[object] = set()  # The last bit of a half-type operand can change their result.

_FLOAT32_LIMIT = 3.4028235677973366e38  # Where rounding reaches infinity.


class Unsupported(Exception):
    """The operator runs in eager. The message says why."""


def rule(*operators: object, kinds: Sequence[set[object]] = ()) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(operators, function))
        for kind in kinds:
            kind.update(operators)
        return function

    return register


view, generator = partial(rule, kinds=[VIEWS]), partial(rule, kinds=[GENERATORS])
elementwise = partial(rule, kinds=[ELEMENTWISE])
exact = partial(rule, kinds=[EXACT_OPERANDS])
discontinuous = partial(rule, kinds=[ELEMENTWISE, EXACT_OPERANDS])


def is_listed(operator: object, table: Container[object]) -> bool:
    return operator in table or getattr(operator, "overloadpacket", None) in table


def rule_for(operator: object) -> Rule | None:
    return RULES.get(operator) or RULES.get(getattr(operator, "overloadpacket", None))


def type_name(dtype: torch.dtype) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in ITEM_BYTES:
        raise Unsupported(f"kernels do not compute in {name}")
    return name


@dataclass
class Call:
    """One operator being lowered. Tensors arrive as expressions and sizes as ints or sympy."""

    result: Any  # Traced: a fake tensor, or a tuple of them.
    shapes: Shapes
    traced: dict[ex.Expr, object] = field(default_factory=dict)  # What each operand stands for.

    @property
    def first(self) -> torch.Tensor:
        several = isinstance(self.result, tuple | list)
        return next(r for r in self.result if r is not None) if several else self.result

    @property
    def shape(self) -> ex.Shape:
        return shape_of(self.first)

    def common_type(self, a: Argument, b: Argument) -> torch.dtype:
        def stand_in(x: Argument) -> torch.Tensor | ex.Number:
            value = self.traced[x] if isinstance(x, ex.Expr) else x
            if isinstance(value, torch.Tensor | bool | int | float):
                return value
            return {torch.SymFloat: 1.0, torch.SymBool: True}.get(type(value), 1)

        return torch.result_type(stand_in(a), stand_in(b))

    def convert(self, x: Argument, dtype: torch.dtype | None = None) -> ex.Expr:
        """`x` as eager converts it to `dtype`, by default the result's; halves are rounded."""
        dtype = dtype or self.first.dtype
        converted = as_value(x, value_type(type_name(dtype)))
        own = getattr(self.traced.get(x), "dtype", None) if isinstance(x, ex.Expr) else None
        return converted if own == dtype else rounded(converted, dtype)

    def number(self, x: Argument) -> ex.Expr:
        """A coefficient, which eager keeps at the precision in which it computes."""
        dtype = value_type(type_name(self.first.dtype))
        return as_value(x, "int32" if dtype == "bool" else dtype)

    def numeric(self, x: Argument, dtype: torch.dtype | None = None) -> ex.Expr:
        x = self.convert(x, dtype)
        return ex.cast(x, "int32") if x.dtype == "bool" else x


def as_value(x: Argument, dtype: str) -> ex.Expr:
    if isinstance(x, ex.Given):  # Converted before the launch, where every type is cheap.
        converts = dtype == "float32" or (x.dtype, dtype) == ("bool", "int64")
        return ex.Given(x.shape, dtype, x.key) if converts else ex.cast(x, dtype)
    if isinstance(x, ex.Expr):
        return ex.cast(x, dtype)
    if isinstance(x, complex):
        raise Unsupported("kernels do not compute with complex numbers")
    if not isinstance(x, bool | int | float):
        return as_value(ex.Given((), "int64", x), dtype)
    if dtype == "float32" and abs(x) >= _FLOAT32_LIMIT:
        x = math.copysign(math.inf, x)
    limit = 2 ** (8 * ITEM_BYTES[dtype] - 1)
    if dtype.startswith("int") and not -limit <= x < limit:
        raise Unsupported(f"{x} does not fit in {dtype}")
    return ex.full((), x, dtype)


def rounded(x: ex.Expr, dtype: torch.dtype) -> ex.Expr:
    name = str(dtype).removeprefix("torch.")
    if name not in HALF_TYPES or (isinstance(x, ex.Full) and x.number in (0, 1, -1)):
        return x
    return ex.apply(f"round_{name}", x)


def count(shape: Sequence[Size], dims: Sequence[int]) -> ex.Expr:
    return as_value(product(shape[dim] for dim in dims), "float32")


def mean(x: ex.Expr, dims: Sequence[int]) -> ex.Expr:
    return ex.reduce("sum", x, dims) / count(x.shape, dims)


def dims_of(x: ex.Expr, dims: Dims) -> list[int]:
    """Reduced dimensions, from 0. None, or an empty list, means all."""
    rank = len(x.shape)
    chosen = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in chosen) if rank else []
