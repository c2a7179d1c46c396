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
    units = "bytes", "kB", "MB", "GB", "TB"
    digits = len(str(int(count)))
    power = min((digits - 1) // 3, len(units) - 1)
    return f"{count / 1000**power:.3g} {units[power]}"


_ASK_THE_DOCTOR = "run `ascend-backend doctor`"
_REPORT_IT = "please report it; the warning that was given says with what"
# In order of harm. The causes that are missing are by design.
_REMEDIES = {
    Cause.NOT_TRACED: 'compile a function that computes on tensors, with backend="ascend"',
    Cause.NO_TARGET: _ASK_THE_DOCTOR,
    Cause.BUILD_FAILED: _ASK_THE_DOCTOR,
    Cause.BUG: _REPORT_IT,
    Cause.WRONG: _REPORT_IT,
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
    """All that the user could act on, the most harmful first.

    Operators that are merely unfused need `least` of the bytes that eager operators move.
    """
    groups = sorted(_alike_operators(report), key=_bytes_moved, reverse=True)
    serious = [ops for ops in groups if _cause_of(ops) not in _MERELY_UNFUSED]
    serious.sort(key=lambda ops: list(_REMEDIES).index(_cause_of(ops)))
    unfused = [ops for ops in groups if _cause_of(ops) in _MERELY_UNFUSED]
    fewest_bytes = least * _bytes_moved(report.eager_ops)
    return [
        *untraced(report),
        *map(_finding_for, serious),
        *_other_graph_breaks(report),
        *(_finding_for(ops) for ops in unfused if _bytes_moved(ops) >= fewest_bytes),
    ]


def untraced(report: Records) -> list[Finding]:
    return [Finding(code.name, code.line, code.reason, code.remedy) for code in report.uncompiled]


def _alike_operators(report: Records) -> list[list[EagerOp]]:
    """Those with a remedy, by reason and line, so that like layers share one finding."""
    groups: dict[tuple[str, str | None], list[EagerOp]] = defaultdict(list)
    for op in report.eager_ops:
        if op.reason.cause in _REMEDIES:
            is_local = op.reason.cause in (*_MERELY_UNFUSED, Cause.NO_NPU_KERNEL, Cause.CPU_OPS)
            groups[op.reason, op.line if is_local else None].append(op)
    return list(groups.values())


def _cause_of(alike: list[EagerOp]) -> Cause:
    return alike[0].reason.cause


def _bytes_moved(ops: list[EagerOp]) -> int:
    return sum(op.bytes for op in ops)


def _finding_for(alike: list[EagerOp]) -> Finding:
    what = tally(op.op for op in alike)
    if moved := _bytes_moved(alike):
        what += f" ({size_text(moved)})"
    first = alike[0]
    return Finding(what, first.line, first.reason, _REMEDIES[first.reason.cause])


def _other_graph_breaks(report: Records) -> Iterator[Finding]:
    """Those that are not listed already as the cause of code that was left in eager."""
    listed = {uncompiled.line for uncompiled in report.uncompiled}
    for place in report.graph_breaks:
        # A break with no line is taken to be the cause of whatever is listed.
        is_listed = place.line in listed if place.line else bool(listed)
        if not is_listed:
            remedy = remedies.for_a_break(place.reason, place.line)
            yield Finding("a graph break", place.line, place.reason, remedy)


def by_design(report: Records) -> Lines:
    """The operators that are meant to run in eager, such as matmuls."""
    groups: dict[str, list[str]] = defaultdict(list)
    for op in sorted(report.eager_ops, key=lambda op: -op.bytes):
        if op.reason.cause not in _REMEDIES:
            reason: str = op.reason
            if op.reason.cause is Cause.TUNED:  # Without the times, which differ for each kernel.
                reason = reason.partition(" (")[0]
            groups[reason].append(op.op)
    for reason, operators in groups.items():
        yield 1, f"{tally(operators)}: {reason}"
