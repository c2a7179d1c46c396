"""Notes the code that Dynamo leaves in eager, and warns when that is much of a model."""

import inspect
import re
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import CodeType

from torch import nn

from .._common.notices import warn_once
from .._runtime import recordings
from .._torch_private import dynamo_settings, frames
from . import engines, remedies

_MUCH = 1 / 3
_FUNCTION_IN_A_REASON = re.compile(r"<function (?:\S*<locals>\.)?(\S+)")


@dataclass(frozen=True)
class Uncompiled:
    """Code that Dynamo ran in eager."""

    name: str
    reason: str
    line: str | None
    remedy: str


@dataclass
class _Finding:
    share: float = 0.0  # Of its model's modules, how many ran in eager once this was found.
    # The code and the models that it was seen in: Dynamo does not try them again.
    seen_in: weakref.WeakSet[CodeType | nn.Module] = field(default_factory=weakref.WeakSet)


_findings: dict[Uncompiled, _Finding] = {}
_given_up: weakref.WeakSet[CodeType] = weakref.WeakSet()


def forget() -> None:
    _findings.clear()
    _given_up.clear()


def is_much(uncompiled: Uncompiled) -> bool:
    return uncompiled in _findings and _findings[uncompiled].share >= _MUCH


def known(met: Collection[object], reached: Iterable[object]) -> list[Uncompiled]:
    """Those just `met`, and those seen earlier in what is `reached`. The costliest come first."""
    identities = set()
    for item in reached:
        if inspect.isfunction(item) or isinstance(item, nn.Module):
            identities |= {id(item), id(_code_of(item))}
    relevant = [
        uncompiled
        for uncompiled, finding in _findings.items()
        if uncompiled in met or any(id(place) in identities for place in finding.seen_in)
    ]
    return sorted(relevant, key=lambda uncompiled: -_findings[uncompiled].share)


def note(attempt: frames.Attempt) -> None:
    endings = [*attempt.breaks, attempt.failure] if attempt.failure else attempt.breaks
    outcomes = [_left_by(ending, attempt) for ending in endings]
    left = [uncompiled for uncompiled in outcomes if uncompiled is not None]
    if not left:
        return
    if attempt.failure:
        _given_up.add(attempt.code)

    model = max(map(_without_wrapper, attempt.modules), key=_module_count, default=None)
    share = _eager_share(attempt, model)
    for uncompiled in dict.fromkeys(left):
        finding = _findings.setdefault(uncompiled, _Finding())
        finding.share = max(finding.share, share)
        if model is not None:
            finding.seen_in.add(model)
        if not _is_torchs(attempt.code) and (model is None or attempt.failure):
            finding.seen_in.add(attempt.code)
        for recording in recordings.active:
            recording.skipped.append(uncompiled)
        if finding.share >= _MUCH:
            _warn(uncompiled, "new calls run" if attempt.is_at_limit else engines.MUCH_IN_EAGER)


def _warn(uncompiled: Uncompiled, topic: str) -> None:
    warn_once(
        f"{topic} in eager: Dynamo does not compile {uncompiled.name}, at {uncompiled.line}. "
        f"The cause: {uncompiled.reason.rstrip('.')}. To fix it, {uncompiled.remedy}.",
        topic=topic,
    )


def _left_by(ending: frames.Ending, attempt: frames.Attempt) -> Uncompiled | None:
    """What runs in eager after this. An ordinary graph break leaves only its own call."""
    code = attempt.code
    reason = ending.reason
    line = ending.line or f"{code.co_filename}:{code.co_firstlineno}"
    remedy = remedies.for_a_break(reason, line)
    if reason.startswith("Observed exception"):  # The user's own, which is about to be raised.
        return None
    if attempt.is_at_limit:
        reason = f"it hit Dynamo's recompile limit, and the last guard to fail was `{reason}`"
        is_users = not remedies.is_a_librarys(line) and not dynamo_settings.is_sharing_graphs()
        remedy = remedies.FOR_THE_LIMIT if is_users else remedies.for_a_library()
        return Uncompiled(name_of(code), reason, line, remedy)
    if attempt.lost_a_checkpoint:
        return Uncompiled(f"the code that {name_of(code)} checkpoints", reason, line, remedy)
    if ending is attempt.failure:
        return Uncompiled(name_of(code), reason, line, remedy)
    if "disable" in reason:
        function = _FUNCTION_IN_A_REASON.search(reason)
        name = function[1] if function else "a function"
        return Uncompiled(name, "it is wrapped in torch.compiler.disable", line, remedy)
    if reason == "step_unsupported":
        reason = "Dynamo cannot resume after a graph break that follows this line"
        return Uncompiled(f"the rest of {name_of(code)}", reason, line, remedy)
    return None


def _eager_share(attempt: frames.Attempt, model: nn.Module | None) -> float:
    if attempt.lost_a_checkpoint or attempt.is_at_limit:  # What it calls is lost too.
        return 1.0
    is_lost = attempt.is_outermost and attempt.failure is not None
    states = [is_lost] if model is None else _eager_modules(model, is_lost)
    return sum(states) / len(states)


def _eager_modules(module: nn.Module, caller_is_eager: bool) -> list[bool]:
    """For each module that does work, whether in eager. Dynamo starts only at a user's own code."""
    module = _without_wrapper(module)
    if frames.is_disabled(module.forward):
        return [True] * _module_count(module)
    code = _code_of(module)
    is_builtin = code is None or _is_torchs(code)
    is_eager = caller_is_eager if is_builtin else code in _given_up
    inner = [state for child in module.children() for state in _eager_modules(child, is_eager)]
    return inner if inner and is_builtin else [is_eager, *inner]


def _without_wrapper(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def _module_count(module: nn.Module) -> int:
    return sum(1 for _ in module.modules())


def _is_torchs(code: CodeType) -> bool:
    return code.co_filename.startswith(frames.TORCH_FOLDER)


def _code_of(item: object) -> CodeType | None:
    function = item.forward if isinstance(item, nn.Module) else item
    return getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None


def name_of(code: CodeType) -> str:
    if _is_torchs(code):
        return "the model's forward"
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return name.replace("torch_dynamo_resume_in_", "the rest of ").partition("_at_")[0]
