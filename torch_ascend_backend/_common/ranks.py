"""Lets the ranks of a distributed job make the same choices, through the job's key-value store.

A kernel and the operators that it replaces differ in their last bits, so replicas of a weight stay
equal only if every rank runs the same one. A collective could settle that, but ranks meet kernels
at different times, or never, and would hang. So the first rank to answer a question writes its
answer to the store, and the others take it from there. Only ranks that are known to work in step
wait for each other, in a `Poll`.
"""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

Answer = TypeVar("Answer")  # Whatever JSON can hold.


def is_one_of_many() -> bool:
    return _store() is not None


def rank() -> int:
    return sys.modules["torch.distributed"].get_rank() if is_one_of_many() else 0


def first_of_this_machine() -> int:
    return max(rank() - int(os.environ.get("LOCAL_RANK") or 0), 0)


def first_answer(question: str, answer: Callable[[], Answer]) -> Answer:
    """The answer of whichever rank had one first. `answer` is called only if none has yet."""
    if (store := _store()) is None:
        return answer()
    key = _key_of(question)
    store_is_gone = sys.modules["torch.distributed"].DistError  # With rank 0, which has finished.
    try:
        if store.check([key]):
            return json.loads(store.get(key))
        return json.loads(store.compare_set(key, "", json.dumps(answer())))
    except store_is_gone:
        return answer()


def is_answered(question: str) -> bool:
    try:
        return (store := _store()) is not None and store.check([_key_of(question)])
    except sys.modules["torch.distributed"].DistError:
        return False


def forget(question: str) -> None:
    """Free the room that its answer takes in the store."""
    if (store := _store()) is not None:
        store.delete_key(_key_of(question))


def announce(question: str, answer: Answer) -> Answer:
    """Give this rank's own answer. The first stays, even one that a `Poll` gave in its name."""
    return first_answer(_put_to(rank(), question), lambda: answer)


def can_be_polled() -> bool:
    """Not if the store lies in this process alone, where no other rank could write to it."""
    store = _store()
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store is not None and not isinstance(store, sys.modules["torch.distributed"].HashStore)


class Poll:
    """Waits for what other ranks announce. Each silence halves its patience, to bound the sum."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def answers(self, question: str, ranks: Iterable[int], if_silent: Answer) -> dict[int, Answer]:
        questions = {number: _put_to(number, question) for number in ranks}
        deadline = time.monotonic() + self.seconds
        pending = list(questions.values())
        while pending := [x for x in pending if not is_answered(x)]:
            if time.monotonic() >= deadline:
                self.seconds /= 2
                break
            time.sleep(0.02)
        return {number: first_answer(x, lambda: if_silent) for number, x in questions.items()}


def _put_to(number: int, question: str) -> str:
    return f"{question}, on rank {number}"


def _key_of(question: str) -> str:
    return f"torch-ascend-backend/{hashlib.sha256(question.encode(errors='replace')).hexdigest()}"


def _store() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if not distributed or not distributed.is_available() or not distributed.is_initialized():
        return None
    if distributed.get_world_size() == 1 or distributed.get_backend() == "fake":
        return None
    # The public `get_group_store` is missing from torch 2.7.
    return distributed.distributed_c10d._get_default_store()
