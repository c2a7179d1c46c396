"""Which tensors go uncomputed, and what is made up for the results that depend on them."""

import atexit
import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import graphs
from ..memory import host_view, plain_cpu, tensors_in
from ..references.evaluation import Evaluation, Given, Seed

_MOST_FLOATS = 1 << 14
_MOST_BYTES = 1 << 24  # Of quantised weights. Wider integers always keep their values.
_MOST_BOOLEANS = 1 << 28  # Attention reads its mode from its mask, which is 16,384 squared here.
_MOST_STAND_INS = 1 << 23


def is_unset(tensor: Tensor, is_device: bool = False) -> bool:
    """Whether its values are never computed. On the device, a part of such a tensor has none."""
    size = tensor.element_size()
    is_part = (is_device or tensor.device.type == "npu") and tensor.layout == torch.strided
    count = tensor.untyped_storage().nbytes() // size if is_part else tensor.numel()
    if tensor.is_floating_point() or tensor.is_complex():
        return count > _MOST_FLOATS
    if tensor.dtype == torch.bool:
        return count > _MOST_BOOLEANS
    return size == 1 and count > _MOST_BYTES


def can_steer(tensor: Tensor) -> bool:
    """Whether it could be an index or a condition. uint8 is how torch_npu packs dropout's mask."""
    return not (tensor.is_floating_point() or tensor.dtype == torch.uint8 or is_unset(tensor))


def can_stand_in_for(tensors: Iterable[Tensor]) -> bool:
    return sum(tensor.numel() for tensor in tensors if is_unset(tensor)) <= _MOST_STAND_INS


def noise(count: int, signed: bool = False) -> Tensor:
    """The same at every call, so that a checkpointed layer routes its tokens alike both times."""
    draw = torch.randn if signed else torch.rand
    with computing():
        generator = torch.Generator().manual_seed(0)
        return draw(count, generator=generator, dtype=torch.float32, device="cpu")


def make_up(view: Tensor) -> None:
    """Fill a host view with values that are finite, or valid as indices."""
    if not view.is_floating_point():
        view.zero_()
    elif view.numel() == 1 or not all(view.stride()):
        view.fill_(1)
    else:  # Equal scores would send every token to the same expert.
        view.copy_((noise(view.numel()) + 0.5).view(view.shape))


class _Thread(threading.local):
    is_computing = False


thread = _Thread()
steering: set[str] = set()  # The operators whose made-up results may have steered the program.


@contextmanager
def computing() -> Iterator[None]:
    """Surrounds the simulator's own work on stand-ins, of which nothing may be skipped."""
    before = thread.is_computing
    thread.is_computing = True
    try:
        yield
    finally:
        thread.is_computing = before


@functools.cache
def note_skipped() -> None:
    """Called whenever work is skipped. Marks both ends of the output that cannot be believed."""
    _say("from here on, losses and all else computed from large tensors are meaningless.")
    atexit.register(_close)


def has_skipped() -> bool:
    return note_skipped.cache_info().currsize > 0


def _close() -> None:
    named = f" ({', '.join(sorted(steering))})" if steering else ""
    _say(
        "the losses above are meaningless. Wherever data steered the program, plausible values "
        f"were made up{named}, so real data may take other branches and sizes."
    )


def _say(message: str) -> None:
    if sys.stdout and not sys.stdout.closed:
        sys.stdout.flush()
    print(f"--no-values: {message}", file=sys.stderr, flush=True)


def fill_plausibly(evaluation: Evaluation, given: Given, outputs: object, seed: Seed) -> object:
    """As `Evaluation.fill`. Indices and conditions come from running it on random stand-ins."""
    name = evaluation.op._opname
    results = tensors_in(outputs)
    reads_only_sizes = name.endswith("_like") or name.startswith("new_")
    if reads_only_sizes and not any(map(is_unset, results)):
        return evaluation.fill(given, outputs, seed)
    note_skipped()
    _excuse_the_check_of_heads()
    chooses = isinstance(outputs, bool) or any(map(can_steer, results))
    is_plain = evaluation.reference is None and evaluation.op.namespace == "aten"
    if evaluation.is_sized_by_data or (chooses and is_plain):
        steering.add(name)
        if evaluation.is_sized_by_data or can_stand_in_for(tensors_in(list(given.values()))):
            with computing():
                stand_ins = tree_map_only(Tensor, lambda x: _stand_in(x, name), given)
                return evaluation.fill(stand_ins, outputs, seed)
    for view in [host_view(result) for result in results if not is_unset(result)]:
        # A dropout mask is read only together with the unset tensor that it masks.
        if view.is_floating_point() or can_steer(view):
            graphs.submit(functools.partial(make_up, view.detach()))
    return outputs


def _stand_in(tensor: Tensor, operator: str) -> Tensor:
    if not is_unset(tensor):
        return tensor
    with plain_cpu():
        drawn = noise(tensor.numel(), signed=operator in ("gt", "ge", "lt", "le"))
        return drawn.view(tensor.shape).to(tensor.dtype)


def _excuse_the_check_of_heads() -> None:
    """It takes its launches and its memory, but its sample is too large to have values."""
    if sample := sys.modules.get("torch_ascend_backend.fx_passes.head.sample"):
        vars(sample)["disagreement"] = lambda *_: None
