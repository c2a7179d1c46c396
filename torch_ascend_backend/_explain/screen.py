"""A report as text. On one screen: a verdict, then what was not compiled, costliest first."""

from __future__ import annotations

import os
import shutil
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .._codegen.program import EagerOp
from .._common.notices import Cause
from .._tracing import remedies, skipped
from .records import Records

Lines = Iterator[tuple[int, str]]  # Each with its depth.


def section(title: str, lines: Iterable[tuple[int, str]], longest: int | None = None) -> list[str]:
    """A blank line, the title, and the lines wrapped to at most `longest` each. Or nothing."""
    width = max(60, min(shutil.get_terminal_size().columns, 120))
    wrapper = textwrap.TextWrapper(
        width, max_lines=longest, break_long_words=False, break_on_hyphens=False
    )
    body = []
    for depth, text in lines:
        wrapper.initial_indent = "  " * depth
        wrapper.subsequent_indent = "  " * (depth + 2)
        body += wrapper.wrap(text)
    return ["", title, *body] if body else []


def short_line(line: str) -> str:
    return line.rpartition("site-packages/")[2].removeprefix(os.getcwd() + os.sep)


def tally(operators: Iterable[str]) -> str:
    counts = Counter(name.removeprefix("aten.") for name in operators)
    return ", ".join(name if times == 1 else f"{name} x{times}" for name, times in counts.items())


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def size_text(count: float) -> str:
    power = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"


_REPORT_IT = "please report it; the warning that was given says with what"
# In order of harm. The causes that are missing are by design.
_REMEDIES = {
    Cause.NOT_TRACED: 'compile a function that computes on tensors, with backend="ascend"',
    **dict.fromkeys((Cause.NO_TARGET, Cause.BUILD_FAILED), "run `ascend-backend doctor`"),
    **dict.fromkeys((Cause.BUG, Cause.WRONG), _REPORT_IT),
    Cause.NO_NPU_KERNEL: "write it with operators that torch_npu has",
    Cause.CPU_OPS: "take it out of cpu_ops",
    Cause.OVERLAP: "pass tensors that share no memory",
    Cause.DISABLED: "take the pass out of `disable`",
    Cause.NO_LOWERING: "if it is slow, write it with pointwise operators and reductions",
    Cause.UNSUPPORTED: "if it is slow, give it plain float32, bfloat16 or float16 tensors",
    Cause.DECLINED: "if it is slow, make its inputs contiguous or smaller",
}
_MERELY_UNFUSED = (Cause.NO_LOWERING, Cause.UNSUPPORTED, Cause.DECLINED)


class Finding(NamedTuple):
    what: str
    line: str | None
    cause: str
    remedy: str

    def lines(self) -> Lines:
        yield 1, self.what
        if self.line:
            yield 2, f"at {short_line(self.line)}"
        yield 2, f"cause: {self.cause}"
        yield 2, f"remedy: {self.remedy}"


def verdict(report: Records) -> str:
    harmful = [op for op in report.eager_ops if op.reason.cause in _REMEDIES]
    if not report.kernels and (report.uncompiled or harmful):
        return "Not compiled."
    if any(map(skipped.is_much, report.uncompiled)):
        return "Much of it is not compiled."
    if report.uncompiled or any(op.reason.cause not in _MERELY_UNFUSED for op in harmful):
        return "Partly compiled."
    if harmful:
        return "Compiled, but for some operators."
    return "Compiled." if report.kernels else "Compiled, with nothing to fuse."


def rows(report: Records, least: float = 0.0) -> list[Finding]:
    """One for each cause and line, so that like layers share theirs.

    Operators that are merely unfused need `least` of the bytes that eager operators move.
    """
    total = sum(op.bytes for op in report.eager_ops)
    groups: dict[tuple[str, str | None], list[EagerOp]] = defaultdict(list)
    for op in report.eager_ops:
        if op.reason.cause in _REMEDIES:
            is_local = op.reason.cause in (*_MERELY_UNFUSED, Cause.NO_NPU_KERNEL, Cause.CPU_OPS)
            groups[op.reason, op.line if is_local else None].append(op)
    by_harm = [cause for cause in _REMEDIES if cause not in _MERELY_UNFUSED]
    ranked: list[tuple[tuple[int, int], Finding]] = []
    for ops in groups.values():
        first = ops[0]
        cause = first.reason.cause
        moved = sum(op.bytes for op in ops)
        if cause not in by_harm and moved < least * total:
            continue
        what = tally(op.op for op in ops) + (f" ({size_text(moved)})" if moved else "")
        harm = by_harm.index(cause) if cause in by_harm else len(by_harm)
        ranked.append(((harm, -moved), Finding(what, first.line, first.reason, _REMEDIES[cause])))
    before_the_unfused = (len(by_harm) - 1, 1)
    ranked += [(before_the_unfused, finding) for finding in _other_graph_breaks(report)]
    ranked.sort(key=lambda pair: pair[0])

    untraced = [Finding(x.name, x.line, x.reason, x.remedy) for x in report.uncompiled]
    return untraced + [finding for _, finding in ranked]


def _other_graph_breaks(report: Records) -> Iterator[Finding]:
    """Those that are not listed already as the cause of code that was left in eager."""
    listed = {uncompiled.line for uncompiled in report.uncompiled}
    for place in report.graph_breaks:
        if place.line not in listed and (place.line or not listed):
            remedy = remedies.for_a_break(place.reason, place.line)
            yield Finding("a graph break", place.line, place.reason, remedy)


def by_design(report: Records) -> Lines:
    groups: dict[str, list[str]] = defaultdict(list)
    for op in sorted(report.eager_ops, key=lambda op: -op.bytes):
        if op.reason.cause not in _REMEDIES:
            is_tuned = op.reason.cause is Cause.TUNED
            groups[op.reason.partition(" (")[0] if is_tuned else op.reason].append(op.op)
    for reason, operators in groups.items():
        yield 1, f"{tally(operators)}: {reason}"
