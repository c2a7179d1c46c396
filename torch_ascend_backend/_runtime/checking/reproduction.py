"""Saves a kernel that failed verification as a script, and runs what was saved."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..._codegen.program import KernelPlan, Program
from ..._common.cache import cache_root
from ..._torch_private import tree_map_only
from ...fx_passes.graph.context import loaded
from ...kernels.target import BuildError
from . import verification
from .reference import moved

_SCRIPT = '''"""Runs a kernel beside the operators that it replaces, and fails if they disagree.

`kernel.txt` is the kernel's source. `case.pt` is a pickle of the kernel and its real inputs.
"""

{definitions}


if __name__ == "__main__":
    from torch_ascend_backend._runtime.checking.reproduction import run

    raise SystemExit(run(__file__, globals()))
'''


@dataclass
class _Input:
    data: Tensor  # On the CPU, with its strides, and without the rest of its storage.
    device: torch.device


def save(program: Program, plan: KernelPlan, args: Sequence[Any], root: str | None) -> Path:
    """The path of a new script, in a folder of its own under `root` or the cache folder."""
    parent = Path(root) if root else cache_root() / "mismatches"
    parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{plan.kernel.name}-", dir=parent))
    definitions = _definitions(program.source, plan.number)
    named = set(re.findall(r"\w+", definitions))
    objects = {name: value for name, value in program.objects.items() if name in named}
    inputs = tree_map_only(Tensor, lambda x: _Input(moved(x), x.device), list(args))
    torch.save((plan, objects, inputs), folder / "case.pt")
    (folder / "kernel.txt").write_text(plan.target.source(plan.kernel), encoding="utf-8")
    script = folder / "reproduce.py"
    script.write_text(_SCRIPT.format(definitions=definitions), encoding="utf-8")
    return script


def _definitions(source: str, number: int) -> str:
    """The kernel's two functions, with the imports and operators that they name."""
    header, *functions = source.split("\n\n\n")
    wanted = (f"def original_{number}(", f"def launch_{number}(")
    functions = [text for text in functions if text.startswith(wanted)]
    named = {"", "import", "from", *re.findall(r"\w+", " ".join(functions))}
    lines = [line for line in header.splitlines() if line.partition(" ")[0] in named]
    return "\n\n\n".join(["\n".join(lines).strip(), *functions])


def run(script: str, namespace: dict[str, Any]) -> int:
    plan, objects, inputs = torch.load(Path(script).with_name("case.pt"), weights_only=False)
    namespace |= loaded(objects)
    if isinstance(launcher := plan.target.load([plan.kernel])[0], BuildError):
        raise launcher
    namespace[f"run_{plan.number}"] = launcher
    args = [moved(x.data, x.device) if isinstance(x, _Input) else x for x in inputs]
    launch = namespace[f"launch_{plan.number}"]
    original = namespace[f"original_{plan.number}"]
    found = verification.find_mismatch(launch, original, plan, args)
    print(f"{plan.kernel.name}: {found or 'agrees with eager'}")
    return 1 if found else 0
