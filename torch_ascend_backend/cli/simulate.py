"""`ascend-backend simulate`: runs a command on simulated NPUs, or sets the simulator up."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from .._common import children
from ..simulator import installation, session
from ..simulator.compiler import check
from . import arguments, sandbox

_MODES = {
    "no-values": "full size in seconds: counts and memory, no large float tensor computed",
    "interpret": "run generated kernels in Triton's interpreter, which is slow",
    "final-ir": "run what Huawei's compiler makes of generated kernels, which is slow",
}


def add_parser(commands: arguments.Subcommands) -> None:
    summary = "run a torch_npu command with neither an NPU nor CANN"
    parser = arguments.add_subcommand(commands, "simulate", summary, _simulate)
    parser.usage = "%(prog)s --setup [--cann RELEASE]\n       %(prog)s [OPTIONS] COMMAND [ARGS]"
    parser.add_argument(
        "--setup", action="store_true", help="fetch Huawei's wheels into a private folder"
    )
    parser.add_argument(
        "--check", action="store_true", help="put every generated kernel through Huawei's compiler"
    )
    modes = parser.add_mutually_exclusive_group()
    for mode, meaning in _MODES.items():
        modes.add_argument(
            f"--{mode}", action="store_const", dest="mode", const=mode, default="", help=meaning
        )
    parser.add_argument(
        "--soc",
        type=arguments.soc_name,
        default=session.DEFAULT_SOC,
        metavar="NAME",
        help="the chip (%(default)s)",
    )
    parser.add_argument(
        "--devices",
        type=arguments.positive_integer,
        default=session.DEFAULT_DEVICES,
        metavar="N",
        help="how many NPUs the simulated machine has (%(default)s)",
    )
    parser.add_argument(
        "--cann",
        choices=installation.CANN_RELEASES,
        help=f"use that release's compiler and Triton ({installation.DEFAULT_CANN})",
    )
    parser.add_argument(
        "--json", type=Path, metavar="FILE", help="with --check, write its table there too"
    )
    parser.add_argument(
        "--keep",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="with --no-values, keep what the command writes to this file or folder",
    )
    parser.add_argument(
        "--unprotected", action="store_true", help="with --no-values, let the command change files"
    )
    arguments.add_command(parser)


def _simulate(parsed: argparse.Namespace) -> int:
    if not (parsed.setup or arguments.has_command(parsed)):
        parsed.refuse("give a script, -m MODULE, a program or --setup")
    if parsed.json and not parsed.check:
        parsed.refuse("--json goes with --check")
    if (parsed.keep or parsed.unprotected) and parsed.mode != "no-values":
        parsed.refuse("--keep and --unprotected go with --no-values")

    if parsed.setup:
        print(f"The simulator is ready in {installation.set_up(parsed.cann)}", flush=True)
    installation.require_set_up(parsed.cann)
    if parsed.setup or parsed.cann or parsed.check or parsed.mode == "final-ir":
        print(installation.describe(parsed.cann), file=sys.stderr)
    if not arguments.has_command(parsed):
        return 0
    return _run_and_check(parsed) if parsed.check else _run(parsed)


def _run(parsed: argparse.Namespace, check_in: str = "") -> int:
    environment = session.environment(
        parsed.soc, parsed.mode, parsed.cann, check_in, devices=parsed.devices
    )
    command = arguments.command_line(parsed)
    print(f"Simulating {parsed.soc} on the CPU: no result is from hardware.", file=sys.stderr)
    if parsed.mode != "no-values" or parsed.unprotected:
        return children.run(command, environment)

    result_files = [path for path in map(Path, command[1:]) if _is_for_the_caller(path)]
    return sandbox.run(
        sandbox.Job(command, environment, writes_zeros=True),
        writable=[Path(check_in)] if check_in else [],
        kept=sandbox.Kept(parsed.keep, result_files),
    )


def _is_for_the_caller(argument: Path) -> bool:
    """Whether it names a new temporary file, as a program does that wants a result back.

    A working folder is the user's, even if it is a temporary one.
    """
    temporary = Path(tempfile.gettempdir())
    if not argument.is_relative_to(temporary) or os.path.lexists(argument):
        return False
    if ".." in argument.parts or not os.path.isdir(argument.parent):
        return False
    is_in_working_folder = argument.is_relative_to(Path.cwd()) and temporary in Path.cwd().parents
    return not is_in_working_folder


def _run_and_check(parsed: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as folder:
        status = _run(parsed, check_in=folder)
        requests = check.collected(Path(folder))
    return status or check.report(requests, parsed.json)
