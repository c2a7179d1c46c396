"""Writes what the `dump_dir` option asks for: one folder for each compiled graph."""

from __future__ import annotations

import itertools
from pathlib import Path

from torch.fx import Graph, Node

from ..fx_passes.graph import nodes
from ..kernels.host.c_compiler import PRELUDE
from ..kernels.ir.printer import text_of
from .program import Program


class Dump:
    def __init__(self, root: str | None, phase: str) -> None:
        self._folder = None if root is None else _new_folder(Path(root), phase)
        self._steps = itertools.count()

    def graph(self, pass_name: str, graph: Graph) -> None:
        if self._folder:
            text = "".join(f"{_described(node)}\n" for node in graph.nodes)
            self._write(f"{next(self._steps)}_{pass_name}.txt", text)

    def program(self, program: Program) -> None:
        if not self._folder:
            return
        self._write("graph.py", program.source)
        for plan in program.kernels:
            self._write(f"{plan.kernel.name}.ir", text_of(plan.kernel))
            is_c = plan.target.name == "c"
            self._write(
                plan.kernel.name + (".c" if is_c else ".py"), plan.target.source(plan.kernel)
            )
            if is_c:
                self._write("c_math.h", PRELUDE)

    def _write(self, name: str, text: str) -> None:
        assert self._folder
        (self._folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")


def _new_folder(root: Path, phase: str) -> Path:
    """Never one that exists: other ranks, and earlier runs, may use the same root."""
    root.mkdir(parents=True, exist_ok=True)
    number = len(list(root.iterdir()))
    while True:
        try:
            (folder := root / f"{number}_{phase}").mkdir()
            return folder
        except FileExistsError:
            number += 1


def _described(node: Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]}"
    kind = ""
    if nodes.is_tensor(node):
        dtype = str(nodes.traced(node).dtype).removeprefix("torch.")
        kind = f": {dtype}{list(nodes.shape_of(node))}"
    if not node.op.startswith("call"):
        return f"{node.name}{kind} = {'input' if node.op == 'placeholder' else 'constant'}"
    arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
    return f"{node.name}{kind} = {nodes.op_name(node)}({', '.join(arguments)})"
