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
_SWITCHES = ("tune", "strict", "replay", "skip_padding")


def parse_options(mode: str | None, options: Mapping[str, Any] | None) -> Options:
    """Raises ValueError, with the valid choices, for anything unknown."""
    given = dict(options or {})
    _require_among("mode", mode or "default", _MODES)
    known = [field.name for field in dataclasses.fields(Options)]
    for name in given:
        _require_among("option", name, known)
    if mode == "reduce-overhead":
        given.setdefault("replay", True)

    for name in _SWITCHES:
        if name in given:
            _require_among(f"value of {name}", given[name], (True, False))
    if given.get("verify") is not None:
        _require_among("value of verify", given["verify"], ("first", "always", "off"))
    given["disable"] = _pass_names(given.get("disable"))
    given["cpu_ops"] = tuple(map(_operator_name, _listed("cpu_ops", given.get("cpu_ops"))))
    given["dump_dir"] = _folder(given.get("dump_dir"))
    given["activation_memory"] = _budget(given.get("activation_memory"))
    return Options(**given)


def _pass_names(value: object) -> tuple[object, ...]:
    names = _listed("disable", value)
    for name in names:
        _require_among("pass", name, list(PASSES))
    return tuple(names)


def _folder(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"ascend backend: dump_dir must be a path, not {value!r}")
    return os.fspath(value)


def _budget(value: Any) -> int | str | None:
    if value in (None, "auto"):
        return value
    # A number above 0 and up to 1 was surely meant as a fraction, as torch's own setting is.
    if type(value) not in (int, float) or not (value == 0 or 1 < value < math.inf):
        valid = "a number of bytes, such as 20 * 2**30, or 'auto'"
        raise ValueError(f"ascend backend: activation_memory must be {valid}, not {value!r}")
    return int(value)


def _require_among(what: str, value: object, valid: Collection[object]) -> None:
    if value not in valid:
        choices = ", ".join(map(repr, valid))
        raise ValueError(f"ascend backend: unknown {what} {value!r}; valid ones are {choices}")


def _listed(option: str, value: object) -> list[object]:
    """One item or several, sorted so that their order never makes a new entry in the cache."""
    if value is None:
        return []
    if isinstance(value, list | tuple | set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, str) or callable(value):
        return [value]
    raise ValueError(f"ascend backend: {option} must be a list of names, not {value!r}")


def _operator_name(operator: object) -> str:
    """`aten.sort` for "sort", "aten::sort", `torch.sort` or `torch.ops.aten.sort`."""
    text = str(operator)
    if callable(operator) and not isinstance(operator, OpOverload | OpOverloadPacket):
        text = str(getattr(operator, "__name__", operator))
    name = text.removeprefix("torch.ops.").removeprefix("torch.").replace("::", ".")
    for candidate in (name, f"aten.{name}"):
        with contextlib.suppress(AttributeError, RuntimeError):
            found = attrgetter(candidate)(torch.ops)
            if isinstance(found, OpOverload | OpOverloadPacket):
                return str(found)
    valid = "valid ones are those of torch.ops, named as 'sort', 'aten.sort' or 'aten.sort.stable'"
    raise ValueError(f"ascend backend: unknown operator {operator!r} in cpu_ops; {valid}")
