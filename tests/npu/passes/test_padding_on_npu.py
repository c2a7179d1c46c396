"""Live rows get the variable-length operator, and the arithmetic shrinks with them."""

import copy

import padding_cases as cases
import pytest
import torch
import torch.nn.functional as F
from attention_support import fused_calls
from device_support import simulated_only
from padding_cases import Model, batch_of, check_padding
from recipe_support import language_model, one_step, padded_batch, with_checkpointing, with_lora
from support import assert_same, compiled, reporting

import torch_ascend_backend as ascend
from torch_ascend_backend.simulator import record_launches

pytestmark = [simulated_only, pytest.mark.filterwarnings("ignore::FutureWarning")]
slow = pytest.mark.slow
LENGTHS = (12, 3, 7)
QUICK = {"tune": False}


def on_npu(side="right", lengths=LENGTHS):
    return batch_of(lengths, side=side, device="npu")


def test_live_rows_are_attended_to_as_sequences():
    batches = on_npu("left"), on_npu("holes"), on_npu(lengths=(12, 12, 12)), on_npu()
    with fused_calls() as calls:
        notes = check_padding(cases.policy, Model(layers=1).npu(), *batches, tol=1e-4, **QUICK)
    assert "47% of this batch's rows were skipped" in notes
    assert calls[-1].input_layout == "TND" and calls[-1].key.shape == (19, 2, 8)
    assert list(calls[-1].actual_seq_qlen) == [11, 13, 19]


@slow
@pytest.mark.parametrize("masking", [cases.prefix, cases.window, cases.both_ways, None])
def test_any_mask_with_checkpoints_and_dropout(masking):
    model = Model(masking, checkpoints=True, dropout=0.25).npu()
    batches = on_npu(), on_npu("left"), on_npu("holes")
    notes = check_padding(cases.shifted_labels, model, *batches, tol=1e-4, **QUICK)
    assert any(note.startswith("all row-wise") for note in notes)


@slow
def test_a_batch_with_no_padding_costs_no_more_arithmetic():
    def flops(lengths, **options):
        model = Model(layers=1).npu()
        run = compiled(cases.loss_and_logits, **QUICK, **options)
        cases.step(run, model, on_npu(lengths=lengths))
        with record_launches() as launches:
            cases.step(run, model, on_npu(lengths=lengths))
        return launches.flops

    as_written = flops((12, 12, 12))
    assert flops((12, 12, 12), skip_padding=True) <= as_written
    assert flops((12, 3, 3), skip_padding=True) <= as_written / 2


@slow
@pytest.mark.parametrize("attention", ["sdpa", "flash_attention_2"])
@pytest.mark.parametrize("way", ["line", "optimize"])
def test_a_transformers_model_with_the_option(way, attention):
    base = language_model(dtype=torch.bfloat16, num_hidden_layers=2, use_cache=False)
    eager = with_checkpointing(with_lora(base)).npu()
    base.set_attn_implementation(attention)
    model = copy.deepcopy(eager)
    options = {"skip_padding": True, "strict": True, **QUICK}
    if way == "line":
        model.compile(backend="ascend", options=options)
    else:
        ascend.optimize(model, options)
    for side in ("right", "left", "right"):
        batch = padded_batch(10, side, device="npu")
        want = one_step(eager, batch)
        with fused_calls() as calls:
            got = one_step(model, batch)
        assert_same(got, want, tol=5e-2)
    assert {call.query.size(0) for call in calls} == {23}


@torch.no_grad()
def test_a_users_own_capture_serves_other_labels():
    def loss(hidden, weight, labels):
        return torch.nn.functional.cross_entropy(hidden @ weight, labels)

    hidden = torch.randn(8, 16).npu()
    weight = torch.randn(16, 512).npu()
    labels = torch.tensor([1, 2, 3, 4, -100, -100, -100, -100]).npu()
    run = compiled(loss, verify="off", **QUICK)
    with reporting() as report:
        run(hidden, weight, labels)
    assert "50% of this batch's rows were skipped" in cases.padding_notes(report())
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = run(hidden, weight, labels)
    labels.copy_(labels.flip(0))
    graph.replay()
    torch.testing.assert_close(result.cpu(), loss(hidden, weight, labels).cpu())


def test_labels_that_are_changed_on_the_device_stay_as_they_were_on_the_host():
    def loss(hidden, weight, labels):
        labels = labels.to(hidden.device)
        labels -= 1
        return F.cross_entropy(F.linear(hidden, weight), labels, ignore_index=-1)

    hidden = torch.randn(24, 16).npu()
    weight = torch.randn(600, 16).npu()
    labels = torch.arange(24).masked_fill(torch.arange(24) % 3 > 0, 0)
    given = labels.clone()
    with reporting() as report:
        got = compiled(loss, **QUICK)(hidden, weight, given)
    assert given.equal(labels)
    torch.testing.assert_close(got.cpu(), loss(hidden, weight, labels).cpu())
    assert "the head runs on the rows that the loss needs" in cases.padding_notes(report())


@slow
def test_a_dense_copy_of_strided_labels_is_a_copy_on_the_host_too():
    def loss(hidden, weight, labels):
        later = labels.contiguous()
        later[:12] = -100
        logits = F.linear(hidden, weight)
        return F.cross_entropy(logits, later) + F.cross_entropy(logits, labels)

    labels = torch.arange(48).masked_fill(torch.arange(48) % 3 > 0, -100).npu()[::2]
    given = torch.randn(24, 16).npu(), torch.randn(600, 16).npu(), labels
    with reporting() as report:
        got = compiled(loss, **QUICK)(*given)
    torch.testing.assert_close(got.cpu(), loss(*given).cpu())
    assert "the head runs on the rows that the loss needs" in cases.padding_notes(report())
