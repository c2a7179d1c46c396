"""Padding is skipped wherever that is exact, and with `skip_padding` where results may be zeros."""

import padding_cases as cases
import pytest
import torch
import torch.nn.functional as F
from padding_cases import Model, batch_of, check_padding
from support import check, compiled, leaf, reporting
from training_support import graph_count

PACKED = "all row-wise work and 2 attention(s) run on the live rows alone"
HEAD_ONLY = "the head runs on the rows that the loss needs"
LENGTHS = (12, 3, 7)
slow = pytest.mark.slow


def skipped(share):
    return f"{share}% of this batch's rows were skipped"


def is_real(batch):
    return batch[1].bool()


def every_kind_of_batch():
    """Of one shape, so that one graph serves them."""
    sides = [batch_of(LENGTHS, side=side) for side in ("left", "holes")]
    return [*sides, batch_of((12, 12, 12)), batch_of((2, 1, 1), 12), batch_of(LENGTHS)]


@pytest.mark.parametrize(
    ("loss", "share"),
    [
        pytest.param(cases.shifted_labels, 47, marks=slow),
        (cases.shifted_logits, 47),
        pytest.param(cases.token_losses, 47, marks=slow),
        (cases.policy, 47),
        pytest.param(cases.mean_pooled, 39, marks=slow),
        pytest.param(cases.last_token, 39, marks=slow),
        (cases.logarithm_then_mask, 39),
    ],
)
def test_a_loss_that_needs_no_padding_gets_none(loss, share):
    batches = every_kind_of_batch()
    if loss is cases.shifted_logits:
        batches.pop(3)  # It has no label, and so a loss of NaN.
    assert check_padding(loss, Model(), *batches) == [skipped(share), PACKED]


@pytest.mark.parametrize(
    "masking",
    [cases.prefix, *(pytest.param(x, marks=slow) for x in (cases.window, cases.both_ways, None))],
)
def test_any_mask_is_served(masking):
    batches = every_kind_of_batch()[::-1]
    assert PACKED in check_padding(cases.shifted_labels, Model(masking), *batches)


def test_one_graph_serves_every_shape_and_a_seed_gives_eagers_dropout():
    model = Model(checkpoints=True, dropout=0.25)
    batches = [batch_of(LENGTHS), batch_of((5, 9)), batch_of((20, 4, 4, 11)), batch_of((6, 2))]
    before = graph_count()
    assert PACKED in check_padding(cases.policy, model, *batches)
    assert graph_count() - before == 2


@slow
def test_a_batch_of_one_sequence():
    batches = batch_of((5,), 12), batch_of((5,), 12, "left"), batch_of((9,), 14)
    assert PACKED in check_padding(cases.policy, Model(), *batches)


@slow
def test_attention_with_dropout_keeps_its_padded_batch():
    notes = check_padding(cases.policy, Model(attention_dropout=0.25), batch_of(LENGTHS))
    assert f"{PACKED}, but 2 of those on the padded batch" in notes


def test_the_matmuls_shrink_with_the_rows():
    run = compiled(cases.shifted_labels)
    model = Model(layers=1)
    run(model, *batch_of(LENGTHS))
    with torch.profiler.profile(record_shapes=True) as profile:
        run(model, *batch_of(LENGTHS))
    products = [x for x in profile.events() if x.name in ("aten::addmm", "aten::mm")]
    assert {x.input_shapes[x.name == "aten::addmm"][0] for x in products} == {19}


def test_returned_logits_are_computed_whole_and_explain_names_the_option():
    (note,) = check_padding(cases.loss_and_logits, Model(), batch_of(LENGTHS))
    assert note.startswith("not skipped, since the graph returns") and "skip_padding" in note


def test_with_the_option_only_padded_results_differ():
    batches = every_kind_of_batch()
    notes = check_padding(
        cases.loss_and_logits, Model(), *batches, where=is_real, skip_padding=True
    )
    assert notes == [skipped(39), PACKED]


@slow
def test_with_the_option_a_padded_position_that_has_a_label_is_computed():
    def labels_everywhere(model, tokens, real):
        logits = model(tokens, real)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()), logits

    batches = batch_of(LENGTHS, side="left"), batch_of(LENGTHS)
    notes = check_padding(labels_everywhere, Model(), *batches, where=is_real, skip_padding=True)
    assert PACKED in notes


@slow
def test_with_the_option_a_loss_outside_the_graph_can_predict_the_first_real_token():
    model = Model()
    run = compiled(model, skip_padding=True)
    batch = batch_of(LENGTHS, side="left")
    want = cases.step(cases.shifted_labels, model, batch)
    with reporting() as report:
        got = cases.step(lambda _, *batch: cases.shifted_labels(run, *batch), model, batch)
    cases.assert_same(got, want)
    assert skipped(33) in cases.padding_notes(report())


def test_with_the_option_a_graph_that_is_cut_hands_on_every_row():
    def cut(model, tokens, real):
        hidden = model.hidden(tokens, real)
        torch._dynamo.graph_break()
        return hidden.mean(1)

    model = Model(layers=1)
    batch = batch_of(LENGTHS)
    with reporting() as report:
        got = cases.step(compiled(cut, skip_padding=True), model, batch)
    cases.assert_same(got, cases.step(cut, model, batch))
    assert "only a part of the compiled function" in cases.padding_notes(report())[0]


MIXERS = {
    "flip": lambda x: x + x.flip(1),
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "softmax": lambda x: x * x.softmax(0),
    "cumsum": lambda x: x.cumsum(1),
    "view": lambda x: x.reshape(x.size(0), -1, x.size(1)).transpose(1, 2),
    "shift": lambda x: F.pad(x[:, 1:], (0, 0, 0, 1)),
    "first sequence": lambda x: x + x[:1],
}


@pytest.mark.parametrize(
    "name", ["mean", *(pytest.param(x, marks=slow) for x in MIXERS if x != "mean")]
)
def test_a_layer_that_mixes_rows_leaves_only_the_head_packed(name):
    notes = check_padding(cases.shifted_labels, Model(mixes=MIXERS[name]), batch_of(LENGTHS))
    assert notes[0] == skipped(47) and notes[2] == HEAD_ONLY
    assert "may read padded positions" in notes[1] and "test_padding.py" in notes[1]


@slow
def test_a_hidden_state_that_is_changed_through_a_view_stays_whole():
    def changed(model, tokens, real):
        hidden = model.hidden(tokens, real) * 2
        flat = hidden.view(-1, cases.WIDTH)
        hidden[:, 0] += hidden[:, -1]
        return F.cross_entropy(model.head(flat), cases.next_labels(tokens, real).flatten())

    assert PACKED not in check_padding(changed, Model(), batch_of(LENGTHS))


def head_and_loss(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight), labels)


def test_a_head_alone_skips_the_rows_with_no_label():
    labels = torch.randint(600, (24,)).masked_fill(torch.arange(24) % 3 > 0, -100)
    report = check(head_and_loss, leaf(24, 16), leaf(600, 16), labels, eager=None)
    assert cases.padding_notes(report) == [skipped(67), HEAD_ONLY]


def test_a_head_whose_rows_all_have_labels_is_left_alone():
    report = check(
        head_and_loss, leaf(24, 16), leaf(600, 16), torch.randint(600, (24,)), eager=None
    )
    assert cases.padding_notes(report) == []


@slow
def test_with_the_option_a_result_beside_a_packed_head_keeps_its_real_rows():
    def loss_and_hidden(model, tokens, real):
        hidden = model.hidden(tokens, real)
        labels = cases.next_labels(tokens, real).flatten()
        return F.cross_entropy(model.head(hidden).flatten(0, 1), labels), hidden[:, :-1] * 2

    model = Model(mixes=MIXERS["mean"])
    notes = check_padding(
        loss_and_hidden,
        model,
        batch_of(LENGTHS),
        where=lambda x: is_real(x)[:, :-1],
        skip_padding=True,
    )
    assert HEAD_ONLY in notes


def head_with_shifted_labels(hidden, weight, labels):
    return F.cross_entropy(F.linear(hidden, weight)[:, :-1].transpose(1, 2), labels[:, 1:])


def check_head(loss):
    """`loss` takes a padded batch's hidden states, a weight and labels. Gives the pass's notes."""
    tokens, real = batch_of(LENGTHS)
    labels = tokens.masked_fill(real == 0, -100)
    report = check(loss, leaf(3, 12, 16), leaf(cases.CLASSES, 16), labels, eager=None)
    return cases.padding_notes(report)


def test_a_write_through_a_slice_reaches_the_loss():
    def loss(hidden, weight, labels):
        logits = F.linear(hidden, weight) * 2
        logits[:, :2].mul_(3)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())

    check_head(loss)


@torch.library.custom_op("padding_tests::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


@pytest.mark.parametrize("write", [lambda x: F.leaky_relu(x, 0.1, True), halve])
def test_rows_are_gathered_again_after_a_second_write(write):
    def loss(hidden, weight, labels):
        hidden = hidden.detach() * 2
        hidden.add_(1)
        before = head_with_shifted_labels(hidden, weight.detach(), labels)
        write(hidden)
        return before + head_with_shifted_labels(hidden, weight, labels)

    check_head(loss)


def test_a_copy_of_a_mask_is_read_as_it_is_after_a_write():
    def loss(hidden, weight, labels):
        weights = (labels >= 0).float()
        weights[:, -1] = 1
        return (F.linear(hidden, weight).logsumexp(-1) * weights).sum()

    assert HEAD_ONLY in check_head(loss)


@slow
def test_a_window_inside_one_that_is_needed_whole():
    def loss(model, tokens, real):
        later = model.hidden(tokens, real)[:, 1:]
        logits = model.head(later[:, :-1]).transpose(1, 2)
        return F.cross_entropy(logits, cases.next_labels(tokens, real)[:, 1:-1]) + later.mean()

    assert HEAD_ONLY in check_padding(loss, Model(layers=1), batch_of(LENGTHS))


@slow
def test_a_second_loss_inside_a_window_that_is_needed_whole():
    def loss(model, tokens, real):
        scores = model.embedding(tokens)[:, 1:].transpose(1, 2)
        labels = (tokens % cases.WIDTH).masked_fill(real == 0, -100)[:, 1:]
        second = F.cross_entropy(scores, labels) + scores.mean()
        return cases.shifted_labels(model, tokens, real) + second

    assert PACKED in check_padding(loss, Model(), batch_of(LENGTHS))


@slow
def test_work_in_a_window_before_an_attention_never_meets_the_zeros_of_dead_rows():
    def loss(model, tokens, real):
        later = (model.embedding(tokens) * 2)[:, 1:]
        later = model.layers[0].out(later / later.norm(dim=-1, keepdim=True)) * real[:, 1:, None]
        angles = torch.ones(1, tokens.size(1), 8)
        hidden = model.layers[0](F.pad(later, (0, 0, 1, 0)), angles, cases.causal(real))
        labels = cases.next_labels(tokens, real).flatten()
        return F.cross_entropy(model.head(hidden).flatten(0, 1), labels)

    check_padding(loss, Model(layers=1), batch_of(LENGTHS))
