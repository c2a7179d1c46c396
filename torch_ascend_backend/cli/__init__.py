"""The `ascend-backend` command. It imports no torch, which may be the thing that is broken."""

import argparse
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ..simulator import installation, session
from ..simulator.compiler import check
from ..simulator.errors import SimulatorError
from . import compare, doctor

_MODES = {
    "no-values": "full size in seconds: counts and memory, no large float tensor computed",
    "interpret": "run generated kernels in Triton's interpreter, which is slow",
    "final-ir": "run what Huawei's compiler makes of generated kernels, which is slow",
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return options.run(options)
    except (SimulatorError, compare.CompareError, OSError) as error:
        print(f"ascend-backend: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    summary = 'Tools for torch.compile(backend="ascend").'
    parser = argparse.ArgumentParser(prog="ascend-backend", description=summary)
    commands = parser.add_subparsers(required=True, metavar="{compare,doctor,simulate}")

    def command(name: str, run: Callable[..., int], summary: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(run=run, refuse=own.error)
        return own

    summary = "run a training script's first steps with compiling off and on, and compare them"
    add = (both := command("compare", _compare, summary)).add_argument
    add("--soc", metavar="NAME", help="simulate this chip, even if there is an NPU")
    usual = f"{compare.SIMULATED_STEPS} if simulated, else {compare.MEASURED_STEPS}"
    add("--steps", type=int, metavar="N", help=f"optimizer steps to run ({usual})")
    add("--json", type=Path, metavar="FILE", help="write the figures there too")

    summary = "say what is installed, what will be used, and how to mend each fault"
    command("doctor", lambda _: doctor.report(), summary)

    simulate = command("simulate", _simulate, "run a torch_npu script with neither an NPU nor CANN")
    simulate.usage = "%(prog)s --setup [--cann RELEASE]\n"
    simulate.usage += "       %(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]"
    add, modes = simulate.add_argument, simulate.add_mutually_exclusive_group()
    add("--setup", action="store_true", help="fetch Huawei's wheels into a private folder")
    add("--check", action="store_true", help="put every generated kernel through Huawei's compiler")
    for mode, meaning in _MODES.items():
        modes.add_argument(f"--{mode}", action="store_const", dest="mode", const=mode, help=meaning)
    add("--soc", default=session.DEFAULT_SOC, metavar="NAME", help="the chip (%(default)s)")
    meaning = f"use that release's compiler and Triton ({installation.DEFAULT_CANN})"
    add("--cann", choices=installation.CANN_RELEASES, help=meaning)
    add("--json", type=Path, metavar="FILE", help="with --check, write its table there too")
    add("-m", dest="is_module", action="store_true", help="run a module")
    for add in (both.add_argument, simulate.add_argument):
        add("program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and its arguments")
    return parser


def _program(options: argparse.Namespace) -> list[str]:
    if options.soc is not None and not options.soc.startswith("Ascend"):
        options.refuse("--soc takes a name such as Ascend910B2, Ascend910_9392 or Ascend950PR_9589")
    return list(options.program[1:] if options.program[:1] == ["--"] else options.program)


def _compare(options: argparse.Namespace) -> int:
    if not (program := _program(options)):
        options.refuse("give a training script")
    if options.steps is not None and options.steps < 1:
        options.refuse("--steps must be at least 1")
    return compare.compare(program, options.soc, options.steps, options.json)


def _simulate(options: argparse.Namespace) -> int:
    program = _program(options)
    if not (program or options.setup):
        options.refuse("give a script, -m MODULE or --setup")
    if options.json and not options.check:
        options.refuse("--json goes with --check")
    if options.setup:
        print(f"The simulator is ready in {installation.set_up(options.cann)}", flush=True)
    installation.require_set_up(options.cann)
    if options.setup or options.cann or options.mode == "final-ir" or options.check:
        print(installation.describe(options.cann), file=sys.stderr)
    if not program:
        return 0
    python_arguments = ["-m", *program] if options.is_module else program
    simulated = partial(session.environment, options.soc, options.mode or "", options.cann)
    print(f"Simulating {options.soc} on the CPU: no result is from hardware.", file=sys.stderr)
    if not options.check:
        return session.run(python_arguments, simulated())
    with tempfile.TemporaryDirectory() as folder:
        status = session.run(python_arguments, simulated(folder))
        requests = check.collected(Path(folder))
    if status and not requests:
        return status
    return status or check.report(requests, options.json)
