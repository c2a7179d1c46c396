"""Reads the text of the final IR, which is MLIR with one statement to a line.

    %3 = arith.muli %2, %c8_i32 : i32

has the results `("%3",)`, the operation `arith.muli`, and all the rest as its text.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import SimulatorError

# A value's name. `%5#1` is the second result of a statement that has several.
NAME = re.compile(r"%[\w.$-]+(?:#\d+)?")
_STATEMENT = re.compile(r'(?:(%[^=]*) = )?"?([\w.]+)"? ?(.*)')


class FinalIrError(SimulatorError):
    """The IR has something that is not understood, or touches memory that is not its own."""


@dataclass(frozen=True)
class Statement:
    """One line, with the blocks of a loop or a branch as its regions."""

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
        before_types = self.text.partition(" : ")[0]
        lists = re.findall(r"\[([^][]*)\]", before_types)
        return [items.split(", ") if items else [] for items in lists]

    @functools.cached_property
    def memref(self) -> tuple[list[str], str]:
        """The extents, with "?" for unknown ones, and the element type of the last memref named."""
        extents, dtype = re.findall(r"memref<((?:[\d?]+x)*)(\w+)", self.text)[-1]
        return extents.split("x")[:-1], dtype

    def unknown(self) -> FinalIrError:
        """The error to raise if the statement is not understood."""
        return FinalIrError(f"the final IR has an unknown operation: {self.op} {self.text[:300]}")


def parse(text: str) -> tuple[list[tuple[str, str]], tuple[Statement, ...]]:
    """The entry function's parameters, each with its type or its elements' type, and its body."""
    entry = re.search(r"func\.func @\w+\((.*)\) attributes .*hacc\.entry.*\n", text)
    if entry is None:
        raise FinalIrError("the final IR has no entry function")
    parameters = re.findall(r"(%\w+): (?:memref<\?x)?(\w+)", entry[1])
    maps = dict(re.findall(r"^(#map\d*) = (affine_map<.*>)$", text, re.MULTILINE))
    body = re.sub(r"#map\d*", lambda name: maps[name[0]], text[entry.end() :])
    statements, _ = _block(map(str.strip, body.splitlines()))
    return parameters, statements


def _block(lines: Iterator[str]) -> tuple[tuple[Statement, ...], str]:
    """The statements up to the closing brace, and that brace's line."""
    block: list[Statement] = []
    for line in lines:
        if line.startswith("}"):
            return tuple(block), line
        found = _STATEMENT.fullmatch(line)
        if not found:
            raise FinalIrError(f"the final IR has a line that is not understood: {line}")
        assigned, op, rest = found.groups("")
        regions = []
        while line.endswith("{"):  # `} else {` closes one region and opens the next.
            region, line = _block(lines)
            regions.append(region)
        block.append(Statement(_results(assigned), op, rest, tuple(regions)))
    return tuple(block), "}"


def _results(assigned: str) -> tuple[str, ...]:
    """The names left of `=`, which are listed, or counted as in `%5:2`."""
    name, _, count = assigned.partition(":")
    if count:
        return tuple(f"{name}#{number}" for number in range(int(count)))
    return tuple(NAME.findall(assigned))
