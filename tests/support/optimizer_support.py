"""One training script for optimizers, run compiled and in eager, on any device."""

import warnings

import torch
from agreement import differences
from support import compiled, reporting

# An older Dynamo cuts its graph at the wrapper that a scheduler puts around `step`.
TRACES_SCHEDULED_STEPS = torch.__version__ >= "2.13"
SHAPES = ((16, 8), (8,), (3, 3001), (), (2, 0), (5, 2, 3))


def update(
    make, wrap, device="cpu", types=(torch.float32,), schedule=None, frozen=(), steps=3, copies=2
):
    """All that clipping and `steps` steps leave behind, by name, and a report on the last step."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    values = [torch.randn(shape).bfloat16() for shape in SHAPES * copies]
    weights = [x.to(device, types[n % len(types)]).requires_grad_() for n, x in enumerate(values)]
    optimizer = make(weights)
    scheduler = (schedule or torch.optim.lr_scheduler.LinearLR)(optimizer)

    def step():
        norm = torch.nn.utils.clip_grad_norm_(weights, 100.0)
        optimizer.step()
        return norm

    run = wrap(step)
    for number in range(steps):
        for position, weight in enumerate(weights):
            grad = (torch.randn(weight.shape) * (number + 0.5)).bfloat16().to(weight)
            weight.grad = None if (number, position) in frozen else grad
        with reporting() as report:
            norm = run()
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # The scheduler must know that a step was taken.
            scheduler.step()
    saved = optimizer.state_dict()
    found = {"norm": norm, "groups": repr(saved["param_groups"])}
    for position, weight in enumerate(weights):
        state = {"weight": weight.detach(), "grad": weight.grad, **saved["state"].get(position, {})}
        found |= {f"{name} {position}": x for name, x in state.items()}
    found["devices"] = [x.device for x in found.values() if torch.is_tensor(x)]
    return found, report()


def check_update(make, graphs=1, options=None, **settings):
    """Require eager's weights, gradients and `state_dict`; return the report on one step."""
    got, report = update(make, lambda step: compiled(step, **options or {}), **settings)
    made = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    want, _ = update(make, lambda step: step, **settings)
    if graphs is None:  # Where it traces torch's own step, Dynamo moves the count of steps.
        del got["devices"], want["devices"]
    types = settings.get("types", [torch.float32])

    def precise():
        return update(make, lambda step: step, **settings | {"types": [torch.float32]})[0]

    coarsest = max(types, key=lambda dtype: torch.finfo(dtype).eps)
    wrong = differences(got, want, precise if len(types) > 1 else None, coarsest)
    assert not wrong, wrong
    assert graphs is None or graphs <= made <= graphs + (not TRACES_SCHEDULED_STEPS)
    return report


def tables_in(report):
    return [kernel.ops for kernel in report.kernels if "_each_" in kernel.name]
