"""`ascend-backend run`: optimizes whatever a command trains."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from .._common import children
from .._run.settings import environment
from . import arguments


def add_parser(commands: arguments.Subcommands) -> None:
    summary = "run a training command, and compile the model that it or a child of it trains"
    parser = arguments.add_subcommand(commands, "run", summary, _run)
    parser.usage = "%(prog)s [--options JSON] COMMAND [ARGS]"
    arguments.add_options(parser)
    arguments.add_command(parser)


def _run(parsed: argparse.Namespace) -> int:
    command = arguments.command_line(parsed)
    with tempfile.TemporaryDirectory(prefix="ascend-backend-run-") as folder:
        receipt = Path(folder, "took hold")
        status = children.run(command, environment(parsed.options, os.environ, receipt))
        if status == 0 and not receipt.exists():
            print(
                "Warning: ascend backend: nothing was compiled, since no process of this command "
                "trained a model while it ran. If the workers were started elsewhere, as a Ray "
                "cluster's are, put `ascend-backend run` before the command that starts them.",
                file=sys.stderr,
            )
    return status
