"""Gives an operator's small results plausible values, when it reads or writes an unset tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_ascend_backend.simulator import graphs
from torch_ascend_backend.simulator.memory import host_view, plain_cpu, tensors_in
from torch_ascend_backend.simulator.no_values import values
from torch_ascend_backend.simulator.references.evaluation import Evaluation

_COMPARISONS = ("gt", "ge", "lt", "le")


def fill(
    evaluation: Evaluation,
    given: dict[str, object],
    outputs: object,
    seed: Callable[[], int] | None,
) -> object:
    """As `Evaluation.fill`. Indices and conditions come from running it on random stand-ins."""
    name, results = evaluation.op._opname, tensors_in(outputs)
    reads_only_sizes = name.endswith("_like") or name.startswith("new_")
    if reads_only_sizes and not any(map(values.is_unset, results)):
        return evaluation.fill(given, outputs, seed)
    values.note_skipped()
    chooses = isinstance(outputs, bool) or any(map(values.can_steer, results))
    is_plain = evaluation.reference is None and evaluation.op.namespace == "aten"
    if evaluation.is_sized_by_data or (chooses and is_plain):
        values.note_steering(name)
        operands = tensors_in(list(given.values()))
        if evaluation.is_sized_by_data or values.can_stand_in_for(operands):
            with values.computing():
                stand_ins = tree_map_only(Tensor, lambda x: _stand_in(x, name), given)
                return evaluation.fill(stand_ins, outputs, seed)
    if views := [host_view(result) for result in results if not values.is_unset(result)]:
        # A dropout mask is read only together with the unset tensor that it masks.
        wanted = [view for view in views if view.is_floating_point() or values.can_steer(view)]
        for view in wanted:
            graphs.submit(functools.partial(values.make_up, view.detach()))
    return outputs


def _stand_in(tensor: Tensor, operator: str) -> Tensor:
    if not values.is_unset(tensor):
        return tensor
    with plain_cpu():
        noise = values.noise(tensor.numel(), signed=operator in _COMPARISONS)
        return noise.view(tensor.shape).to(tensor.dtype)
