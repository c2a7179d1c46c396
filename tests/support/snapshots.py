"""The graph that one pass leaves, as `dump_dir` writes it."""

import re
import tempfile
from pathlib import Path

from support import check


def after(name, fn, *args, **expected):
    """The first graph that the pass changes, without its inputs. `fn` must agree with eager."""
    with tempfile.TemporaryDirectory() as root:
        check(fn, *args, eager=None, dump_dir=root, **expected)
        for dump in sorted(Path(root).glob(f"*/*_{name}.txt")):
            [before] = dump.parent.glob(f"{int(dump.name.partition('_')[0]) - 1}_*.txt")
            if (text := dump.read_text()) != before.read_text():
                return re.sub(r".* = input\n", "", text)
    raise AssertionError(f"{name} changed no graph")
