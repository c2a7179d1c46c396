"""The arguments that several subcommands share."""

import argparse
import json
from collections.abc import Callable
from typing import Any, TypeAlias

from .._common import children

Subcommands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_subcommand(
    commands: Subcommands, name: str, summary: str, run: Callable[[argparse.Namespace], int]
) -> argparse.ArgumentParser:
    """`run` is given the arguments, whose `refuse(message)` reports a misuse and exits."""
    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=run, refuse=parser.error)
    return parser


def add_command(parser: argparse.ArgumentParser) -> None:
    """Take the rest of the line as the user's command."""
    parser.add_argument("-m", dest="is_module", action="store_true", help="COMMAND is a module")
    parser.add_argument(
        "command",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="a script, or a program on the path such as torchrun, and its arguments",
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--options",
        type=backend_options,
        default={},
        metavar="JSON",
        help="""the backend's options, such as '{"tune": false}'""",
    )


def backend_options(text: str) -> dict[str, Any]:
    """Checked now, since a job may take minutes to reach its first step."""
    from .._options import parse_options  # Which imports torch.

    try:
        options = json.loads(text)
        if not isinstance(options, dict):
            raise ValueError("give a JSON object")
        parse_options(None, options)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("ascend backend: ")) from None
    return options


def has_command(parsed: argparse.Namespace) -> bool:
    return parsed.command not in ([], ["--"])


def command_line(parsed: argparse.Namespace) -> list[str]:
    """What to execute for the user's command."""
    if not has_command(parsed):
        parsed.refuse("give a script, -m MODULE or a program")
    words = parsed.command[1:] if parsed.command[0] == "--" else parsed.command
    return children.command_line(words, parsed.is_module)


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number of at least 1")
    return int(text)


def soc_name(text: str) -> str:
    if not text.startswith("Ascend"):
        examples = "Ascend910B2, Ascend910_9392 or Ascend950PR_9589"
        raise argparse.ArgumentTypeError(f"give a name such as {examples}")
    return text
