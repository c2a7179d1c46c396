"""A head and its loss are computed in slices of the classes, and save no scores of their own."""

import head_cases as cases
import pytest
import torch
import torch.nn.functional as F
from head_cases import CLASSES, assert_agrees, check_head, head_inputs, products, results_of
from support import check, compiled, leaf
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from training_support import graph_count

from torch_ascend_backend.fx_passes.head import slicing
from torch_ascend_backend.fx_passes.joint import head_and_loss

QUICK = (cases.capped_with_logits, cases.entropy_from_softmax)
ENOUGH_TO_SLICE = 8200  # Classes, when the number of rows is dynamic.


def every_case(dtype):
    for fn in cases.PRODUCTS:
        is_quick = fn in QUICK if dtype == torch.float32 else fn is cases.dpo
        marks = [] if is_quick else [pytest.mark.slow]
        yield pytest.param(fn, dtype, marks=marks, id=f"{fn.__name__}-{dtype}")


def passes_of(report):
    return {own.pass_name for own in report.rewrites} & {"head_and_loss", "head_slices"}


@pytest.mark.parametrize(("fn", "dtype"), [*every_case(torch.float32), *every_case(torch.bfloat16)])
def test_each_spelling_agrees_with_eager_and_is_sliced(fn, dtype):
    report = check_head(fn, head_inputs(dtype), verify="first")
    assert cases.was_checked_on_a_sample(report)
    assert products(report) == cases.expected_products(fn)
    assert not [op for op in report.eager_ops if "softmax" in op.op or "scatter" in op.op]


def test_with_no_gradient_the_forward_is_sliced():
    report = check_head(cases.grpo, [x.detach() for x in head_inputs()])
    assert products(report) == cases.SLICES


class Widest(TorchDispatchMode):
    """The most classes in any tensor of `rows` rows that an operator gives."""

    def __init__(self, rows):
        super().__init__()
        self.rows, self.classes = rows, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.dim() > 1 and x.shape[:-1].numel() == self.rows:
                self.classes = max(self.classes, x.shape[-1])
        return result


def saved_by(step, inputs, rows=10):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        outputs = step(*inputs)
    return outputs, [x for x in saved if x.numel() == rows * CLASSES]


def test_logits_that_nothing_else_reads_are_neither_saved_nor_made_whole():
    with cases.slicing_everything():
        # The last of each sequence's five rows has no label, and is skipped.
        loss, saved = saved_by(compiled(cases.causal), head_inputs(), rows=8)
        with Widest(rows=8) as widest:
            loss.backward()
    assert saved == []
    assert widest.classes == 256


def test_returned_logits_are_saved_once_and_may_have_a_gradient():
    inputs, fn = head_inputs(torch.bfloat16), cases.causal_with_logits
    with cases.slicing_everything():
        step = compiled(fn)
        (_, logits), (saved,) = saved_by(step, inputs)
        assert saved.dtype == logits.dtype
        for roots in (slice(1), slice(1, 2), slice(2)):
            assert_agrees(step, fn, inputs, roots)


def test_very_large_returned_logits_are_computed_again(monkeypatch):
    monkeypatch.setattr(head_and_loss, "_MOST_COPIED", 0)
    inputs, fn = head_inputs(), cases.causal_with_logits
    with cases.slicing_everything():
        step = compiled(fn)
        assert saved_by(step, inputs)[1] == []
        assert products(assert_agrees(step, fn, inputs, slice(1))) == 1 + 3 * cases.SLICES


@pytest.mark.parametrize("classes", [600, 151_936, 261_120, 261_121, 262_144, 2**21])
@pytest.mark.parametrize("size", [2**25, 2**40])
def test_slices_cover_the_classes_and_fit_canns_matmul(classes, size):
    slices = slicing.slices_of(classes, size)
    ends = [part.start + part.width for part in slices]
    assert [part.start for part in slices] == [0, *ends[:-1]]
    assert ends[-1] == classes
    assert max(part.width for part in slices) <= 65_280


def test_small_scores_are_saved_instead_of_computed_again():
    report = check_head(cases.causal, head_inputs(), sliced=False)
    assert (products(report), passes_of(report)) == (3, {"head_and_loss"})


@pytest.mark.parametrize(
    "fn", [cases.grpo, pytest.param(cases.causal_with_logits, marks=pytest.mark.slow)]
)
def test_lengths_share_one_graph(fn):
    step, before = compiled(fn, dynamic=None), graph_count()
    for length in (5, 7, 3, 64):
        report = assert_agrees(step, fn, head_inputs(length=length, classes=ENOUGH_TO_SLICE))
        assert ("head_slices" in passes_of(report)) == (length != 5)
    assert graph_count() - before == 2


def test_far_larger_scores_lose_no_precision():
    def fn(h, w, b, labels):
        return F.cross_entropy(F.linear(h, w, b + 3000).flatten(0, 1), labels.flatten())

    check_head(fn, head_inputs())


def test_bad_labels_raise_and_ignored_ones_give_what_eager_gives():
    *weights, labels = head_inputs()
    with cases.slicing_everything():
        step = compiled(cases.causal)
        assert_agrees(step, cases.causal, [*weights, torch.full_like(labels, -100)])
        for bad in (CLASSES, -1, 2**32):
            with pytest.raises(IndexError, match="out of bounds"):
                step(*weights, torch.full_like(labels, bad))


def test_an_input_that_changes_afterwards_is_not_read_again():
    def fn(h, w, prior, scores, labels):
        first = F.cross_entropy(F.linear(h, w) + prior, labels)
        second = F.cross_entropy(scores, labels)
        prior.mul_(-3)
        scores.mul_(-3)
        return first + second

    def gradients(step):
        torch.manual_seed(0)
        h, w, scores = leaf(4, 8), leaf(CLASSES, 8), leaf(4, CLASSES)
        loss = step(h, w, torch.randn(CLASSES), scores * 1, torch.arange(4))
        return torch.autograd.grad(loss, [h, w, scores])

    with cases.slicing_everything():
        torch.testing.assert_close(gradients(compiled(fn)), gradients(fn))


def attention(h, w, b, labels):
    return F.linear(h, w).softmax(-1) @ w


def returned_probabilities(h, w, b, labels):
    logs = F.linear(h, w).log_softmax(-1)
    return logs.gather(-1, labels[..., None]), logs


def several_labels(h, w, b, labels):
    return F.linear(h, w).log_softmax(-1).gather(-1, torch.stack([labels, labels // 2], -1))


def over_the_rows(h, w, b, labels):
    return F.linear(h, w).log_softmax(1).gather(-1, labels[..., None])


@pytest.mark.parametrize("fn", [attention, returned_probabilities, several_labels, over_the_rows])
def test_near_misses_are_left_alone(fn):
    assert passes_of(check_head(fn, head_inputs())) == set()


@pytest.mark.slow
def test_float64_few_classes_and_disabling_leave_it_alone():
    def fn(h, w, b, labels):
        return F.cross_entropy(F.linear(h, w).flatten(0, 1), labels.flatten())

    assert not passes_of(check_head(fn, head_inputs(torch.float64)))
    assert not passes_of(check_head(fn, head_inputs(classes=100)))
    assert not passes_of(check_head(fn, head_inputs(), disable=["head_and_loss"]))


def test_layers_as_wide_as_the_classes_are_not_computed_again():
    def fn(x, w, labels):
        for _ in range(2):
            x = x + (x @ w).tanh()
        return F.cross_entropy(x, labels)

    with cases.slicing_everything():
        weight = (leaf(512, 512) / 20).detach().requires_grad_()
        report = check(fn, leaf(3, 512), weight, torch.arange(3), eager=None)
    assert products(report) == 6


FAMILIES = {
    "gemma2": {"head_dim": 8},  # Soft-capping, and tied weights.
    "granite": {"logits_scaling": 4.0},
    "phi": {},  # A bias.
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": CLASSES}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    tokens = torch.randint(CLASSES, (2, 6))

    def fn(*weights):
        given = dict(zip(dict(model.named_parameters()), weights))
        arguments = {"labels": tokens, "num_items_in_batch": torch.tensor(7)}
        output = torch.func.functional_call(model, given, (tokens,), arguments)
        return output.loss, output.logits

    inputs = list(model.parameters())
    with cases.slicing_everything():
        step = compiled(fn)
        assert len(passes_of(assert_agrees(step, fn, inputs, slice(1)))) == 2
        assert results_of(step, inputs)["gradient 0"].any()
