"""The parts of random language models, each in many spellings. The first of a table is plainest.

Every size is the smallest at which the large rewrites apply.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 32
HEADS = 4
HEAD_WIDTH = 16
RANK = 4
CLASSES = 512
WINDOW = 3
SCALE = HEAD_WIDTH**-0.5


def spellings(*functions):
    return {function.__name__: function for function in functions}


# Masks. Each is made from the batch, and is true where a query sees a key.


def _positions(batch):
    return torch.arange(batch["tokens"].size(1), device=batch["tokens"].device)


def triangle(batch):
    length = batch["tokens"].size(1)
    return torch.ones(length, length, dtype=torch.bool, device=batch["tokens"].device).tril()


def ranges(batch):
    return _positions(batch)[:, None] >= _positions(batch)


def one_ahead(batch):
    return _positions(batch)[:, None] + 1 >= _positions(batch)


def window(batch):
    return ranges(batch) & (_positions(batch)[:, None] - _positions(batch) < WINDOW)


def padded(batch):
    """With padding on the left, some queries see no key."""
    return ranges(batch) & batch["is_token"][:, None, None, :]


def keys_only(batch):
    return batch["is_token"][:, None, None, :].expand(-1, 1, batch["tokens"].size(1), -1)


def packed(batch):
    document = (batch["positions"] == 0).cumsum(-1)
    return ranges(batch) & (document[:, None, :, None] == document[:, None, None, :])


def prefix(batch):
    return triangle(batch) | (_positions(batch) < 2)


def padded_prefix(batch):
    return prefix(batch) & batch["is_token"][:, None, None, :]


def padded_window(batch):
    return window(batch) & batch["is_token"][:, None, None, :]


PADDED_MASKS = spellings(padded_prefix, padded_window)
MASKS = spellings(triangle, ranges, one_ahead, window, padded, keys_only, packed, prefix)


# Key heads. Each takes (batch, 2, length, width) and gives a head for each query head.


def repeated(x):
    return x.repeat_interleave(2, 1)


def expanded(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def tiled(x):
    """In another order than grouped attention has them."""
    return x.repeat(1, 2, 1, 1)


def scaled_apart(x):
    copies = x[:, :, None].expand(-1, -1, 2, -1, -1).clone()
    copies.mul_(torch.arange(1, 3, device=x.device)[:, None, None])
    return copies.flatten(1, 2)


KEY_HEADS = {"all": None} | spellings(repeated, expanded, tiled, scaled_apart)


# Attention, on (batch, heads, length, width).


def causal_flag(q, k, v, visible, batch):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def boolean_mask(q, k, v, visible, batch):
    return F.scaled_dot_product_attention(q, k, v, visible, scale=0.3)


def float_mask(q, k, v, visible, batch):
    return F.scaled_dot_product_attention(q, k, v, torch.where(visible, 0.0, -30.0).to(q.dtype))


def filled(q, k, v, visible, batch):
    scores = q @ k.mT * SCALE
    return scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) @ v


def filled_with_infinity(q, k, v, visible, batch):
    sees_itself = torch.eye(q.size(2), dtype=torch.bool, device=q.device)
    return (q * SCALE @ k.mT).masked_fill(~(visible | sees_itself), -math.inf).softmax(-1) @ v


def added(q, k, v, visible, batch):
    scores = q @ k.mT / 4 + torch.where(visible, 0.0, -1e4)
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def einsum(q, k, v, visible, batch):
    scores = torch.where(visible, torch.einsum("bhqd,bhkd->bhqk", q, k) * SCALE, -1e9)
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)


def batched_without_a_mask(q, k, v, visible, batch):
    weights = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).mul(SCALE).softmax(-1)
    return torch.bmm(weights, v.flatten(0, 1)).view(q.shape)


def changed_in_place(q, k, v, visible, batch):
    return filled(q, k, v, visible, batch).add_(q)


def capped(q, k, v, visible, batch):
    return torch.where(visible, (q @ k.mT * SCALE).tanh() * 3, -1e4).softmax(-1) @ v


def _flash(operands, mask=None, rows=None, **packing):
    """transformers' `flash_attention_2`. With one row, the batch's rows lie end to end in it."""
    from transformers.modeling_flash_attention_utils import _flash_attention_forward

    q, k, v = (x.transpose(1, 2) for x in operands)
    shape = q.shape
    q, k, v = (x.reshape(rows or shape[0], -1, *shape[2:]) for x in (q, k, v))
    settings = {"is_causal": True, "attn_implementation": "flash_attention_2", **packing}
    return (
        _flash_attention_forward(q, k, v, mask, q.size(1), **settings).view(shape).transpose(1, 2)
    )


def flash_with_padding(q, k, v, visible, batch):
    return _flash((q, k, v), batch["is_token"])


def flash_with_positions(q, k, v, visible, batch):
    return _flash((q, k, v), rows=1, position_ids=batch["positions"].view(1, -1))


def flash_with_ends(q, k, v, visible, batch):
    ends = {"cu_seq_lens_q": batch["ends"], "cu_seq_lens_k": batch["ends"]}
    return _flash((q, k, v), rows=1, **ends, max_length_q=16, max_length_k=16)


NPU_ATTENTIONS = spellings(flash_with_padding, flash_with_positions, flash_with_ends)
ATTENTIONS = {"none": None} | spellings(
    causal_flag, boolean_mask, float_mask, filled, filled_with_infinity, added, einsum
)
ATTENTIONS |= spellings(batched_without_a_mask, changed_in_place, capped) | NPU_ATTENTIONS


# Norms


def unchanged(x, weight):
    return x * weight


def written_out_rms(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rms(x, weight):
    return F.rms_norm(x, [WIDTH], weight.to(x.dtype), 1e-6)


def layer(x, weight):
    return F.layer_norm(x, [WIDTH], weight)


NORMS = spellings(unchanged, written_out_rms, rms, layer)


# Adapters


class Adapted(nn.Module):
    """A linear layer, and a low-rank adapter that is used as `use` says."""

    def __init__(self, outputs, use, has_bias):
        super().__init__()
        self.use = use
        self.base = nn.Linear(WIDTH, outputs, bias=has_bias)
        if use != "none":
            self.down = nn.Linear(WIDTH, RANK, bias=False)
            self.up = nn.Linear(RANK, outputs, bias=False)

    def forward(self, x):
        result = self.base(x)
        if self.use == "none":
            return result
        if self.use == "dropout":
            x = F.dropout(x, 0.25, self.training)
        change = self.up(self.down(x))
        if self.use == "detached":
            change = change.detach()
        if self.use == "in place":
            return result.add_(change.mul_(2))
        return result + change * 2


# How the adapters of two projections that read one tensor are used.
ADAPTERS = {
    "none": ("none", "none"),
    "both": ("plain", "plain"),
    "one detached": ("plain", "detached"),
    "in place": ("in place", "plain"),
    "one with dropout": ("dropout", "plain"),
}


# Side outputs of a layer. Each is given the layer, its result and the batch's mask of tokens.


def votes(block, x, is_token):
    return block.side(x)


def sizes(block, x, is_token):
    """Its slope is infinite at padding."""
    return (x * is_token[..., None]).square().mean(-1).sqrt()


def hidden_states(block, x, is_token):
    return x


SIDES = {"none": None} | spellings(votes, sizes, hidden_states)


# Between the head and the loss


def plain(logits, model):
    return logits


def widened(logits, model):
    return logits.float()


def temperature(logits, model):
    return logits.float() / 0.7


def soft_capped(logits, model):
    return (logits / 3).tanh() * 3


def masked_vocabulary(logits, model):
    is_unused = torch.arange(CLASSES, device=logits.device) >= CLASSES - 100
    return logits.masked_fill(is_unused, torch.finfo(logits.dtype).min)


def with_prior(logits, model):
    """The caller changes the prior before the backward."""
    return logits + model.prior


def normalised(logits, model):
    return logits - logits.logsumexp(-1, keepdim=True)


SCORES = spellings(
    plain, widened, temperature, soft_capped, masked_vocabulary, with_prior, normalised
)


# Losses, of (batch, length, classes)


def squares(logits, batch):
    return logits[..., :8].square().mean()


def cross_entropy(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["tokens"].flatten())


def shifted_cross_entropy(logits, batch):
    labels = batch["tokens"].masked_fill(~batch["is_token"], -100)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum")


def smoothed_cross_entropy(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch["tokens"], label_smoothing=0.1)


def policy_gradient(logits, batch):
    chosen = logits.log_softmax(-1).gather(-1, batch["tokens"][..., None]).squeeze(-1)
    return ((chosen - chosen.detach()).exp() * batch["advantages"]).sum() - chosen.mean()


def masked_policy_gradient(logits, batch):
    chosen = logits[:, :-1].log_softmax(-1).gather(-1, batch["tokens"][:, 1:, None]).squeeze(-1)
    gains = (chosen - chosen.detach()).exp() * batch["advantages"][:, 1:] - chosen / 8
    return (gains * batch["is_token"][:, 1:]).sum() / batch["is_token"].sum()


def masked_token_losses(logits, batch):
    losses = F.cross_entropy(logits.transpose(1, 2), batch["tokens"], reduction="none")
    return losses.sqrt().masked_fill(~batch["is_token"], 0).mean()


def edited_token_losses(logits, batch):
    """They are changed in place, and then meet another window."""
    labels = batch["tokens"].masked_fill(~batch["is_token"], -100)
    losses = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
    losses[:, 0] = 0
    return (logits[:, 1:, 0].sigmoid() * losses * batch["is_token"][:, 1:]).mean()


def two_masks(logits, batch):
    """Each term needs other rows, in another window."""
    totals = torch.where(batch["advantages"] > 0, logits.logsumexp(-1), 0.0)
    return shifted_cross_entropy(logits, batch) / 10 + totals.mean()


def entropy(logits, batch):
    return (logits.logsumexp(-1) - (logits.softmax(-1) * logits).sum(-1)).mean()


def z_loss(logits, batch):
    return cross_entropy(logits, batch) + 0.1 * logits.logsumexp(-1).square().mean()


def distillation(logits, batch):
    teacher = batch["teacher"].log_softmax(-1)
    return F.kl_div(logits.log_softmax(-1), teacher, reduction="batchmean", log_target=True)


def categorical(logits, batch):
    distribution = torch.distributions.Categorical(logits=logits, validate_args=False)
    return -distribution.log_prob(batch["tokens"]).mean()


def several_positives(logits, batch):
    """The sum of two masks is their union."""
    is_positive = (batch["teacher"] > 1) + (batch["teacher"] > 1.5)
    return -(is_positive * logits.log_softmax(-1)).sum(-1).mean()


LOSSES = spellings(squares, cross_entropy, shifted_cross_entropy, smoothed_cross_entropy)
LOSSES |= spellings(policy_gradient, entropy, z_loss, distillation, categorical, several_positives)
# These need only some rows.
MASKED_LOSSES = spellings(
    shifted_cross_entropy,
    masked_policy_gradient,
    masked_token_losses,
    edited_token_losses,
    two_masks,
)
