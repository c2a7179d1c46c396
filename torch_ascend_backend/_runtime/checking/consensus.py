"""Whether the ranks of a job use a kernel. The first to find out decides for all."""

from ..._common import ranks
from ..._common.notices import Cause, Reason


class RanksDisagree(RuntimeError):
    """This rank cannot update weights in the way that another rank does."""


def agreed_objection(kernel: str, objection: Reason | None, *, updates: bool) -> Reason | None:
    """Why this rank must not use a kernel, given its own `objection`. `kernel` is any fixed key.

    A rank can always follow another into eager, but not into a kernel that fails here. If that
    kernel `updates` tensors, going on alone would let replicas drift apart, so that is an error.
    """
    mine = ranks.rank(), objection and objection.cause.name, objection
    first_rank, cause, words = ranks.first_answer(f"objection to {kernel}", lambda: mine)
    if cause:
        return objection or Cause[cause].because(f"on rank {first_rank}, {words}")
    if objection and updates and ranks.is_one_of_many():
        raise RanksDisagree(
            f"ascend backend: rank {first_rank} updates tensors with a generated kernel that rank "
            f"{ranks.rank()} cannot use: {objection}. Copies of a weight would drift apart. Give "
            "every machine the same software, or compile the update with "
            "options={'disable': ['fuse']}."
        )
    return objection
