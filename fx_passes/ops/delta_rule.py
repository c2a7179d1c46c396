"""The gated delta rule, in a form whose graph is the same for every length.

Each token decays a state `S`, and then corrects what the state holds for its key:

    S = exp(g) * S;   S += key.T @ (beta * (value - key @ S));   result = query @ S

Inside a chunk of tokens the corrections depend on each other through a triangular system, which is
solved for all chunks at once. What is left is linear in the state: `S[n + 1] = M[n] @ S[n] + B[n]`.
That loop is one operator, with one launch for each chunk, so no graph holds its count.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import define, library


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, state: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """The results and the last state, in float32.

    The operands are (batch, length, heads, width), without the width for `g` and `beta`. The state
    is (batch, heads, key width, value width).
    """
    length = query.size(1)
    query, key, value = (_in_chunks(x, chunk) for x in (query, key, value))
    g, beta = (_in_chunks(x.unsqueeze(-1), chunk) for x in (g, beta))

    log_decay = g.cumsum(-2)  # From the start of the chunk.
    positions = torch.arange(chunk, device=query.device, dtype=torch.int32)
    is_later = positions[:, None] < positions
    decay_between = (log_decay - log_decay.mT).masked_fill(is_later, -torch.inf).exp()
    overlaps = ((key * beta) @ key.mT) * decay_between
    scores = (query @ key.mT) * decay_between

    # The state is carried through the whole sequence, so it never takes autocast's half types.
    with torch.autocast(query.device.type, enabled=False):
        inverse = torch.ops.ascend.unit_triangular_inverse(overlaps)
        # A token's correction is `written - erased @ S`, for the state at the start of its chunk.
        written = inverse @ (value * beta)
        erased = inverse @ (key * beta * log_decay.exp())
        log_decay_of_chunk = log_decay[..., -1:, :]
        lasting_keys = (key * (log_decay_of_chunk - log_decay).exp()).mT
        identity = torch.eye(key.size(-1), device=key.device, dtype=key.dtype)
        transitions = log_decay_of_chunk.exp() * identity - lasting_keys @ erased
        states = torch.ops.ascend.linear_recurrence(transitions, lasting_keys @ written, state)
        corrections = written - erased @ states[:-1]

    result = (query * log_decay.exp()) @ states[:-1] + scores @ corrections
    by_token = result.permute(1, 0, 3, 2, 4).flatten(1, 2)  # Undoes `_in_chunks`.
    return by_token[:, :length], states[-1]


def _in_chunks(x: Tensor, chunk: int) -> Tensor:
    """As (chunks, batch, heads, chunk, width). A padded token neither decays nor writes."""
    batch, length, heads, width = x.shape
    count = length // chunk + 1  # Always some padding, or whole chunks would need a second graph.
    padded = F.pad(x, (0, 0, 0, 0, 0, count * chunk - length))
    chunks = padded.reshape(batch, count, chunk, heads, width)
    return chunks.permute(1, 0, 3, 2, 4).contiguous()


def _inverse(system: Tensor) -> Tensor:
    """Of the identity plus the part of `system` below its diagonal.

    The inverses of diagonal blocks are joined in pairs, so 64 rows take 6 rounds and not 63:

        inverse([[A, 0], [C, B]]) = [[A', 0], [-B' @ C @ A', B']], where ' is the inverse.
    """
    size = system.size(-1)
    matrices = system.reshape(-1, size, size)
    row = torch.arange(size, device="cpu")[:, None]
    column = row.T
    masks = [row == column]
    for level in range((size - 1).bit_length()):  # Each round's mask picks every `C`.
        block_row = row >> level
        block_column = column >> level
        masks.append((block_row == block_column + 1) & (block_row % 2 == 1))
    identity, *corners = torch.stack(masks).to(system.device, system.dtype)  # In one transfer.

    inverse = identity.expand_as(matrices).contiguous()
    for corner in corners:
        left = torch.bmm(inverse, matrices * corner)
        inverse = torch.baddbmm(inverse, left, inverse, alpha=-1)
    return inverse.view(system.shape)


def _save_result(ctx: Any, inputs: object, output: Tensor) -> None:
    ctx.save_for_backward(output)


def _inverse_gradient(ctx: Any, grad: Tensor) -> Tensor:
    (inverse,) = ctx.saved_tensors
    return -(inverse.mT @ grad @ inverse.mT).tril(-1)


def _recurrence(
    transitions: Tensor, inputs: Tensor, first: Tensor, reverse: bool = False
) -> Tensor:
    """Every state of `S[n + 1] = transitions[n] @ S[n] + inputs[n]`, or of that run backwards."""
    states = _empty_states(transitions, inputs, first)
    count = inputs.size(0)
    states[count if reverse else 0] = first
    matrices, terms, slots = (x.flatten(1, -3) for x in (transitions, inputs, states))
    for step in reversed(range(count)) if reverse else range(count):
        source = step + 1 if reverse else step
        target = step if reverse else step + 1
        torch.baddbmm(terms[step], matrices[step], slots[source], out=slots[target])
    return states


def _empty_states(transitions: Tensor, inputs: Tensor, first: Tensor, *_: object) -> Tensor:
    return inputs.new_empty(inputs.size(0) + 1, *inputs.shape[1:])


def _save_recurrence(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0], output)


def _recurrence_gradient(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The same recurrence, transposed and from the end."""
    transitions, states = ctx.saved_tensors
    totals = torch.ops.ascend.linear_recurrence_backward(transitions.mT, grad[:-1], grad[-1])
    return totals[1:] @ states[:-1].mT, totals[1:], totals[0]


define("unit_triangular_inverse(Tensor system) -> Tensor", _inverse, lambda x: x.new_empty(x.shape))
torch.library.register_autograd(
    "ascend::unit_triangular_inverse", _inverse_gradient, setup_context=_save_result, lib=library
)
_OPERANDS = "(Tensor transitions, Tensor inputs, Tensor first) -> Tensor"
define(f"linear_recurrence{_OPERANDS}", _recurrence, _empty_states)
define(f"linear_recurrence_backward{_OPERANDS}", partial(_recurrence, reverse=True), _empty_states)
torch.library.register_autograd(
    "ascend::linear_recurrence", _recurrence_gradient, setup_context=_save_recurrence, lib=library
)
