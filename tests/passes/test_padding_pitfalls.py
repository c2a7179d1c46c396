"""Programs in which skipping rows is easy to get wrong. Each must give what eager gives.

Each takes a padded batch's hidden states, the head's weight, the labels, and the mask of tokens.
"""

import padding_cases as cases
import pytest
import torch
import torch.nn.functional as F
from padding_cases import batch_of, causal
from support import assert_same, compiled, leaf, observe, reporting
from torch.utils.checkpoint import checkpoint

slow = pytest.mark.slow


def arguments():
    tokens, real = batch_of((7, 2, 4))
    labels = tokens.masked_fill(real == 0, -100)
    return leaf(3, 7, 8), leaf(cases.CLASSES, 8), labels, real


def skips_rows(program):
    """Requires eager's results, and gives whether any rows were skipped."""
    given = arguments()
    torch.manual_seed(1)
    want = observe(program, given)
    torch.manual_seed(1)
    with reporting() as report:
        got = observe(compiled(program, fullgraph=True), given)
    assert_same(got, want)
    return any("were skipped" in note for note in cases.padding_notes(report()))


def attended(hidden, mask, **settings):
    heads = hidden.unflatten(-1, (2, 4)).transpose(1, 2)
    result = F.scaled_dot_product_attention(heads, heads.cos(), heads.sin(), mask, **settings)
    return result.transpose(1, 2).flatten(2)


def loss_of(hidden, weight, labels, reduction="mean"):
    logits = F.linear(hidden, weight)
    return F.cross_entropy(logits.transpose(1, 2), labels, reduction=reduction)


# Losses for each token


@pytest.mark.parametrize("has_checkpoint", [False, pytest.param(True, marks=slow)])
def test_a_write_to_the_losses_of_tokens_is_seen(has_checkpoint):
    def program(hidden, weight, labels, real):
        if has_checkpoint:
            losses = checkpoint(loss_of, hidden, weight, labels, "none", use_reentrant=False)
        else:
            losses = loss_of(hidden, weight, labels, "none")
        losses[:, 0] = 0
        return (losses * 2 * real).sum()

    assert skips_rows(program)


@slow
def test_the_losses_of_tokens_meet_another_window():
    def program(hidden, weight, labels, real):
        losses = loss_of(hidden[:, :-1], weight, labels[:, 1:], "none")
        return (hidden[:, 1:].sum(-1) * losses * real[:, 1:]).sum()

    assert skips_rows(program)


# Masks


def test_masks_that_are_made_alike_differ_after_a_write():
    def program(hidden, weight, labels, real):
        keys = real.clone()
        hidden = attended(hidden, causal(keys))
        keys[:, 1] = 0
        return loss_of(attended(hidden, causal(keys)), weight, labels)

    assert skips_rows(program)


@slow
def test_a_mask_is_read_after_a_cast_that_wraps_around():
    def program(hidden, weight, labels, real):
        is_padding = (real * 255 + 1).to(torch.uint8).to(torch.bool)
        return F.linear(hidden, weight).logsumexp(-1).masked_fill(is_padding, 0).sum()

    assert skips_rows(program)


@slow
def test_a_mask_is_passed_by_keyword():
    def program(hidden, weight, labels, real):
        return (F.linear(hidden, weight).logsumexp(-1) * torch.clone(input=real)).sum()

    assert skips_rows(program)


# Regions without gradients


def clamped(x):
    return x.clamp_(-1, 1)


@pytest.mark.parametrize(
    ("region", "change"),
    [
        (torch.no_grad, clamped),
        pytest.param(torch.no_grad, torch.Tensor.float, marks=slow),
        pytest.param(torch.inference_mode, clamped, marks=slow),
    ],
)
def test_a_tensor_that_passes_through_a_region_keeps_its_gradient(region, change):
    def program(hidden, weight, labels, real):
        hidden = hidden * 2
        with region():
            hidden = change(hidden)
        return loss_of(attended(hidden, causal(real)), weight, labels)

    assert skips_rows(program)


@slow
@pytest.mark.parametrize("region", [torch.no_grad, torch.inference_mode])
def test_rows_are_gathered_again_after_a_region(region):
    def program(hidden, weight, labels, real):
        with region():
            reference = loss_of(hidden, weight * 2, labels)
        return loss_of(hidden, weight, labels) - reference

    assert skips_rows(program)


@slow
def test_a_checkpoint_turns_gradients_on_again():
    def program(hidden, weight, labels, real):
        def body(hidden):
            with torch.enable_grad():
                return attended(hidden, causal(real))

        with torch.no_grad():
            hidden = checkpoint(body, hidden, use_reentrant=False)
        return loss_of(hidden, weight, labels)

    assert skips_rows(program)


@slow
def test_a_gradient_that_is_taken_inside_the_graph():
    def program(hidden, weight, labels, real):
        return torch.func.grad(lambda x: loss_of(x, weight.detach(), labels))(hidden.detach())

    skips_rows(program)


# Operators


@torch.library.custom_op("padding_tests::gelu", mutates_args=())
def centred(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(1, keepdim=True)


centred.register_fake(torch.empty_like)


def test_a_users_operator_may_mix_rows_whatever_its_name():
    def program(hidden, weight, labels, real):
        return loss_of(centred(attended(hidden.detach(), causal(real))), weight, labels)

    assert skips_rows(program)


@slow
def test_rows_that_are_also_the_weight():
    def program(hidden, weight, labels, real):
        rows = attended(hidden, causal(real)).flatten(0, 1)
        return (F.linear(rows, weight=rows).sum(-1) * real.flatten()).sum()

    skips_rows(program)


@slow
def test_rows_that_are_also_the_index():
    def program(hidden, weight, labels, real):
        signs = (attended(hidden, causal(real)) > 0).long()
        return signs[:, 0, signs]

    skips_rows(program)


@slow
@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_a_scale_that_is_not_positive(scale):
    def program(hidden, weight, labels, real):
        return loss_of(attended(hidden, causal(real), scale=scale), weight, labels)

    assert skips_rows(program)


# Memory


@slow
def test_an_expanded_tensor_has_eagers_dropout_and_layout():
    def program(hidden, weight, labels, real):
        twice = attended(hidden, causal(real))[:, :, None].expand(-1, -1, 2, -1)
        masked = (twice * real[..., None, None]).view(3, 7, 16)
        return loss_of(F.dropout(twice, 0.5).sum(2), weight, labels), masked

    assert skips_rows(program)


@slow
def test_an_operand_whose_shape_is_changed_later():
    def program(hidden, weight, labels, real):
        steps = torch.linspace(0, 1, 7)[:, None].clone()
        loss = loss_of(attended(hidden, causal(real)) + steps, weight, labels)
        return loss, steps.squeeze_(-1)

    assert skips_rows(program)


@slow
def test_a_checkpoint_changes_one_argument_through_another():
    @torch.no_grad()
    def program(hidden, weight, labels, real):
        def body(hidden, flat):
            flat.clamp_(-1, 1)
            return loss_of(attended(hidden, causal(real)), weight, labels)

        hidden = hidden * 2
        return checkpoint(body, hidden, hidden.view(-1), use_reentrant=False)

    assert skips_rows(program)


@slow
def test_a_returned_view_of_an_input_stays_one():
    def program(hidden, weight, labels, real):
        heads = hidden.view(3, 7, 2, 4)
        return loss_of(attended(heads.flatten(2), causal(real)), weight, labels), heads[:, 0]

    hidden, *others = arguments()
    _, first = compiled(program)(hidden.detach(), *others)
    assert first.data_ptr() == hidden.data_ptr()


@slow
def test_with_the_option_a_result_that_has_the_batchs_shape_by_chance_stays_whole():
    def program(hidden, real, patches):
        return attended(hidden, causal(real)), patches * 2

    hidden, _, _, real = arguments()
    patches = leaf(*hidden.shape)
    with reporting() as report:
        _, doubled = compiled(program, skip_padding=True)(hidden, real, patches)
    assert doubled.equal(patches * 2)
    assert "were skipped" in cases.padding_notes(report())[0]
