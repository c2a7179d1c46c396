"""Each family of `transformers` trains under `optimize` as it does in eager.

`make test-families` sets FAMILIES_PAGE, and each family then writes its row of that page's table.
"""

import os
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import peft
import pytest
import torch
from families import FAMILIES, LENGTHS, build
from fuzz_training import unoptimised_c
from torch._dynamo.utils import counters

import torch_ascend_backend as ascend
from torch_ascend_backend._common import notices
from torch_ascend_backend.simulator import record_launches
from torch_ascend_backend.simulator.session import is_simulated

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not is_simulated(), reason="the simulator counts the launches"),
]

# Verification would put eager's result in the place of a wrong one, and tuning only takes time.
OPTIONS = {"verify": "off", "tune": False, "strict": True}

PLAIN_WORDS = {
    "Skip calling `torch.compiler.disable()`d function": "The vision tower's attention",
    "setattr() on Tensor.requires_grad": "An assignment to `requires_grad`, which breaks the graph",
}


class Step(NamedTuple):
    loss: torch.Tensor
    gradients: dict[str, torch.Tensor]
    launches: int
    graphs: int


def train(name, is_optimized):
    torch.manual_seed(0)
    model = build(name)
    model.gradient_checkpointing_enable()
    # Both matrices are random, or half of the first gradients would be zero.
    adapter = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, adapter).npu().train()
    if is_optimized:
        ascend.optimize(model, OPTIONS)
    trained = {key: x for key, x in model.named_parameters() if x.requires_grad}
    optimizer = torch.optim.SGD(trained.values(), lr=0.01)
    steps = []
    for step in range(len(LENGTHS)):
        torch.manual_seed(step)
        batch = {key: x.npu() for key, x in FAMILIES[name].batch(step).items()}
        with record_launches() as launches:
            loss = model(**batch).loss
            loss.backward()
        gradients = {key: x.grad.cpu() for key, x in trained.items() if x.grad is not None}
        graphs = counters["stats"]["unique_graphs"]
        steps.append(Step(loss.detach().cpu(), gradients, len(launches), graphs))
        optimizer.step()
        optimizer.zero_grad()
    return steps


def assert_same_results(got, want):
    torch.testing.assert_close(got.loss, want.loss, rtol=1e-5, atol=1e-5)
    assert got.gradients.keys() == want.gradients.keys()
    largest = max(x.abs().max().item() for x in want.gradients.values())
    assert largest > 0
    for key, gradient in want.gradients.items():
        # Some are only rounding, such as that of a shift which softmax ignores.
        tolerance = 1e-3 * gradient.abs().max().item() + 1e-6 * largest
        error = (got.gradients[key] - gradient).abs().max().item()
        assert error <= tolerance, key


def left_in_eager(caught):
    """The first sentence of each graph break, and of each of the backend's warnings."""
    warned = [str(x.message) for x in caught if str(x.message).startswith("ascend backend")]
    reasons = [*counters["graph_break"], *counters["unimplemented"], *warned]
    sentences = {re.split(r"\n|\. ", reason.strip())[0] for reason in reasons}
    return sorted(PLAIN_WORDS.get(sentence, sentence) for sentence in sentences)


def write_row(page, name, cells):
    """The table ends the page, and has its rows in the order of FAMILIES."""
    text, rule, table = page.read_text().rpartition("---|\n")
    rows = {line.split("`")[1]: line for line in table.splitlines()}
    rows[name] = f"| `{name}` | {' | '.join(cells)} |"
    page.write_text(text + rule + "".join(f"{rows[x]}\n" for x in FAMILIES if x in rows))


@pytest.mark.parametrize("name", FAMILIES)
def test_family_trains_as_in_eager(name, monkeypatch):
    monkeypatch.setattr(notices, "_given", set())  # An earlier family may have had the warning.
    counters.clear()
    eager = train(name, is_optimized=False)
    with unoptimised_c(), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "ascend backend")
        ours = train(name, is_optimized=True)

    for got, want in zip(ours, eager):
        assert_same_results(got, want)

    graphs = [step.graphs for step in ours]
    cells = [
        f"{ours[-1].launches} of {eager[-1].launches}",
        f"{ours[-1].launches / eager[-1].launches:.0%}",
        ", ".join(map(str, graphs)),
        "; ".join(left_in_eager(caught)) or "Nothing more",
    ]
    if page := os.environ.get("FAMILIES_PAGE"):
        write_row(Path(page), name, cells)
    assert not [x.message for x in caught if "This is a bug in the backend" in str(x.message)]
    assert 0 < graphs[1] == graphs[-1], cells
    assert ours[-1].launches < eager[-1].launches, cells
