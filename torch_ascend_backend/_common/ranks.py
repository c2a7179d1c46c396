"""Lets the ranks of a distributed job make the same choices, without waiting for each other.

A kernel and the operators that it replaces differ in their last bits, so replicas of a weight stay
equal only if every rank runs the same one. A collective could settle that, but ranks meet kernels
at different times, or never, and would hang. So the first rank to answer a question writes its
answer to the job's key-value store, and the others take it from there.
"""

import hashlib
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

Answer = TypeVar("Answer")  # Whatever JSON can hold.


def is_one_of_many() -> bool:
    return _store() is not None


def rank() -> int:
    return sys.modules["torch.distributed"].get_rank() if is_one_of_many() else 0


def first_answer(question: str, answer: Callable[[], Answer]) -> Answer:
    """The answer of whichever rank had one first. `answer` is called only if none has yet."""
    if (store := _store()) is None:
        return answer()
    key = f"torch-ascend-backend/{hashlib.sha256(question.encode(errors='replace')).hexdigest()}"
    store_is_gone = sys.modules["torch.distributed"].DistError  # With rank 0, which has finished.
    try:
        if store.check([key]):
            return json.loads(store.get(key))
        return json.loads(store.compare_set(key, "", json.dumps(answer())))
    except store_is_gone:
        return answer()


def _store() -> Any:
    distributed = sys.modules.get("torch.distributed")
    if not distributed or not distributed.is_available() or not distributed.is_initialized():
        return None
    if distributed.get_world_size() == 1 or distributed.get_backend() == "fake":
        return None
    # The public `get_group_store` is missing from torch 2.7.
    return distributed.distributed_c10d._get_default_store()
