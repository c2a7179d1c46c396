"""How `run` tells its children what to do, and hears whether they did. It imports no torch."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from .._common import children

# DeepSpeed's launcher takes a variable to the machines of a hostfile only if it has a prefix such
# as ASCEND. It writes the value into a shell's command, where a quotation mark would be lost.
_OPTIONS = "ASCEND_BACKEND_RUN_OPTIONS"
_RECEIPT = "ASCEND_BACKEND_RUN_RECEIPT"


def environment(
    options: Mapping[str, Any], base: Mapping[str, str], receipt: Path | None = None
) -> dict[str, str]:
    """The environment in which any process optimizes what it trains, and then makes `receipt`."""
    variables = {**base, _OPTIONS: quote(json.dumps(options))}
    if receipt is not None:
        variables[_RECEIPT] = str(receipt)
    return children.after_torch(f"{__package__}.hooks", variables)


def options() -> dict[str, Any]:
    return json.loads(unquote(os.environ.get(_OPTIONS, "{}")))


def leave_receipt() -> None:
    if receipt := os.environ.get(_RECEIPT):
        with contextlib.suppress(OSError):  # `run` has ended, as after `ray start`.
            Path(receipt).touch()
