"""The `ascend-backend` command. It imports no torch, which may be the thing that is broken."""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from torch_ascend_backend.cli import compare, doctor
from torch_ascend_backend.simulator import installation, session
from torch_ascend_backend.simulator.compiler import check
from torch_ascend_backend.simulator.errors import SimulatorError

__all__ = ["main"]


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
    parser = argparse.ArgumentParser(
        prog="ascend-backend", description='Tools for torch.compile(backend="ascend").'
    )
    commands = parser.add_subparsers(required=True, metavar="{compare,doctor,simulate}")
    summary = "run a training script's first steps with compiling off and on, and compare them"
    both = commands.add_parser("compare", help=summary, description=summary)
    both.set_defaults(run=_compare, refuse=both.error)
    both.add_argument("--soc", metavar="NAME", help="simulate this chip, even if there is an NPU")
    usual = f"{compare.SIMULATED_STEPS} if simulated, else {compare.MEASURED_STEPS}"
    both.add_argument("--steps", type=int, metavar="N", help=f"optimizer steps to run ({usual})")
    both.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    both.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and the script's arguments"
    )

    summary = "say what is installed, what will be used, and how to mend each fault"
    examine = commands.add_parser("doctor", help=summary, description=summary)
    examine.set_defaults(run=lambda _: doctor.report())

    summary = "run a torch_npu script with neither an NPU nor CANN"
    simulate = commands.add_parser(
        "simulate",
        help=summary,
        description=summary,
        usage="%(prog)s --setup [--cann RELEASE]\n"
        "       %(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
    )
    simulate.set_defaults(run=_simulate, refuse=simulate.error)
    flags = {
        "--setup": "fetch Huawei's wheels into a private folder",
        "--no-values": "full size in seconds: counts and memory, no large float tensor computed",
        "--check": "put every generated kernel through Huawei's compiler",
        "--interpret": "run generated kernels in Triton's interpreter, which is slow",
        "--final-ir": "run what Huawei's compiler makes of generated kernels, which is slow",
    }
    for flag, meaning in flags.items():
        simulate.add_argument(flag, action="store_true", help=meaning)
    simulate.add_argument(
        "--soc", default=session.DEFAULT_SOC, metavar="NAME", help="the chip (%(default)s)"
    )
    simulate.add_argument(
        "--cann",
        choices=installation.CANN_RELEASES,
        help=f"use that release's compiler and Triton ({installation.DEFAULT_CANN})",
    )
    simulate.add_argument(
        "--json", type=Path, metavar="FILE", help="with --check, write its table there too"
    )
    simulate.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    simulate.add_argument(
        "program", nargs=argparse.REMAINDER, metavar="SCRIPT", help="and the script's arguments"
    )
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
    if options.interpret + options.final_ir + options.no_values > 1:
        options.refuse("give only one of --interpret, --final-ir and --no-values")
    if options.json and not options.check:
        options.refuse("--json goes with --check")
    if options.setup:
        print(f"The simulator is ready in {installation.set_up(options.cann)}", flush=True)
    if options.setup or options.cann or options.final_ir or options.check:
        installation.require_set_up(options.cann)
        print(installation.describe(options.cann), file=sys.stderr)
    if not program:
        return 0
    python_arguments = ["-m", *program] if options.is_module else program
    simulated = functools.partial(
        session.environment,
        options.soc,
        options.interpret,
        cann=options.cann,
        final_ir=options.final_ir,
        no_values=options.no_values,
    )
    installation.require_set_up(options.cann)
    print(f"Simulating {options.soc} on the CPU: no result is from hardware.", file=sys.stderr)
    if not options.check:
        return session.run(python_arguments, simulated())
    with tempfile.TemporaryDirectory() as folder:
        status = session.run(python_arguments, simulated(Path(folder)))
        requests = check.collected(Path(folder))
    if status and not requests:
        return status
    verdict = check.report(requests, options.json)
    return status or verdict
