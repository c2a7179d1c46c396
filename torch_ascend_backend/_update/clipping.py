"""`clip_grad_norm_` in two halves, so that the second can join an optimizer's kernel."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._common.notices import Cause
from . import formulas, memory
from .tables import Kernels, Row, Table, host_number, note_eager, unfit_rows

_NAME = "clip_grad_norm_"


@dataclass
class Clipping:
    """Gradients whose norm is known, and which have not been scaled yet."""

    grads: list[Tensor]
    total_norm: Tensor  # The same on every rank.
    max_norm: float
    _numbers: dict[torch.device, list[Tensor]] = field(default_factory=dict)

    def numbers(self, device: torch.device) -> list[Tensor]:
        """The last arguments of a formula that clips."""
        if device not in self._numbers:
            self._numbers[device] = [self.total_norm.to(device), host_number(self.max_norm)]
        return self._numbers[device]

    def result(self) -> Tensor:
        """What `clip_grad_norm_` returns: for sharded gradients a DTensor, as in eager."""
        sharding = memory.sharding_of(self.grads[0])
        if sharding is None:
            return self.total_norm
        from torch.distributed.tensor import DTensor

        return DTensor.from_local(self.total_norm, sharding.mesh)


def is_covered(grads: Sequence[Tensor], order: float) -> bool:
    """Whether `measure` can find their norm. All ranks agree, as its collectives require."""
    shardings = [memory.sharding_of(grad) for grad in grads]
    meshes = {sharding.mesh if sharding else None for sharding in shardings}
    is_composable = order > 0  # The norm of norms is then the norm of the whole.
    return is_composable and len(meshes) == 1 and all(map(memory.is_sharded_simply, grads))


def measure(grads: list[Tensor], max_norm: float, order: float, kernels: Kernels) -> Clipping:
    by_sharding: dict[memory.Sharding | None, list[Tensor]] = defaultdict(list)
    for grad in grads:
        by_sharding[memory.sharding_of(grad)].append(grad)
    norms = []
    for sharding, members in by_sharding.items():
        local_norms = _local_norms(members, order, kernels)
        norms.append(_norms_of_ranks(local_norms, order, sharding) if sharding else local_norms)
    return Clipping(grads, torch.linalg.vector_norm(_joined(norms), order), max_norm)


def _local_norms(grads: list[Tensor], order: float, kernels: Kernels) -> Tensor:
    """A vector with the norm of what this rank holds of each gradient, in no particular order."""
    held = [x for x in memory.local_parts(grads) if x.numel()]
    if not held:
        return memory.local_parts(grads)[0].new_zeros(1, dtype=_promoted(grads))
    formula = formulas.Norm(order)
    rows = [Row(formula, [grad], []) for grad in held]
    tables, refused = _tables_for(rows, unfit_rows(rows), kernels)

    norms = [table.launch()[0] for table in tables]
    if refused:
        others = [row.vectors[0] for row in refused]
        norms.append(torch.nn.utils.get_total_norm(others, order).unsqueeze(0))
    return _joined([x.to(held[0].device) for x in norms]).to(_promoted(grads))


def _tables_for(
    rows: list[Row], unfit: dict[Row, str], kernels: Kernels
) -> tuple[list[Table], list[Row]]:
    """The tables, and the rows that are left to torch, of which `explain` is told."""
    tables, refused = kernels.tables_for(row for row in rows if row not in unfit)
    for row, why in unfit.items():
        refused[row] = Cause.UNSUPPORTED.because(f"gradients {why}")
    note_eager(_NAME, list(refused.values()))
    return tables, list(refused)


def _promoted(grads: Sequence[Tensor]) -> torch.dtype:
    """The type of the total norm. It counts empty shards too, so that the ranks agree on it."""
    dtype = grads[0].dtype
    for other in {grad.dtype for grad in grads}:
        dtype = torch.promote_types(dtype, other)
    return dtype.to_real()


def _norms_of_ranks(local_norms: Tensor, order: float, sharding: memory.Sharding) -> Tensor:
    """One number from each rank that holds other elements. Replicas are counted once."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    local = torch.linalg.vector_norm(local_norms, order, keepdim=True)
    layout = [Replicate() if x.is_replicate() else Shard(0) for x in sharding.placements]
    return DTensor.from_local(local, sharding.mesh, layout).full_tensor()


def _joined(vectors: list[Tensor]) -> Tensor:
    return vectors[0] if len(vectors) == 1 else torch.cat(vectors)


def scale(clipping: Clipping, kernels: Kernels) -> None:
    """The second half on its own, where no step does it."""
    formula = formulas.Clip()
    rows = [Row(formula, [grad], clipping.numbers(grad.device)) for grad in clipping.grads]
    unfit = unfit_rows(rows)
    for position in memory.sharing_memory([row.parts for row in rows]):
        unfit[rows[position]] = "share memory"
    tables, refused = _tables_for(rows, unfit, kernels)

    for table in tables:
        table.launch()
    if refused:
        factor = torch.clamp(clipping.max_norm / (clipping.total_norm + 1e-6), max=1.0)
        grads = [row.parts[0] for row in refused]
        for device in {grad.device for grad in grads}:
            torch._foreach_mul_([x for x in grads if x.device == device], factor.to(device))
