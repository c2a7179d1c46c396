"""Under tensor parallelism, a graph is compiled on all the ranks of a group or on none.

These *peers* compute the same norms and residuals, whose gradients are never averaged. If one ran
them in eager, its copies of those weights would drift. Peers have the same shapes, so they compile
each function at the same time, and can wait for each other's outcome.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from types import CodeType

from torch.fx import GraphModule

from .._codegen.program import Compiled
from .._common import bugs, ranks
from .._common.notices import Cause, warn_once
from .._libraries import tensor_parallel
from .._runtime import recordings
from .._runtime.checking import consensus

_TRACING = ranks.Poll(seconds=120)
_COMPILING = ranks.Poll(seconds=1500)  # One rank may find in its cache what another must compile.

_attempts: Counter[str] = Counter()  # By function.
_subject: str | None = None  # The attempt that is under way. Dynamo's compile lock is held.


def begin(code: CodeType) -> None:
    global _subject
    function = f"{code.co_name} at line {code.co_firstlineno}"  # Paths differ among machines.
    _attempts[function] += 1
    _subject = f"attempt {_attempts[function]} on {function}"


def end() -> None:
    """Object, unless this attempt has given its answers. A rank with no graph knows no peers."""
    global _subject
    for stage in ("tracing", "compiling"):
        ranks.announce(f"{stage} in {_subject}", "Dynamo left it in eager")
    _subject = None


def compile_together(captured: GraphModule, compile_it: Callable[[], Compiled]) -> Compiled:
    if not ranks.can_be_polled():
        return compile_it()
    consensus.peers.update(tensor_parallel.ranks_in_group(captured) - {ranks.rank()})
    if _subject is None or not consensus.peers:  # With `fullgraph`, no rank can fall back.
        return compile_it()

    if objection := _objection(_TRACING, "tracing", None):
        return _in_eager(captured, objection)
    bugs_before = len(bugs.contained)
    compiled = compile_it()
    mine = next(iter(bugs.contained[bugs_before:]), None)
    objection = _objection(_COMPILING, "compiling", mine)
    return _in_eager(captured, objection) if objection else compiled


def _objection(poll: ranks.Poll, stage: str, mine: str | None) -> str | None:
    """A peer that stays silent does not compile this function, and so runs it in eager or never."""
    question = f"{stage} in {_subject}"
    answers = {ranks.rank(): ranks.announce(question, mine)}
    answers |= poll.answers(question, consensus.peers, if_silent="it was not compiled in time")
    objections = (f"on rank {rank} {words}" for rank, words in sorted(answers.items()) if words)
    return next(objections, None)


def _in_eager(captured: GraphModule, objection: str) -> Compiled:
    warn_once(
        f"a graph runs in eager on all tensor parallel ranks, since {objection}.",
        topic="peers run in eager",
    )

    def run(*args: object) -> Sequence[object]:
        recordings.note_eager("the whole graph", "forward", Cause.NOT_TRACED.because(objection))
        return captured(*args)

    return run
