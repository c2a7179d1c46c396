"""The eight kernel workloads, three models and two recipes that tests and benchmarks share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Setting:
    """Where a workload's tensors live, their type, and a multiplier of their outermost size."""

    device: str = "cpu"
    dtype: torch.dtype = torch.float32
    scale: int = 1

    def normal(self, *shape: int) -> Tensor:
        # Drawn on the CPU, so that one seed gives one workload on every device.
        return torch.randn(shape).to(self.device, self.dtype)

    def weight(self, *shape: int) -> Tensor:
        return self.normal(*shape).requires_grad_()

    def labels(self, classes: int, *shape: int) -> Tensor:
        return torch.randint(classes, shape).to(self.device)


@dataclass
class Workload:
    function: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    leaves: list[Tensor] = field(default_factory=list)
    _upstream: Tensor | None = None

    def step(self, function: Callable[..., Tensor] | None = None) -> tuple[Tensor, ...]:
        """The output of `function` (the eager one by default) and the leaves' gradients."""
        output = (function or self.function)(*self.inputs)
        if not self.leaves:
            return (output,)
        if self._upstream is None:
            generator = torch.Generator().manual_seed(0)
            self._upstream = (0.5 + torch.rand(output.shape, generator=generator)).to(output)
        return output.detach(), *torch.autograd.grad(output, self.leaves, self._upstream)


DEFAULT = Setting()


def softmax_grad(on: Setting = DEFAULT) -> Workload:
    def scaled_softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
        return y * (grad - (grad * y).sum(-1, keepdim=True)) * 0.125

    shape = (4 * on.scale, 8, 256, 256)
    return Workload(scaled_softmax_backward, (on.normal(*shape), on.normal(*shape).softmax(-1)))


def masked_softmax(on: Setting = DEFAULT) -> Workload:
    def attend(scores: Tensor, future: Tensor) -> Tensor:
        return (scores * 0.125).masked_fill(future, -torch.inf).softmax(-1)

    scores = on.weight(4 * on.scale, 8, 256, 256)
    future = torch.ones(256, 256, dtype=torch.bool).triu(1).to(on.device)
    return Workload(attend, (scores, future), [scores])


def reshape_chain(on: Setting = DEFAULT) -> Workload:
    def centre_groups(x: Tensor, bias: Tensor) -> Tensor:
        rows = x.shape[1]
        flat = (x * 2).reshape(rows, 15120) + bias
        groups = flat.reshape(rows, 15120, 1).relu().reshape(rows, 120, 126)
        return (groups - groups.mean(-1, keepdim=True)).reshape(1, rows, 15120)

    return Workload(centre_groups, (on.normal(1, 22 * on.scale, 15120), on.normal(15120)))


def add_rms_norm(on: Setting = DEFAULT) -> Workload:
    def normalise_sum(x: Tensor, residual: Tensor, gain: Tensor) -> Tensor:
        total = x + residual
        return total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6) * gain

    shape = (8 * on.scale, 256, 1024)
    leaves = [on.weight(*shape), on.weight(*shape), on.weight(1024)]
    return Workload(normalise_sum, tuple(leaves), leaves)


def swiglu(on: Setting = DEFAULT) -> Workload:
    def gate_by_silu(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    leaves = [on.weight(1024 * on.scale, 2048) for _ in range(2)]
    return Workload(gate_by_silu, tuple(leaves), leaves)


def rotary(on: Setting = DEFAULT) -> Workload:
    def rotate(query: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads = query.view(query.shape[0], 256, 16, 64).transpose(1, 2)
        turned = torch.cat((-heads[..., 32:], heads[..., :32]), -1)
        return heads * cos + turned * sin

    query = on.weight(8 * on.scale, 256, 1024)
    return Workload(rotate, (query, on.normal(256, 64), on.normal(256, 64)), [query])


def cross_entropy(on: Setting = DEFAULT) -> Workload:
    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels)

    logits = on.weight(512 * on.scale, 8192)
    return Workload(loss, (logits, on.labels(8192, 512 * on.scale)), [logits])


def small_chain(on: Setting = DEFAULT) -> Workload:
    """So little data that a call's overhead is all that is timed."""

    def iterate(x: Tensor, y: Tensor) -> Tensor:
        for _ in range(8):
            x = torch.tanh(x * y + 1)
            x = x - x.mean(-1, keepdim=True)
        return x

    return Workload(iterate, (on.normal(8 * on.scale, 64), on.normal(8 * on.scale, 64)))


def _language_model(on: Setting, family: str, settings: dict[str, Any]) -> Workload:
    import transformers

    attention = settings.pop("attn_implementation", "eager")
    config = transformers.AutoConfig.for_model(family, vocab_size=4096, use_cache=False, **settings)
    masked = family == "bert"
    kind = transformers.AutoModelForMaskedLM if masked else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation=attention)
    model = model.to(on.device, on.dtype).train()

    def loss(tokens: Tensor) -> Tensor:
        return model(input_ids=tokens, labels=tokens).loss

    return Workload(loss, (on.labels(4096, 4 * on.scale, 256),), list(model.parameters()))


def gpt2(on: Setting = DEFAULT, **overrides: Any) -> Workload:
    settings = dict(n_layer=4, n_embd=256, n_head=8, bos_token_id=0, eos_token_id=0)
    dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    return _language_model(on, "gpt2", settings | dropout | overrides)


def llama(on: Setting = DEFAULT, **overrides: Any) -> Workload:
    settings = dict(num_hidden_layers=4, hidden_size=256, intermediate_size=704)
    heads = dict(num_attention_heads=8, num_key_value_heads=2)
    return _language_model(on, "llama", settings | heads | overrides)


def bert(on: Setting = DEFAULT, **overrides: Any) -> Workload:
    settings = dict(
        num_hidden_layers=4, hidden_size=256, intermediate_size=1024, num_attention_heads=8
    )
    dropout = dict.fromkeys(("attention_probs_dropout_prob", "hidden_dropout_prob"), 0.0)
    return _language_model(on, "bert", settings | dropout | overrides)


def head_and_loss(on: Setting = DEFAULT) -> Workload:
    """The last step of a language model, at Qwen's vocabulary."""

    def loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight).float(), labels)

    rows, vocabulary = 512 * on.scale, 151_936
    leaves = [on.weight(rows, 128), (on.normal(vocabulary, 128) / 16).requires_grad_()]
    return Workload(loss, (*leaves, on.labels(vocabulary, rows)), leaves)


def lora(on: Setting = DEFAULT) -> Workload:
    """Qwen3 with transformers' defaults, float32 adapters, checkpointing and a padded batch."""
    import peft
    import transformers

    sizes = dict(num_hidden_layers=2, hidden_size=256, intermediate_size=768, vocab_size=1024)
    heads = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=64)
    config = transformers.Qwen3Config(use_cache=False, **sizes, **heads)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=on.dtype)
    model.gradient_checkpointing_enable()
    adapters = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(model, adapters).to(on.device).train()

    def loss(tokens: Tensor, mask: Tensor) -> Tensor:
        labels = tokens.masked_fill(mask == 0, -100)
        return model(input_ids=tokens, attention_mask=mask, labels=labels).loss

    tokens = on.labels(1024, 4 * on.scale, 128)
    mask = torch.arange(128) < torch.linspace(128, 64, len(tokens))[:, None]
    leaves = [x for x in model.parameters() if x.requires_grad]
    return Workload(loss, (tokens, mask.long().to(on.device)), leaves)


KERNELS = (
    softmax_grad,
    masked_softmax,
    reshape_chain,
    add_rms_norm,
    swiglu,
    rotary,
    cross_entropy,
    small_chain,
)
MODELS = (gpt2, llama, bert)
RECIPES = (head_and_loss, lora)
