"""Whether the ranks of a job use a kernel. The first to find out decides for all.

A later rank that cannot use it falls back alone, which is harmless where gradients are averaged.
It is not where several ranks compute one value and each keeps its own copy: in an update, and under
tensor parallelism.
"""

from ..._common import ranks
from ..._common.notices import Cause, Reason

# The other ranks of this one's tensor parallel group. They meet each kernel at the same time.
peers: set[int] = set()
_poll = ranks.Poll(seconds=60)


class RanksDisagree(RuntimeError):
    """This rank cannot compute a value in the way that another rank computes its copy."""


def agreed_objection(kernel: str, objection: Reason | None, *, updates: bool) -> Reason | None:
    """Why this rank must not use a kernel, given its own `objection`. `kernel` is any fixed key.

    A rank can always follow another into eager, but not into a kernel that fails here. If that
    kernel `updates` tensors, going on alone would let replicas drift apart, so that is an error.
    """
    if peers and not updates:
        objection = _among_peers(kernel, objection)
    mine = ranks.rank(), *_plain(objection)
    first_rank, cause, words = ranks.first_answer(f"objection to {kernel}", lambda: mine)
    if cause:
        return objection or Cause[cause].because(f"on rank {first_rank}, {words}")
    if objection and updates and ranks.is_one_of_many():
        raise _disagreement(f"rank {first_rank} updates tensors", objection, "the update")
    return objection


def _among_peers(kernel: str, objection: Reason | None) -> Reason | None:
    """Peers wait for each other's verdict before any of them uses the kernel."""
    question = f"objection to {kernel}"
    mine = ranks.announce(question, _plain(objection))
    if objection:
        if not any(mine):  # The peers have been told that it works here.
            _require_same_fate(kernel, objection)
        return objection
    # A silent peer has another kernel here, as for a shard of another size.
    answers = _poll.answers(question, peers, if_silent=_plain(None)) | {ranks.rank(): mine}
    for rank, (cause, words) in sorted(answers.items()):
        if cause and words:
            return Cause[cause].because(f"on rank {rank}, {words}")
    return None


def _require_same_fate(kernel: str, objection: Reason) -> None:
    """A kernel that has passed may fail at a new size. Most often it then fails on every peer."""
    question = f"later objection to {kernel}"
    ranks.announce(question, True)
    for rank, objects in _poll.answers(question, peers, if_silent=False).items():
        if not objects:
            raise _disagreement(f"rank {rank} computes the same layers", objection, "the model")


def _plain(objection: Reason | None) -> tuple[str | None, str | None]:
    return (objection.cause.name, objection) if objection else (None, None)


def _disagreement(other: str, objection: Reason, subject: str) -> RanksDisagree:
    return RanksDisagree(
        f"ascend backend: {other} with a generated kernel that rank {ranks.rank()} cannot use: "
        f"{objection}. Copies of a weight would drift apart. Give every machine the same "
        f"software, or compile {subject} with options={{'disable': ['fuse']}}."
    )
