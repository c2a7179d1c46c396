"""The operators that this package adds to `torch.ops.ascend`."""

from collections.abc import Callable
from typing import Any

import torch

Kernel = Callable[..., object]
library = torch.library.Library("ascend", "FRAGMENT")


def define(schema: str, compute: Kernel, fake: Kernel, *tags: torch.Tag) -> Any:
    """Add an operator that runs `compute` on any device, and is traced by `fake`. Gives it."""
    name = schema.partition("(")[0]
    library.define(schema, tags=tags)
    library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ascend::{name}", fake, lib=library)
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.ascend, packet), overload or "default")
