"""Checks the options of `torch.compile(..., backend="ascend")`."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

import torch

from ._torch_private import OpOverload, OpOverloadPacket
from .fx_passes.graph.context import Options
from .fx_passes.pipeline import PASSES

# Inductor's modes are accepted, so that changing the backend is the only edit.
_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs", "lite")


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    given = dict(options or {})
    _require_among("mode", mode or "default", _MODES)
    for name in given:
        _require_among("option", name, [field.name for field in dataclasses.fields(Options)])
    if mode == "reduce-overhead":
        given.setdefault("replay", True)
    for name in given.keys() & {"tune", "strict", "replay"}:
        _require_among(f"value of {name}", given[name], (True, False))
    if given.get("verify") is not None:
        _require_among("value of verify", given["verify"], ("first", "always", "off"))
    given["disable"] = tuple(_listed("disable", given.get("disable")))
    for name in given["disable"]:
        _require_among("pass", name, list(PASSES))
    given["cpu_ops"] = tuple(map(_operator_name, _listed("cpu_ops", given.get("cpu_ops"))))
    if (folder := given.get("dump_dir")) is not None:
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"ascend backend: dump_dir must be a path, not {folder!r}")
        given["dump_dir"] = os.fspath(folder)
    if (budget := given.get("activation_memory")) not in (None, "auto"):
        if type(budget) not in (int, float) or not 0 <= budget < math.inf or 0 < budget <= 1:
            valid = "a number of bytes, such as 20 * 2**30, or 'auto'"
            raise ValueError(f"ascend backend: activation_memory must be {valid}, not {budget!r}")
        given["activation_memory"] = int(budget)
    return Options(**given)


def _require_among(what: str, value: object, valid: Collection[object]) -> None:
    if value not in valid:
        choices = ", ".join(map(repr, valid))
        raise ValueError(f"ascend backend: unknown {what} {value!r}; valid ones are {choices}")


def _listed(option: str, value: object) -> list[object]:
    if isinstance(value, list | tuple | set | frozenset):
        return sorted(value, key=str)
    if value is None or isinstance(value, str) or callable(value):
        return [] if value is None else [value]
    raise ValueError(f"ascend backend: {option} must be a list of names, not {value!r}")


def _operator_name(operator: object) -> str:
    is_function = callable(operator) and not isinstance(operator, OpOverload | OpOverloadPacket)
    text = str(getattr(operator, "__name__", operator) if is_function else operator)
    name = text.removeprefix("torch.ops.").removeprefix("torch.").replace("::", ".")
    for candidate in (name, f"aten.{name}"):
        with contextlib.suppress(AttributeError, RuntimeError):
            if isinstance(found := attrgetter(candidate)(torch.ops), OpOverload | OpOverloadPacket):
                return str(found)
    valid = "valid ones are those of torch.ops, named as 'sort', 'aten.sort' or 'aten.sort.stable'"
    raise ValueError(f"ascend backend: unknown operator {operator!r} in cpu_ops; {valid}")
