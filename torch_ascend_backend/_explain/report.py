"""What `explain` returns."""

from __future__ import annotations

import dataclasses
import itertools
import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .._codegen.program import EagerOp
from ..fx_passes.graph.context import Rewrite

_SHOWN_LINES = 4


@dataclass(frozen=True)
class KernelLaunch:
    name: str
    phase: str
    target: str
    ops: list[str]
    source: str = dataclasses.field(repr=False)
    lines: list[str]
    ends_because: list[str]
    choice: str | None


@dataclass(frozen=True)
class GraphBreak:
    reason: str
    line: str | None


@dataclass(frozen=True)
class Replay:
    """One call of a graph that was compiled with `replay`."""

    phase: str
    replayed: bool
    reason: str | None  # Why not.


@dataclass(frozen=True)
class Report:
    kernels: list[KernelLaunch]
    eager_ops: list[EagerOp]
    rewrites: list[Rewrite]
    graph_breaks: list[GraphBreak]
    replays: list[Replay]

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def summary(self) -> str:
        fused = sum(len(kernel.ops) for kernel in self.kernels)
        return (
            f"{_counted(fused, 'operator')} in {_counted(len(self.kernels), 'kernel')}, "
            f"{len(self.eager_ops)} in eager, {_counted(len(self.graph_breaks), 'graph break')}"
        )

    def __str__(self) -> str:
        sections = {
            "Kernels": _kernel_lines(self.kernels),
            "Left in eager": _eager_lines(self.eager_ops),
            "Graph breaks": _break_lines(self.graph_breaks),
            "Replay": _replay_lines(self.replays),
            "Rewrites": _rewrite_lines(self.rewrites),
        }
        width = max(60, min(shutil.get_terminal_size().columns, 120))
        blocks = [self.summary()]
        for title, lines in sections.items():
            if wrapped := [_wrap(depth, text, width) for depth, text in lines]:
                blocks.append("\n".join([title, *wrapped]))
        return "\n\n".join(blocks)


_Lines = Iterator[tuple[int, str]]  # Each with its depth.


def _kernel_lines(kernels: list[KernelLaunch]) -> _Lines:
    """Kernels that differ only in their layer are shown once."""
    alike: dict[Any, list[KernelLaunch]] = {}
    for kernel in kernels:
        alike.setdefault((kernel.phase, *kernel.ops, *kernel.lines, kernel.choice), []).append(
            kernel
        )
    for first, *rest in alike.values():
        more = f", and {len(rest)} more like it" if rest else ""
        yield 1, f"{first.name} ({first.phase}, {first.target}){more}"
        yield 2, f"runs {_tally(first.ops)}"
        yield from _source_lines(first.lines)
        if first.ends_because:
            yield 2, f"ends here: {'; '.join(first.ends_because)}"
        if first.choice:
            yield 2, first.choice


def _eager_lines(operators: list[EagerOp]) -> _Lines:
    ordered = sorted(operators, key=lambda operator: operator.reason)
    for reason, own in itertools.groupby(ordered, lambda operator: operator.reason):
        yield 1, reason[:1].upper() + reason[1:]
        listed = list(own)
        for phase in dict.fromkeys(operator.phase for operator in listed):
            yield 2, f"{phase}: {_tally(o.op for o in listed if o.phase == phase)}"
        yield from _source_lines(operator.line for operator in listed)


def _break_lines(breaks: list[GraphBreak]) -> _Lines:
    for graph_break in breaks:
        yield 1, graph_break.reason
        yield from _source_lines([graph_break.line])


def _replay_lines(replays: list[Replay]) -> _Lines:
    for replay, times in Counter(replays).items():
        outcome = "replayed" if replay.replayed else f"not replayed: {replay.reason}"
        yield 1, f"{replay.phase} {outcome}" + f" (x{times})" * (times > 1)


def _rewrite_lines(rewrites: list[Rewrite]) -> _Lines:
    for rewrite, times in Counter(rewrites).items():
        yield 1, f"{rewrite.pass_name}: {rewrite.description}" + f" (x{times})" * (times > 1)


def _source_lines(lines: Iterable[str | None]) -> _Lines:
    distinct = [line for line in dict.fromkeys(lines) if line]
    for line in distinct[:_SHOWN_LINES]:
        short = line.rpartition("site-packages/")[2].removeprefix(os.getcwd() + os.sep)
        yield 2, f"at {short}"
    if len(distinct) > _SHOWN_LINES:
        yield 2, f"and {_counted(len(distinct) - _SHOWN_LINES, 'more line')}"


def _tally(operators: Iterable[str]) -> str:
    counts = Counter(name.removeprefix("aten.") for name in operators)
    return ", ".join(name if times == 1 else f"{name} x{times}" for name, times in counts.items())


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _wrap(depth: int, text: str, width: int) -> str:
    indent = "  " * depth
    return textwrap.fill(
        text,
        width,
        initial_indent=indent,
        subsequent_indent=indent + "    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
