"""Makes up the results of one of torch_npu's operators, if some of its tensors are unset."""

import functools

from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import graphs
from ..memory import host_view, plain_cpu, tensors_in
from ..references.evaluation import Evaluation, Given, Seed
from . import checks, notices, values

# Their stand-ins have both signs, or `x > 0` would hold everywhere.
_ORDERINGS = ("gt", "ge", "lt", "le")


def fill_plausibly(evaluation: Evaluation, given: Given, outputs: object, seed: Seed) -> object:
    """As `Evaluation.fill`. Indices and conditions come from running it on random stand-ins."""
    name = evaluation.op._opname
    results = tensors_in(outputs)
    reads_only_sizes = name.endswith("_like") or name.startswith("new_")
    if reads_only_sizes and not any(map(values.is_unset, results)):
        return evaluation.fill(given, outputs, seed)
    notices.note_skipped()
    checks.excuse_head_and_loss()

    if _can_steer(evaluation, outputs):
        notices.note_steering(name)
        operands = tensors_in(list(given.values()))
        if evaluation.is_sized_by_data or values.can_stand_in_for(operands):
            with values.computing():
                stand_ins = tree_map_only(Tensor, lambda x: _stand_in(x, name), given)
                return evaluation.fill(stand_ins, outputs, seed)

    small_results = [host_view(result) for result in results if not values.is_unset(result)]
    for view in small_results:
        # This leaves out a dropout mask, which is read only with the unset tensor that it masks.
        if view.is_floating_point() or values.can_steer(view):
            graphs.submit(functools.partial(values.make_up, view.detach()))
    return outputs


def _can_steer(evaluation: Evaluation, outputs: object) -> bool:
    """Whether it gives sizes, or is one of torch's own operators that gives indices or bools."""
    if evaluation.is_sized_by_data:
        return True
    if evaluation.reference is not None or evaluation.op.namespace != "aten":
        return False
    return isinstance(outputs, bool) or any(map(values.can_steer, tensors_in(outputs)))


def _stand_in(tensor: Tensor, operator: str) -> Tensor:
    if not values.is_unset(tensor):
        return tensor
    with plain_cpu():
        random = values.noise(tensor.numel(), signed=operator in _ORDERINGS)
        return random.view(tensor.shape).to(tensor.dtype)
