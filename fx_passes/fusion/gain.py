"""Whether a fusion pays. Every such decision is made here.

Each `why_...` function gives None if the answer is yes, and else the reason that `explain` shows.
"""

from collections.abc import Iterable

from ..._common.notices import Cause, Reason
from ...kernels.schedule.build import BuiltKernel
from ...kernels.target import Target
from ..graph import nodes
from ..graph.nodes import is_contiguous
from ..lowering.graph import Unit
from .groups import Dataflow, Group

FEWEST_ROWS = 4  # From this many tensors on, the same work on each is worth a table.
_EARLY_LAUNCHES = 32  # Results that take longer to write than this many launches can wait.
# Operators whose names start so take more than one launch in eager.
_SEVERAL_LAUNCHES = ("aten.slice_backward", "aten.select_backward", "ascend.")


def counts_launches(target: Target) -> bool:
    """Whether a kernel has to beat the device's own operators, which are one launch each."""
    return target.stages_are_launches


def why_not_merged(whole: Group, parts: Iterable[Group], allowance: int = 0) -> str | None:
    """Why `whole` should not replace its `parts`.

    `allowance` is the memory traffic that later merges may save if this one is made.
    """
    if isinstance(whole.kernel, str):
        return whole.kernel
    time_apart = 0.0
    for part in parts:
        if isinstance(part.kernel, str):
            return None  # The merge is its only way into a kernel.
        time_apart += part.kernel.time
    if whole.kernel.time > time_apart + allowance:
        return "one kernel would repeat work or use fewer cores, and be slower than two"
    return None


def is_worth_an_early_start(unit: Unit, flow: Dataflow) -> bool:
    """Whether to save a launch by making a unit's results before they are needed."""
    is_modest = flow.bytes_of(unit.outputs) <= _EARLY_LAUNCHES * unit.target.launch_bytes
    return is_modest and counts_launches(unit.target)


def why_not_started(alone: BuiltKernel) -> Reason | None:
    """Why an operator, whose own kernel is `alone`, should be in no group at all."""
    if alone.is_serial:
        why = "its kernel would run on one core, so torch's own operator is faster"
        return Cause.NO_GAIN.because(why)
    return None


def why_no_kernel(group: Group) -> Reason | None:
    """Why a finished group had better run as its operators in eager."""
    built = group.kernel
    if isinstance(built, str):
        return Cause.DECLINED.because(built)
    if not counts_launches(group.units[0].target):
        return None
    # torch_npu gives contiguous results, so any other would have to be copied.
    if not all(map(is_contiguous, group.results)):
        return None
    if any(nodes.op_name(unit.node).startswith(_SEVERAL_LAUNCHES) for unit in group.units):
        return None

    launches = len(built.kernel.stages)
    eager_launches = len(group.units)
    if launches < eager_launches:
        return None
    eager_traffic = sum(group.flow.bytes_of([*unit.reads, *unit.outputs]) for unit in group.units)
    if launches == eager_launches and launches > 1 and built.traffic < eager_traffic:
        return None
    return Cause.NO_GAIN.because("a kernel would save neither launches nor memory traffic")


def split_pays(target: Target, is_chained: bool, norms: int) -> bool:
    """Whether to split a `_foreach_*` operator by tensor.

    On an NPU it is one launch already. So its parts must be `is_chained` to others that they can
    fuse with, or be enough `norms` to fill a table.
    """
    return not counts_launches(target) or is_chained or norms >= FEWEST_ROWS
