"""What `explain` returns."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from .._codegen.program import EagerOp
from . import screen
from .records import GraphBreak, KernelLaunch, Records, Replay
from .screen import Finding, Lines, counted, section, short_line, tally

_SCREEN = 50  # Lines.
_KEPT_FOR_THE_REST = 12  # Of those, what the list of findings must leave to the other sections.
_SHOWN_LINES = 4


@dataclass(frozen=True)
class Report(Records):
    """The records of a step, and their forms as text."""

    def to_dict(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def summary(self) -> str:
        fused = sum(len(kernel.ops) for kernel in self.kernels)
        inside = f"{counted(fused, 'operator')} in {counted(len(self.kernels), 'kernel')}"
        breaks = counted(len(self.graph_breaks), "graph break")
        return f"{inside}, {len(self.eager_ops)} in eager, {breaks}"

    def details(self) -> str:
        """Every kernel and operator."""
        sections = {
            "Not traced": _finding_lines(screen.untraced(self)),
            "Kernels": _kernel_lines(self.kernels),
            "Left in eager": _eager_lines(self.eager_ops),
            "Graph breaks": _break_lines(self.graph_breaks),
            "Replay": _repeated(map(_outcome, self.replays)),
            "Rewrites": self._rewrite_lines(),
        }
        lines = (line for title, body in sections.items() for line in section(title, body))
        return "\n".join([self.summary(), *lines])

    def _rewrite_lines(self) -> Lines:
        return _repeated(f"{done.pass_name}: {done.description}" for done in self.rewrites)

    def __str__(self) -> str:
        """One screen. A section that does not fit is given in brief, or cut short."""
        lines = [f"{screen.verdict(self)} {self.summary()}", *self._costliest_findings()]
        kinds = len({tuple(kernel.ops) for kernel in self.kernels})
        passes = tally(rewrite.pass_name for rewrite in self.rewrites)
        for title, whole, brief in (
            ("Replay", _repeated(map(_outcome, self.replays)), None),
            ("In eager by design", screen.by_design(self), None),
            ("Kernels", _kernel_lines(self.kernels), counted(kinds, "kind")),
            ("Rewrites", self._rewrite_lines(), passes),
        ):
            room = _SCREEN - 2 - len(lines)
            block = section(title, whole, longest=2)
            if brief and len(block) > room:
                block = section(title, [(1, brief)], longest=2)
            if room > 2:  # For more than a blank line and a title.
                lines += block[:room]
        return "\n".join([*lines, "", "report.details() lists every kernel and operator."])

    def _costliest_findings(self) -> list[str]:
        """The lines of as many findings as fit on the screen."""
        findings = screen.rows(self)
        most = min(len(findings), _SCREEN // 4)  # Each takes about four lines.
        for count in range(most, -1, -1):
            shown = list(_finding_lines(findings[:count]))
            if rest := len(findings) - count:
                shown.append((1, f"and {counted(rest, 'cheaper place')}"))
            lines = section("Not compiled, costliest first", shown, longest=3)
            if len(lines) < _SCREEN - _KEPT_FOR_THE_REST:
                break
        return lines


def _finding_lines(findings: Iterable[Finding]) -> Lines:
    for finding in findings:
        yield from finding.lines()


def _break_lines(graph_breaks: Iterable[GraphBreak]) -> Lines:
    for place in graph_breaks:
        yield 1, place.reason
        yield from _source_lines([place.line])


def _kernel_lines(kernels: list[KernelLaunch]) -> Lines:
    """Kernels that differ only in their layer are shown once."""
    alike: dict[object, list[KernelLaunch]] = defaultdict(list)
    for kernel in kernels:
        alike[kernel.phase, (*kernel.ops, *kernel.lines), kernel.choice].append(kernel)
    for first, *rest in alike.values():
        more = f", and {len(rest)} more like it" if rest else ""
        yield 1, f"{first.name} ({first.phase}, {first.target}){more}"
        yield 2, f"runs {tally(first.ops)}"
        yield from _source_lines(first.lines)
        if first.ends_because:
            yield 2, f"ends here: {'; '.join(first.ends_because)}"
        if first.choice:
            yield 2, first.choice


def _eager_lines(operators: list[EagerOp]) -> Lines:
    ordered = sorted(operators, key=lambda operator: operator.reason)
    for reason, group in itertools.groupby(ordered, lambda operator: operator.reason):
        yield 1, reason[:1].upper() + reason[1:]
        listed = list(group)
        for phase in dict.fromkeys(operator.phase for operator in listed):
            names = [operator.op for operator in listed if operator.phase == phase]
            yield 2, f"{phase}: {tally(names)}"
        yield from _source_lines(operator.line for operator in listed)


def _outcome(replay: Replay) -> str:
    if replay.replayed:
        return f"{replay.phase} replayed"
    return f"{replay.phase} not replayed: {replay.reason}"


def _repeated(texts: Iterable[str]) -> Lines:
    for text, times in Counter(texts).items():
        yield 1, text if times == 1 else f"{text} (x{times})"


def _source_lines(lines: Iterable[str | None]) -> Lines:
    distinct = [line for line in dict.fromkeys(lines) if line]
    for line in distinct[:_SHOWN_LINES]:
        yield 2, f"at {short_line(line)}"
    if len(distinct) > _SHOWN_LINES:
        yield 2, f"and {counted(len(distinct) - _SHOWN_LINES, 'more line')}"
