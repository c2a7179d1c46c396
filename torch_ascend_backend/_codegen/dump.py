"""Writes what the `dump_dir` option asks for: one folder for each compiled graph."""

import itertools
from pathlib import Path

from torch.fx import Graph, Node

from ..fx_passes.graph import nodes
from ..kernels.host.c_compiler import PRELUDE
from ..kernels.ir.printer import text_of
from .program import Program


class Dump:
    """The folder of one graph and stage. With no `root`, it writes nothing."""

    def __init__(self, root: str | None, phase: str) -> None:
        self._folder = None if root is None else _new_folder(Path(root), phase)
        self._steps = itertools.count()

    def graph(self, pass_name: str, graph: Graph) -> None:
        """Write the graph as a pass has left it."""
        if self._folder:
            text = "".join(f"{_described(node)}\n" for node in graph.nodes)
            self._write(f"{next(self._steps)}_{pass_name}.txt", text)

    def program(self, program: Program) -> None:
        """Write the generated function, and each kernel as IR and as C or Triton."""
        if not self._folder:
            return
        self._write("graph.py", program.source)
        for plan in program.kernels:
            name = plan.kernel.name
            self._write(f"{name}.ir", text_of(plan.kernel))
            if plan.target.name == "c":
                self._write(f"{name}.c", plan.target.source(plan.kernel))
                self._write("c_math.h", PRELUDE)
            else:
                self._write(f"{name}.py", plan.target.source(plan.kernel))

    def _write(self, name: str, text: str) -> None:
        assert self._folder
        (self._folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")


def _new_folder(root: Path, phase: str) -> Path:
    """Never one that exists: other ranks, and earlier runs, may use the same root."""
    root.mkdir(parents=True, exist_ok=True)
    number = len(list(root.iterdir()))
    while True:
        folder = root / f"{number}_{phase}"
        try:
            folder.mkdir()
        except FileExistsError:
            number += 1
        else:
            return folder


def _described(node: Node) -> str:
    """One line, such as `exp: float32[4, 8] = aten.exp(x)`."""
    if node.op == "output":
        return f"return {node.args[0]}"
    declared = node.name
    if nodes.is_tensor(node):
        dtype = str(nodes.fake_value(node).dtype).removeprefix("torch.")
        declared += f": {dtype}{list(nodes.shape_of(node))}"
    if node.op == "placeholder":
        return f"{declared} = input"
    if node.op == "get_attr":
        return f"{declared} = constant"
    arguments = [repr(arg) for arg in node.args]
    arguments += [f"{key}={value!r}" for key, value in node.kwargs.items()]
    return f"{declared} = {nodes.op_name(node)}({', '.join(arguments)})"
