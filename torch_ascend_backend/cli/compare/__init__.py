"""`ascend-backend compare`: a training command's first steps, with compiling off and on.

`runs` starts the command, with an `observer` in each of its Python processes, and collects their
`records`. `figures` picks the steps to compare, and `table` and `advice` put them into words.
"""

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path

from ...simulator import installation, session
from .. import arguments
from . import figures, table
from .records import Run
from .runs import Runner

SIMULATED_STEPS = 6
MEASURED_STEPS = 10
_SHOWN_LINES = 40


class CompareError(Exception):
    """There is nothing to compare."""


def add_parser(commands: arguments.Subcommands) -> None:
    summary = "run a training command's first steps with compiling off and on, and compare them"
    parser = arguments.add_subcommand(commands, "compare", summary, _compare)
    parser.usage = "%(prog)s [OPTIONS] COMMAND [ARGS]"
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--soc",
        type=arguments.soc_name,
        metavar="NAME",
        help="simulate this chip, even if there is an NPU",
    )
    where.add_argument(
        "--measure", action="store_true", help="run the real job, even if there is no NPU"
    )
    parser.add_argument(
        "--devices",
        type=arguments.positive_integer,
        metavar="N",
        help="how many NPUs the simulated machine has (1)",
    )
    parser.add_argument(
        "--steps",
        type=arguments.positive_integer,
        metavar="N",
        help=f"optimizer steps to run ({SIMULATED_STEPS} if simulated, else {MEASURED_STEPS})",
    )
    arguments.add_options(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    parser.add_argument("--unprotected", action="store_true", help="let the command change files")
    arguments.add_command(parser)


def _compare(parsed: argparse.Namespace) -> int:
    command = arguments.command_line(parsed)
    if parsed.json and (parsed.json.is_dir() or not os.access(parsed.json.parent, os.W_OK)):
        raise CompareError(f"the JSON file cannot be written at {parsed.json}")

    runner = _runner(parsed, command, _should_simulate(parsed))
    eager = _eager_run(runner)
    if runner.is_simulated and eager.device == "cpu":
        if parsed.soc or parsed.devices:
            raise CompareError("the command trains on the CPU, which only --measure can compare")
        print("The command trains on the CPU, so it is measured instead.", file=sys.stderr)
        runner = _runner(parsed, command, is_simulated=False)
        eager = _eager_run(runner)

    compiled = runner.compiled(parsed.options, eager.compiles_itself)
    _require_steps(compiled, "only when compiled")
    if compiled.fits and not compiled.reached_backend:
        remedy = 'Give the model that it trains to `optimize`, or compile it with backend="ascend"'
        raise CompareError(f'the command never compiled anything with backend="ascend". {remedy}')

    comparison = figures.Comparison(eager, compiled, runner.is_simulated, parsed.devices)
    print(table.text(comparison))
    if parsed.json:
        parsed.json.write_text(json.dumps(comparison.data(), indent=2) + "\n")
    return 0


def _should_simulate(parsed: argparse.Namespace) -> bool:
    if parsed.measure:
        return False
    if parsed.soc:
        return True
    if parsed.devices:
        return _installed_npus() < parsed.devices
    if _installed_npus():
        return False
    if installation.is_set_up():
        return True
    remedy = "To simulate an NPU, first run `ascend-backend simulate --setup`"
    print(f"There is no NPU, so the job runs on this machine. {remedy}.", file=sys.stderr)
    return False


def _installed_npus() -> int:
    if not importlib.util.find_spec("torch_npu"):
        return 0
    return len(list(Path("/dev").glob("davinci[0-9]*")))


def _runner(parsed: argparse.Namespace, command: list[str], is_simulated: bool) -> Runner:
    if is_simulated:
        soc = parsed.soc or session.DEFAULT_SOC
        environment = session.environment(soc, "no-values", devices=parsed.devices or 1)
    else:
        environment = dict(os.environ)
    steps = parsed.steps or (SIMULATED_STEPS if is_simulated else MEASURED_STEPS)
    return Runner(command, environment, steps, is_simulated, is_protected=not parsed.unprotected)


def _eager_run(runner: Runner) -> Run:
    eager = runner.eager()
    _require_steps(eager, "in eager")
    return eager


def _require_steps(run: Run, when: str) -> None:
    """Raise, after the end of its output, unless the run took a step or ran out of memory."""
    if not run.error and (run.steps or not run.fits):
        return
    print(*run.output.splitlines()[-_SHOWN_LINES:], sep="\n", file=sys.stderr)
    if run.error:
        raise CompareError(f"the command failed {when}, after {len(run.steps)} steps: {run.error}")
    how = "Steps are counted by `step()` of a torch.optim.Optimizer, in any process that it starts"
    raise CompareError(f"no optimizer step was taken before the command ended. {how}")
