"""The `ascend-backend` command. It imports no torch, which may be the thing that is broken.

Each subcommand is a module whose `add_parser` declares its arguments, and sets `run` to the
function that takes them and gives the exit status.
"""

import argparse
import sys
from collections.abc import Sequence

_ON_WINDOWS = "it needs Linux, as Ascend's software does: on Windows, run it inside WSL"


def main(arguments: Sequence[str] | None = None) -> int:
    if sys.platform == "win32":
        print(f"ascend-backend: {_ON_WINDOWS}", file=sys.stderr)
        return 1
    # The subcommands are imported only now, because they use modules that Windows lacks.
    from ..simulator.errors import SimulatorError
    from . import compare

    parsed = _parser().parse_args(arguments)
    try:
        return parsed.run(parsed)
    except (SimulatorError, compare.CompareError, OSError) as error:
        print(f"ascend-backend: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    from . import compare, doctor, run, simulate
    from .arguments import add_subcommand

    parser = argparse.ArgumentParser(
        prog="ascend-backend", description='Tools for torch.compile(backend="ascend").'
    )
    commands = parser.add_subparsers(required=True, metavar="SUBCOMMAND")
    run.add_parser(commands)
    compare.add_parser(commands)
    simulate.add_parser(commands)
    summary = "say what is installed, what will be used, and how to fix each problem"
    add_subcommand(commands, "doctor", summary, lambda _: doctor.report())
    return parser
