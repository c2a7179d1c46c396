"""Writes what the `dump_dir` option asks for: one folder for each compiled graph."""

import contextlib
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
            suffix = "c" if plan.target.name == "c" else "py"
            self._write(f"{plan.kernel.name}.{suffix}", plan.target.source(plan.kernel))
            if suffix == "c":
                self._write("c_math.h", PRELUDE)

    def _write(self, name: str, text: str) -> None:
        assert self._folder
        (self._folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")


def _new_folder(root: Path, phase: str) -> Path:
    """Never one that exists: other ranks, and earlier runs, may use the same root."""
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(len(list(root.iterdir()))):
        with contextlib.suppress(FileExistsError):
            (folder := root / f"{number}_{phase}").mkdir()
            break
    return folder


def _described(node: Node) -> str:
    if node.op == "output":
        return f"return {node.args[0]}"
    dtype = str(getattr(nodes.traced(node), "dtype", "")).removeprefix("torch.")
    kind = f": {dtype}{list(nodes.shape_of(node))}" if nodes.is_tensor(node) else ""
    if not node.op.startswith("call"):
        return f"{node.name}{kind} = {'input' if node.op == 'placeholder' else 'constant'}"
    arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
    return f"{node.name}{kind} = {nodes.op_name(node)}({', '.join(arguments)})"
