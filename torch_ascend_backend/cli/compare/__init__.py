"""`ascend-backend compare`: a script's first steps, with compiling off and on."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from ...simulator import installation, session
from ...simulator.session import MEMORY_VARIABLE
from . import summary
from .summary import Run, Step

SIMULATED_STEPS, MEASURED_STEPS = 4, 10
_SHOWN_OUTPUT = 20


class CompareError(Exception):
    """There is nothing to compare."""


def compare(program: list[str], soc: str | None, steps: int | None, save_to: Path | None) -> int:
    if not os.path.isfile(program[0]):
        raise CompareError(f"there is no script {program[0]}")
    if save_to and not save_to.parent.is_dir():
        raise CompareError(f"there is no folder {save_to.parent} for the JSON file")
    has_npu = importlib.util.find_spec("torch_npu") and any(Path("/dev").glob("davinci[0-9]*"))
    is_simulated = bool(soc or (not has_npu and installation.is_set_up()))
    if is_simulated:
        environment = session.environment(soc or session.soc(), "no-values")
        eager = _run("eager", program, count := steps or SIMULATED_STEPS, environment)
    if not is_simulated or (eager.device == "cpu" and not session.is_simulated()):
        native = _run("eager", program, steps or MEASURED_STEPS, os.environ)
        if has_npu or "npu" not in (native.error or "").lower():
            eager, is_simulated = native, False
            environment, count = dict(os.environ), steps or MEASURED_STEPS
        else:  # It wants an NPU after all, so what stopped the simulated run is the news.
            installation.require_set_up()
    _require_steps(eager, "in eager")
    if is_simulated and eager.device == "cpu":
        raise CompareError("the script uses no NPU, so there is nothing to simulate")
    compiled = _run("compiled", program, count, environment)
    _require_steps(compiled, "only when compiled")
    if compiled.fits and not compiled.reached_backend:
        remedy = 'Add this line once the model is made: model.compile(backend="ascend")'
        raise CompareError(f'the script never compiled anything with backend="ascend". {remedy}')
    print(summary.text(eager, compiled, is_simulated))
    if save_to:
        save_to.write_text(json.dumps(summary.data(eager, compiled, is_simulated), indent=2) + "\n")
    return 0


def _require_steps(run: Run, when: str) -> None:
    if run.error:
        print(*run.output.splitlines()[-_SHOWN_OUTPUT:], sep="\n", file=sys.stderr)
        raise CompareError(f"the script failed {when}, after {len(run.steps)} steps: {run.error}")
    if run.fits and not run.steps:
        how = "counted by `step()` of a torch.optim.Optimizer, in the script's own process"
        raise CompareError(f"no optimizer step was taken before {run.note}. Steps are {how}")


def _run(way: str, program: Sequence[str], steps: int, environment: Mapping[str, str]) -> Run:
    where = "simulated" if MEMORY_VARIABLE in environment else "for real"
    print(f"Running {steps} steps, {way}, {where}...", file=sys.stderr, flush=True)
    run = _observed(way, program, steps, environment)
    if run.fits or MEMORY_VARIABLE not in environment:
        return run
    print("It does not fit. Running it with more memory, for its figures...", file=sys.stderr)
    roomy = _observed(way, program, steps, {**environment, MEMORY_VARIABLE: str(1 << 42)})
    return dataclasses.replace(roomy, fits=False, device_bytes=run.device_bytes)


def _observed(way: str, program: Sequence[str], steps: int, environment: Mapping[str, str]) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        result, log = Path(folder, "run.json"), Path(folder, "output")
        command = [sys.executable, "-m", f"{__name__}.observer", way, str(steps), str(result)]
        with log.open("wb") as file:  # Not a pipe, which a data loader's workers would keep open.
            call = partial(subprocess.call, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
            status = call([*command, *program], env={"PYTHONHASHSEED": "0", **environment})
        run = Run(error=f"its process ended with status {status}")
        if result.exists():
            fields = json.loads(result.read_text())
            run = Run(**fields | {"steps": [Step(**step) for step in fields["steps"]]})
        run.output = log.read_text(errors="replace")
    return run
