"""Keeps Dynamo from starting on torch_npu's code for streams. Tested with torch_npu 2.13.

FSDP switches streams around each layer, from code that Dynamo skips. CUDA's switch is torch's own,
and is skipped too. torch_npu's would become five graphs that compute nothing. This can go when
torch_npu tells Dynamo to skip that code.
"""

import inspect
import sys

from .._torch_private import skip_code


def leave_in_eager() -> None:
    """A compiled function that switches streams itself is traced as before."""
    switch = sys.modules["torch_npu.npu.utils"].StreamContext
    for method in filter(inspect.isfunction, vars(switch).values()):
        skip_code(method.__code__)
