"""One parameter's step of Adam or SGD. `unroll_foreach` has split the others off."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

from ...kernels.ir import expr as ex
from ..ops.optimizer_steps import FORMULAS
from .rules import Call, Unsupported, as_value, rule

_FUNCTIONS = SimpleNamespace(sqrt=partial(ex.apply, "sqrt"), maximum=partial(ex.apply, "maximum"))


def _step(
    formula: Callable[..., list[ex.Expr]],
    call: Call,
    updated: list[ex.Expr],
    read: list[ex.Expr],
    settings: list[ex.Expr],
    rows: int,
    flags: list[bool],
) -> list[ex.Expr]:
    if rows != 1:
        raise Unsupported("it was not split by parameter")
    operands = ([as_value(x, "float32") for x in own] for own in (updated, read, settings))
    return formula(_FUNCTIONS, *operands, flags)


for _operator, _formula in FORMULAS.items():
    rule(_operator)(partial(_step, _formula))
