"""Reads generated kernels' bytes, cores and modelled cycles from the final IR of Huawei's compiler.

    ascend-backend simulate --no-values benchmarks/bench_kernels.py [OPTIONS]

Each operation is set beside Liger-Kernel's Ascend version, and then come all the kernels of a
whole training step. Nothing here is a time. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from unittest import mock

import liger_peer
import npu_jobs
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from torch_ascend_backend._compile import graph_cache
from torch_ascend_backend.fx_passes.fusion import gain
from torch_ascend_backend.fx_passes.partition import saved_copies
from torch_ascend_backend.kernels.ascend.chips import find_chip
from torch_ascend_backend.simulator import record_launches, session
from torch_ascend_backend.simulator.compiler import check

CHIP = find_chip(session.soc())
WIDTHS = (1024, 2048, 3584, 4096, 5120, 8192)
BATCH = 4
LENGTH = 1024
VOCABULARY = 151_936
# The target for each kernel of a job that has more than LARGE_BYTES of operands.
LARGE_BYTES = 4e6
MOST_MOVED = 1.15  # As a share of its operands.
FEWEST_CORES = 40
OPTIONS = {"strict": True, "verify": "off", "tune": False}


class Case(NamedTuple):
    plain: Callable[..., object]
    inputs: Callable[[int], Sequence[Tensor]]  # For a width.
    liger: tuple[str, str]  # The module and the autograd function of Liger's version.
    settings: tuple[object, ...] = ()  # What that takes after the inputs.


def new(*shape: int, grad: bool = True) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="npu", requires_grad=grad)


def rows(width: int) -> Tensor:
    return new(BATCH, LENGTH, width)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    turned = (torch.cat((-x[..., 64:], x[..., :64]), -1) for x in (q, k))
    return [x * cos[:, None] + y * sin[:, None] for x, y in zip((q, k), turned)]


def rotary_inputs(width: int) -> list[Tensor]:
    heads = [new(BATCH, LENGTH, n, 128, grad=False).transpose(1, 2) for n in (width // 128, 8)]
    q, k = (x.requires_grad_() for x in heads)
    cos = new(1, LENGTH, 128, grad=False)
    sin = new(1, LENGTH, 128, grad=False)
    return [q, k, cos, sin]


def logits_and_labels(classes: int) -> list[Tensor]:
    return [new(BATCH * LENGTH, classes), torch.randint(1000, (BATCH * LENGTH,)).to("npu")]


CASES = {
    "rms_norm": Case(
        rms_norm, lambda w: [rows(w), new(w)], ("rms_norm", "LigerRMSNormFunction"), (1e-6,)
    ),
    "add_rms_norm": Case(
        add_rms_norm,
        lambda w: [rows(w), rows(w), new(w)],
        ("fused_add_rms_norm", "LigerFusedAddRMSNormFunction"),
        (1e-6,),
    ),
    "layer_norm": Case(
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        lambda w: [rows(w), new(w), new(w)],
        ("layer_norm", "LigerLayerNormFunction"),
        (1e-5,),
    ),
    "swiglu": Case(
        lambda gate, up: F.silu(gate) * up,
        lambda w: [rows(3 * w), rows(3 * w)],
        ("swiglu", "LigerSiLUMulFunction"),
    ),
    "geglu": Case(
        lambda gate, up: F.gelu(gate, approximate="tanh") * up,
        lambda w: [rows(3 * w), rows(3 * w)],
        ("geglu", "LigerGELUMulFunction"),
    ),
    "rotary": Case(rotary, rotary_inputs, ("rope", "LigerRopeFunction")),
    "softmax": Case(
        lambda x: x.softmax(-1), lambda w: [rows(w)], ("softmax", "LigerSoftmaxFunction")
    ),
    "cross_entropy": Case(
        lambda logits, labels: F.cross_entropy(logits.float(), labels),
        logits_and_labels,
        ("cross_entropy", "LigerCrossEntropyFunction"),
        (None,),
    ),
}


@contextlib.contextmanager
def recording() -> Iterator[list[check.Launch]]:
    """Notes each launch of a generated kernel."""
    launches: list[check.Launch] = []
    with mock.patch.object(check, "note_kernel", lambda *x: launches.append(check.launch_of(*x))):
        yield launches


def both_passes(
    function: Callable[..., object],
    inputs: Sequence[Tensor],
    record: Callable[[], contextlib.AbstractContextManager[list[check.Launch]]],
) -> Iterator[tuple[list[check.KernelReport], int]]:
    """The kernels of the forward and of the backward, each with all its launches' operands."""
    with record() as launches, record_launches() as others:
        outputs = [x for x in tree_leaves(function(*inputs)) if x is not None and x.requires_grad]
    yield list(map(check.examine, launches)), others.bytes_read + others.bytes_written
    upstream = [torch.empty_like(x) for x in outputs]
    with record() as launches, record_launches() as others:
        torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)
    yield list(map(check.examine, launches)), others.bytes_read + others.bytes_written


def _unmeasured(kernels: list[check.KernelReport]) -> check.KernelReport | None:
    return next((kernel for kernel in kernels if kernel.moved_bytes is None), None)


def _totals(kernels: list[check.KernelReport]) -> tuple[int, int]:
    """The bytes moved, and the vector cycles."""
    moved = sum(kernel.moved_bytes for kernel in kernels)
    cycles = sum(kernel.vector_cycles for kernel in kernels)
    return moved, cycles


def beside_liger(name: str, width: int) -> Iterator[bool]:
    """Prints a line for each pass, and says whether ours is no worse."""
    case = CASES[name]
    inputs = case.inputs(width)
    liger = liger_peer.function(*case.liger, CHIP)
    for x in inputs:  # As in a job, whose batches differ in length.
        for dim, size in enumerate(x.shape[:-1]):
            if size >= LENGTH:
                torch._dynamo.maybe_mark_dynamic(x, dim)
    torch._dynamo.reset()
    with (
        mock.patch.object(gain, "counts_launches", return_value=False),  # A lone softmax too.
        # Liger saves an input or a result as it is, where we would copy what the caller may change.
        mock.patch.object(saved_copies, "needs_no_copy", return_value=True),
        mock.patch.object(graph_cache, "key_for", return_value=None),
    ):
        compiled = torch.compile(case.plain, backend="ascend", options=OPTIONS)
        ours = list(both_passes(compiled, inputs, recording))
    theirs = both_passes(
        lambda *x: liger(*x, *case.settings), inputs, lambda: liger_peer.recording(CHIP)
    )
    for phase, (kernels, _), (peers, peer_eager_bytes) in zip(
        ("forward", "backward"), ours, theirs
    ):
        if failed := _unmeasured(kernels):
            sys.exit(f"{failed.name} could not be measured: {failed.message}")
        moved, cycles = _totals(kernels)
        line = f"{name:14}{phase:9}{width:7} {moved / 1e6:8.1f} {cycles / 1e6:8.2f}"
        if failed := _unmeasured(peers):
            print(f"{line}  Liger's: {failed.message.splitlines()[-1][:70]}", flush=True)
            continue
        peer_moved, peer_cycles = _totals(peers)
        ratios = moved / (peer_moved + peer_eager_bytes), cycles / peer_cycles
        holds = max(round(ratio, 2) for ratio in ratios) <= 1
        print(f"{line} {ratios[0]:7.2f} {ratios[1]:7.2f}{'' if holds else '  MISSED'}", flush=True)
        yield holds


def in_a_job(name: str, width: int) -> Iterator[bool]:
    """Prints each large kernel of a step of two layers, and says whether it meets the target."""
    job = npu_jobs.JOBS[name]
    config = npu_jobs.qwen3(width, max(16, width // 1024 * 8), 2, job.config["tie_word_embeddings"])
    job = dataclasses.replace(job, config=config)
    torch._dynamo.reset()
    model = job.model(None)
    batch = job.batch(job.length - 27)
    for x in batch.values():
        torch._dynamo.maybe_mark_dynamic(x, 1)
    is_whole = job.loss is not npu_jobs.language_loss
    step = torch.compile(job.loss if is_whole else model, backend="ascend", options=OPTIONS)
    with recording() as launches:
        (step(model, batch) if is_whole else job.loss(step, batch)).backward()
    large = {x.request.name: x for x in launches if x.operand_bytes > LARGE_BYTES}
    for row in map(check.examine, large.values()):
        moved = (row.moved_bytes or float("inf")) / row.operand_bytes
        holds = moved <= MOST_MOVED and row.cores >= FEWEST_CORES and not row.scalar_loop
        notes = " scalar loop" if row.scalar_loop else ""
        if not row.double_buffered:
            notes += " single buffers"
        print(
            f"{name:5}{width:5} {row.name:50}{row.operand_bytes / 1e6:8.1f} {moved:6.2f} "
            f"{row.cores!s:>5} {row.bound}{notes}{'' if holds else '  MISSED'}",
            flush=True,
        )
        yield holds


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    everything = [*CASES, *npu_jobs.JOBS]
    parser.add_argument("--widths", nargs="+", type=int, default=WIDTHS)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    chosen = parser.parse_args()
    held: list[bool] = []
    print(f"{'':23}  width MB moved M cycles  against Liger: bytes, cycles")
    for name in filter(CASES.__contains__, chosen.only):
        for width in [VOCABULARY] if name == "cross_entropy" else chosen.widths:
            held += beside_liger(name, width)
    print(f"\n{'':5}width {'kernel':47}operands MB  moved cores bound by")
    for name in filter(npu_jobs.JOBS.__contains__, chosen.only):
        for width in chosen.widths:
            held += in_a_job(name, width)
    print(f"\n{sum(held)} of {len(held)} meet their target on {CHIP.name}. None ran on hardware.")
    return 0 if all(held) else 1


if __name__ == "__main__":
    sys.exit(main())
