"""Reads the text of the last IR, which has one statement to a line."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import SimulatorError

NAME = re.compile(r"%[\w.$-]+(?:#\d+)?")
_STATEMENT = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"? ?(.*)')


class FinalIrError(SimulatorError):
    """The IR has something that is not understood, or touches memory that is not its own."""


@dataclass(frozen=True)
class Statement:
    results: tuple[str, ...]
    op: str
    text: str  # All that follows the operation's name, with affine maps written out.
    regions: tuple[tuple[Statement, ...], ...]

    @property
    def operands(self) -> list[str]:
        return NAME.findall(self.text)

    @functools.cached_property
    def lists(self) -> list[list[str]]:
        """The items of each bracketed list before the types, such as a subview's sizes."""
        lists = re.findall(r"\[([^][]*)\]", self.text.partition(" : ")[0])
        return [items.split(", ") if items else [] for items in lists]

    @functools.cached_property
    def memref(self) -> tuple[list[str], str]:
        """The extents, with "?" for unknown ones, and the element type of the last memref named."""
        extents, dtype = re.findall(r"memref<((?:[\d?]+x)*)(\w+)", self.text)[-1]
        return extents.split("x")[:-1], dtype

    def unknown(self) -> FinalIrError:
        return FinalIrError(f"the last IR has an unknown operation: {self.op} {self.text[:300]}")


def parse(text: str) -> tuple[list[tuple[str, str]], tuple[Statement, ...]]:
    """The entry function's parameters, each with its type or its elements' type, and its body."""
    maps = dict(re.findall(r"^(#map\d*) = (affine_map<.*>)$", text, re.MULTILINE))
    if (entry := re.search(r"func\.func @\w+\((.*)\) attributes .*hacc\.entry.*\n", text)) is None:
        raise FinalIrError("the last IR has no entry function")
    body = re.sub(r"#map\d*", lambda name: maps[name[0]], text[entry.end() :])
    parameters = re.findall(r"(%\w+): (?:memref<\?x)?(\w+)", entry[1])
    return parameters, _block(map(str.strip, body.splitlines()))[0]


def _block(lines: Iterator[str]) -> tuple[tuple[Statement, ...], str]:
    """The statements up to the closing brace, and that brace's line."""
    block = []
    while not (line := next(lines, "}")).startswith("}"):
        if not (found := _STATEMENT.fullmatch(line)):
            raise FinalIrError(f"the last IR has a line that is not understood: {line}")
        names, op, rest = found.groups("")
        first, _, count = names.partition(":")
        results = [f"{first}#{n}" for n in range(int(count))] if count else NAME.findall(names)
        regions = []
        while line.endswith("{"):
            region, line = _block(lines)
            regions.append(region)
        block.append(Statement(tuple(results), op, rest, tuple(regions)))
    return tuple(block), line
