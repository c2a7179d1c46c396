"""Notes the code that Dynamo leaves in eager, and warns when that is much of a model."""

import functools
import inspect
import re
import weakref
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from types import CodeType

from torch import nn

from .._runtime import recordings
from .._torch_private import frames
from ..kernels.notices import showing, warn_once

_MUCH = 1 / 3
_LIMIT_REMEDY = (
    "keep that value the same from call to call, or pass it as a tensor; for sizes, compile with "
    "dynamic=True; or raise torch._dynamo.config.recompile_limit"
)
# By words in Dynamo's reason, first match first.
_REMEDIES = {
    "side effect": "move the side effect out of the checkpointed function, or set "
    "torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True to have it once",
    "disable": "remove torch.compiler.disable, or put it on a smaller function",
    "data-dependent": "replace the branch on a tensor's value with torch.where or torch.cond",
    "item()": "keep the value in a tensor, or read it outside the compiled function",
    "print": "print outside the compiled function",
    "logg": "log outside the compiled function",
    "dynamic shape": "use a mask with torch.where, so that no size depends on data",
    "": "move that line out of the compiled function, or write it with torch's operators",
}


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


@functools.cache
def install() -> None:
    frames.follow("ascend", lambda code: showing(f"compiling {_name(code)}"), _note)


def forget() -> None:
    _findings.clear()
    _given_up.clear()


def remedy_for(reason: str) -> str:
    return next(remedy for words, remedy in _REMEDIES.items() if words in reason.lower())


def is_much(uncompiled: Uncompiled) -> bool:
    return uncompiled in _findings and _findings[uncompiled].share >= _MUCH


def known(met: Collection[object], reached: Iterable[object]) -> list[Uncompiled]:
    """Those just `met`, and those seen earlier in what is `reached`. The costliest come first."""
    items = [item for item in reached if inspect.isfunction(item) or isinstance(item, nn.Module)]
    keys = {id(key) for item in items for key in (item, _code_of(item))}
    ordered = sorted(_findings.items(), key=lambda pair: -pair[1].share)
    return [own for own, at in ordered if own in met or any(id(key) in keys for key in at.seen_in)]


def _note(attempt: frames.Attempt) -> None:
    code = attempt.code
    endings = [*attempt.breaks, *filter(None, [attempt.failure])]
    if not (found := {own: end for end in endings if (own := _left_by(end, attempt))}):
        return
    if attempt.failure:
        _given_up.add(code)
    models = [getattr(own, "_orig_mod", own) for own in attempt.modules]
    model = max(models, key=lambda own: sum(1 for _ in own.modules()), default=None)
    is_lost = attempt.is_outermost and attempt.failure is not None
    states = [is_lost] if model is None else _eager_modules(model, is_lost)
    for own, ending in found.items():
        finding = _findings.setdefault(own, _Finding())
        is_whole = ending.is_in_checkpoint or attempt.is_at_limit  # What it calls is lost too.
        finding.share = max(finding.share, 1.0 if is_whole else sum(states) / len(states))
        if model is not None:
            finding.seen_in.add(model)
        if not _is_torchs(code) and (model is None or attempt.failure):
            finding.seen_in.add(code)
        for recording in recordings.active:
            recording.skipped.append(own)
        if finding.share >= _MUCH:
            topic = "new calls run" if attempt.is_at_limit else "much of the model runs"
            warn_once(
                f"{topic} in eager: Dynamo does not compile {own.name}, at {own.line}. "
                f"The cause: {own.reason.rstrip('.')}. To mend it, {own.remedy}.",
                topic=topic,
            )


def _left_by(ending: frames.Ending, attempt: frames.Attempt) -> Uncompiled | None:
    """What runs in eager after this. An ordinary graph break leaves only its own call."""
    code, reason, remedy = attempt.code, ending.reason, remedy_for(ending.reason)
    line = ending.line or f"{code.co_filename}:{code.co_firstlineno}"
    if reason.startswith("Observed exception"):  # The user's own, which is about to be raised.
        return None
    if attempt.is_at_limit:
        reason = f"it hit Dynamo's recompile limit, and the last guard to fail was `{reason}`"
        return Uncompiled(_name(code), reason, line, _LIMIT_REMEDY)
    if ending.is_in_checkpoint:
        return Uncompiled(f"the code that {_name(code)} checkpoints", reason, line, remedy)
    if ending is attempt.failure:
        return Uncompiled(_name(code), reason, line, remedy)
    if "disable" in reason:
        name = "".join(re.findall(r"<function (?:\S*<locals>\.)?(\S+)", reason)[:1]) or "a function"
        return Uncompiled(name, "it is wrapped in torch.compiler.disable", line, remedy)
    if reason == "step_unsupported":
        reason = "Dynamo cannot resume after a graph break that follows this line"
        return Uncompiled(f"the rest of {_name(code)}", reason, line, remedy)
    return None


def _is_torchs(code: CodeType) -> bool:
    return code.co_filename.startswith(frames.TORCH_FOLDER)


def _eager_modules(module: nn.Module, caller_is_eager: bool) -> list[bool]:
    """For each module that does work, whether in eager. Dynamo starts only at a user's own code."""
    module = getattr(module, "_orig_mod", module)
    if frames.is_disabled(module.forward):
        return [True for _ in module.modules()]
    code = _code_of(module)
    is_builtin = code is None or _is_torchs(code)
    is_eager = caller_is_eager if is_builtin else code in _given_up
    inner = [state for child in module.children() for state in _eager_modules(child, is_eager)]
    return inner if inner and is_builtin else [is_eager, *inner]


def _code_of(item: object) -> CodeType | None:
    function = item.forward if isinstance(item, nn.Module) else item
    return getattr(inspect.unwrap(function), "__code__", None) if callable(function) else None


def _name(code: CodeType) -> str:
    if _is_torchs(code):
        return "the model's forward"
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    return name.replace("torch_dynamo_resume_in_", "the rest of ").partition("_at_")[0]
