"""The words and the layout that both forms of a report use."""

from __future__ import annotations

import os
import shutil
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator

Lines = Iterator[tuple[int, str]]  # Each with its depth.


def section(title: str, lines: Iterable[tuple[int, str]], longest: int | None = None) -> list[str]:
    """A blank line, the title, and the lines wrapped to at most `longest` each. Or nothing."""
    width = max(60, min(shutil.get_terminal_size().columns, 120))
    body = []
    for depth, text in lines:
        body += textwrap.wrap(
            text,
            width,
            initial_indent="  " * depth,
            subsequent_indent="  " * (depth + 2),
            break_long_words=False,
            break_on_hyphens=False,
            max_lines=longest,
        )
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
