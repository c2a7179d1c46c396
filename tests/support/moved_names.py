"""Trains a small model as if torch had moved one private name, for each name that is given.

Each trial is a forked process, so that torch is imported once and the backend afresh. The name is
hidden from the backend alone, since torch itself would know where it had moved to.
"""

import copy
import importlib
import json
import os
import pkgutil
import sys
import traceback
import warnings

import torch
from torch import nn


def hide(hidden):
    def resolve_name(name, real=pkgutil.resolve_name):
        if name == hidden:
            raise AttributeError(name)
        return real(name)

    pkgutil.resolve_name = resolve_name


def ask_for_every_name():
    private = importlib.import_module("torch_ascend_backend._torch_private")
    for module in pkgutil.iter_modules(private.__path__, f"{private.__name__}."):
        importlib.import_module(module.name)


def train():
    """Gives the number of kernels."""
    import torch_ascend_backend as ascend

    ask_for_every_name()
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.ELU())
    twin = copy.deepcopy(model)
    x = torch.randn(3, 4)
    step = torch.compile(model, backend="ascend")
    for module in (step, twin):
        module(x).sum().backward()
        torch.optim.SGD(module.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    return len(ascend.explain(step, x).kernels)


def trial(name):
    hide(name)
    outcome = {"name": name, "kernels": None, "error": None}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            outcome["kernels"] = train()
        except Exception:
            outcome["error"] = traceback.format_exc()[-1500:]
    messages = (str(warning.message) for warning in caught)
    outcome["warnings"] = [message for message in messages if "ascend backend" in message]
    print(json.dumps(outcome), flush=True)


if __name__ == "__main__":
    importlib.import_module("torch._inductor.compile_fx")  # Or each trial would import it.
    for name in sys.argv[1:]:
        if os.fork() == 0:
            trial(name)
            os._exit(0)
        os.wait()
