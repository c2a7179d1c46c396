"""Random training programs: a small language model, a way to compile it, and a few steps.

A program is one choice from each list in `CHOICES`, and prints as those that are not the plainest:

    Program(seed=7, layers=3, adapters='one detached', loss='entropy', way='by block')
"""

import copy
import functools
import random

import random_layers as parts
import torch
import torch.nn.functional as F
from random_layers import CLASSES, HEAD_WIDTH, HEADS, WIDTH, Adapted
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_ascend_backend as ascend

STEPS = 3
ROWS = 2
EXPERTS = 3
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True, foreach=False),
    "AdamW": functools.partial(torch.optim.AdamW, foreach=False),
    "fused AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "AMSGrad": functools.partial(torch.optim.Adam, amsgrad=True, foreach=False),
}
FUSED_ALREADY = ("causal_flag", "boolean_mask", *parts.NPU_ATTENTIONS)  # The commonest in use.
OPTIONS = {"none": {}, "a budget": {"activation_memory": 2**16}, "tuning": {"tune": True}}


def mostly(plainest, share, others):
    """Weights by value. `plainest` is drawn with the probability `share`."""
    others = [value for value in others if value != plainest]
    return {plainest: share} | dict.fromkeys(others, (1 - share) / len(others))


def evenly(values):
    return dict.fromkeys(values, 1)


# Each list starts with its plainest value, towards which a failing program is shrunk.
CHOICES = {
    "layers": {1: 12, 2: 1, 4: 7},
    "odd_layer": mostly("none", 0.5, ["constant", "activation", "frozen", "window", "shared"]),
    "norm": mostly("unchanged", 0.4, parts.NORMS),
    "attention": mostly("none", 0.12, parts.ATTENTIONS) | dict.fromkeys(FUSED_ALREADY, 0.12),
    "mask": evenly(parts.MASKS),
    "padding": evenly(["right", "left", "some steps"]),
    "key_heads": mostly("all", 0.4, parts.KEY_HEADS),
    "adapters": mostly("none", 0.5, parts.ADAPTERS),
    "trained": mostly("every weight", 0.7, ["adapters and head"]),
    "feed_forward": {"none": 5, "gated": 2, "experts": 2},
    "side": mostly("none", 0.45, parts.SIDES),
    "side_use": evenly(["returned", "detached", "counted", "in the loss", "in some steps' loss"]),
    "head": evenly(["linear", "bias", "tied", "adapted"]),
    "scores": mostly("plain", 0.3, parts.SCORES),
    "loss": mostly("squares", 0.3, parts.LOSSES),
    "logits": mostly("dropped", 0.55, ["returned", "changed", "view changed", "in the loss"]),
    "slices": mostly(False, 0.4, [True]),  # Whether a head is sliced, however small it is.
    "checkpoints": {"none": 5, "non-reentrant": 4, "reentrant": 1},
    "way": mostly("whole", 0.65, ["by block", "optimize"]),
    "options": mostly("none", 0.85, OPTIONS),
    "lengths": mostly("fixed", 0.9, ["varying"]),
    "precision": mostly("float32", 0.8, ["autocast", "bfloat16"]),
    "optimizer": evenly(OPTIMIZERS),
    "update": evenly(["step", "clip and step", "clip, then step"]),
    "listing": mostly("once", 0.7, ["two groups", "a weight twice", "one storage"]),
    "event": {"none": 3, "reload": 5, "new rate": 3, "accumulate": 4, "forget": 3, "unfreeze": 1},
}
# A third of the programs are drawn again for these, so that their padding can be skipped.
FOR_PADDING = {
    "attention": {"boolean_mask": 6, "causal_flag": 1, "flash_with_padding": 3},
    "mask": {"padded": 5, "keys_only": 2, "packed": 1, "padded_prefix": 1, "padded_window": 1},
    "loss": evenly(parts.MASKED_LOSSES),
    "feed_forward": evenly(["none", "gated"]),
    "way": {"whole": 1},
    "skip_padding": evenly([False, True]),
}
PLAINEST = {"skip_padding": False} | {name: next(iter(values)) for name, values in CHOICES.items()}


class Program:
    def __init__(self, seed, **choices):
        self.seed = seed
        vars(self).update(PLAINEST | choices)

    def choices(self):
        return {name: vars(self)[name] for name in PLAINEST if vars(self)[name] != PLAINEST[name]}

    def __repr__(self):
        named = {"seed": self.seed} | self.choices()
        return f"Program({', '.join(f'{name}={value!r}' for name, value in named.items())})"

    @property
    def is_half(self):
        return self.precision != "float32" or self.feed_forward == "experts"

    @property
    def is_for_an_npu(self):
        return self.attention in parts.NPU_ATTENTIONS or self.feed_forward == "experts"

    @property
    def meets_a_known_difference(self):
        """Eager gives zeros here, as docs/conformance.md says."""
        has_idle_side = self.side in ("votes", "sizes") and self.side_use != "in the loss"
        return has_idle_side and self.checkpoints == "reentrant" and self.way == "whole"

    @property
    def is_valid(self):
        """Whether eager can run it, and gives results that rounding cannot change by much."""
        saves_logits = self.loss in ("squares", "entropy", "z_loss", "categorical", "two_masks")
        saves_logits |= self.scores == "normalised"
        reads_every_class = self.loss in ("smoothed_cross_entropy", "distillation")
        reads_every_class |= self.loss == "several_positives"
        return not (
            ("changed" in self.logits and saves_logits)
            or (self.scores == "masked_vocabulary" and reads_every_class)
            or self.meets_a_known_difference
            or (self.is_half and self.adapters == "one with dropout")
            or (self.is_half and self.side_use == "counted")
            or (self.side == "sizes" and "loss" in self.side_use)
            or (self.optimizer == "fused AdamW" and self.listing not in ("once", "two groups"))
        )


def generate(seed, device):
    draw = random.Random(seed)
    while True:
        choices = {name: draw.choices([*x], x.values())[0] for name, x in CHOICES.items()}
        if seed % 3 == 1:
            choices |= {name: draw.choices([*x], x.values())[0] for name, x in FOR_PADDING.items()}
        program = Program(seed, **choices)
        if program.is_valid and (device == "npu" or not program.is_for_an_npu):
            return program


class Block(nn.Module):
    def __init__(self, program, oddity):
        super().__init__()
        self.attend = parts.ATTENTIONS[program.attention]
        self.repeat = parts.KEY_HEADS[program.key_heads]
        self.norm = parts.NORMS[program.norm]
        self.side_output = parts.SIDES[program.side]
        self.feed_forward = program.feed_forward
        self.share = 0.25 if oddity == "constant" else 0.5
        self.activation = F.gelu if oddity == "activation" else F.silu

        first, second = parts.ADAPTERS[program.adapters]
        key_width = HEAD_WIDTH * (HEADS // 2 if self.repeat else HEADS)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.query = Adapted(HEADS * HEAD_WIDTH, first, has_bias=True)
        self.key = nn.Linear(WIDTH, key_width, bias=False)
        self.value = Adapted(key_width if self.attend else HEADS * HEAD_WIDTH, second, False)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 8)
        self.side = nn.Linear(WIDTH, 4)
        self.requires_grad_(oddity != "frozen")

    def forward(self, x, visible, batch):
        x = x + self.out(self._mixed(self.norm(x, self.gain), visible, batch)) * self.share
        if self.feed_forward == "gated":
            gate, value = self.up(x).chunk(2, -1)
            x = x + self.activation(gate) * value
        elif self.feed_forward == "experts":
            x = x + self.activation(self._experts(x))
        return (x, self.side_output(self, x, batch["is_token"])) if self.side_output else (x,)

    def _mixed(self, x, visible, batch):
        if not self.attend:
            return self.activation(self.query(x)) * self.value(x)
        projected = self.query(x), self.key(x), self.value(x)
        q, k, v = (each.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for each in projected)
        if self.repeat:
            k = self.repeat(k)
            v = self.repeat(v)
        return self.attend(q, k, v, visible, batch).transpose(1, 2).flatten(2)

    def _experts(self, x):
        """The first expert gets three rows, the second none, and the third the rest."""
        rows = x.flatten(0, 1).bfloat16()
        is_last = torch.arange(EXPERTS, device=x.device) == EXPERTS - 1
        ends = (3 + is_last * (rows.size(0) - 3)).int()
        return torch._grouped_mm(rows, self.experts.bfloat16().mT, ends).view(x.shape).to(x.dtype)


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program = program
        self.embedding = nn.Embedding(CLASSES, WIDTH)
        nn.init.normal_(self.embedding.weight, std=0.5)
        self.odd = program.seed % program.layers
        oddities = [program.odd_layer if n == self.odd else "none" for n in range(program.layers)]
        self.blocks = nn.ModuleList(Block(program, oddity) for oddity in oddities)
        if program.odd_layer == "shared":
            self.blocks[self.odd] = self.blocks[self.odd - 1]
        use = "plain" if program.head == "adapted" else "none"
        self.head = Adapted(CLASSES, use, has_bias=program.head == "bias")
        if program.head == "tied":
            self.head.base.weight = self.embedding.weight
        self.register_buffer("prior", torch.randn(CLASSES))
        if program.trained == "adapters and head":
            for name, weight in self.blocks.named_parameters():
                weight.requires_grad &= ".base." not in name and ".out." not in name
        if program.event == "unfreeze":
            self.blocks[0].gain.requires_grad_(False)

    def forward(self, batch):
        program = self.program
        x = self.embedding(batch["tokens"])
        usual_mask = (parts.MASKS | parts.PADDED_MASKS)[program.mask](batch)
        sides = []
        for number, block in enumerate(self.blocks):
            is_local = program.odd_layer == "window" and number == self.odd
            arguments = x, parts.window(batch) if is_local else usual_mask, batch
            if program.checkpoints == "none":
                x, *side = block(*arguments)
            else:
                is_reentrant = program.checkpoints == "reentrant"
                x, *side = checkpoint(block, *arguments, use_reentrant=is_reentrant)
            sides += side

        logits = self.head(x)
        scores = parts.SCORES[program.scores](logits, self)
        outputs = {"loss": (parts.LOSSES | parts.MASKED_LOSSES)[program.loss](scores, batch)}
        if program.logits != "dropped":
            outputs["logits"] = logits[:, :-1] if program.logits == "view changed" else logits
        if sides:
            outputs["side"] = self._as_returned(torch.stack(sides))
        return outputs

    def _as_returned(self, side):
        if self.program.side_use == "detached":
            return side.detach()
        return side.argmax(-1) if self.program.side_use == "counted" else side


def batch_for(program, step, device):
    generator = torch.Generator().manual_seed(program.seed + step)
    length = 6 + step * (program.lengths == "varying")
    positions = torch.arange(length).repeat(ROWS, 1)
    is_plain = program.padding == "some steps" and step % 2 == 0  # One whole sequence a row.
    is_token = positions < torch.tensor([[length], [length if is_plain else length - 2]])
    batch = {
        "tokens": torch.randint(CLASSES - 100, (ROWS, length), generator=generator),
        "is_token": is_token.flip(1) if program.padding == "left" else is_token,
        "positions": positions if is_plain else positions % torch.tensor([[4], [3 + step]]),
        "advantages": torch.randn(ROWS, length, generator=generator),
        "teacher": torch.randn(ROWS, length, CLASSES, generator=generator),
    }
    batch = {name: x.to(device) for name, x in batch.items()}
    if program.lengths == "varying":  # So that one graph serves, which halves the time.
        for x in batch.values():
            torch._dynamo.maybe_mark_dynamic(x, 1)
    cut = length if is_plain else 2 + step
    batch["ends"] = torch.tensor([0, cut, ROWS * length], dtype=torch.int32).to(device)
    return batch


def _without_padding(name, output, batch):
    """With zeros wherever `skip_padding` allows them."""
    batch_axis = int(name == "side")
    if output.dim() < batch_axis + 2:  # It has no positions.
        return output
    is_token = batch["is_token"][:, : output.size(batch_axis + 1)]
    for _ in range(output.dim() - batch_axis - 2):
        is_token = is_token[..., None]
    return output.masked_fill(~is_token, 0)


class Run:
    """One training of a program. With no `options` it is in eager."""

    def __init__(self, program, device, options=None, precision=None):
        if options is not None and program.skip_padding:
            options = {**options, "skip_padding": True}
        self.program = program
        self.device = device
        self.precision = precision or program.precision
        torch.manual_seed(program.seed)
        dtype = torch.bfloat16 if self.precision == "bfloat16" else torch.float32
        self.model = Model(program).to(device, dtype)
        self.weights = dict(self.model.named_parameters())
        self.optimizer = OPTIMIZERS[program.optimizer](self._listed(), lr=0.01, weight_decay=0.1)

        def compiled(function):
            if options is None:
                return function
            return torch.compile(function, backend="ascend", options=options)

        self._forward = compiled(self.model) if program.way == "whole" else self.model
        if options is not None and program.way == "optimize":
            ascend.optimize(self.model, options)
        elif options is not None and program.way == "by block":
            for block in self.model.blocks:
                block.compile(backend="ascend", options=options)
        self.update = self._update(compiled)

    def _listed(self):
        weights = list(self.weights.values())
        block = self.model.blocks[0]
        if self.program.listing == "two groups":
            return [{"params": weights[::2]}, {"params": weights[1::2], "weight_decay": 0.0}]
        if self.program.listing == "a weight twice":
            return [*weights, self.model.head.base.weight]
        if self.program.listing == "one storage":
            block.gain.data = self.model.embedding.weight.data[-1]
        return weights

    def _update(self, compiled):
        weights = list(self.weights.values())

        def clip():
            return nn.utils.clip_grad_norm_(weights, 0.5)

        def clip_and_step():
            norm = clip()
            self.optimizer.step()
            return norm

        if self.program.update == "clip and step":
            return compiled(clip_and_step)
        step = compiled(self.optimizer.step)
        if self.program.update == "step":
            return step
        compiled_clip = compiled(clip)
        return lambda: (compiled_clip(), step())[0]

    def before_step(self, step):
        event, optimizer = self.program.event, self.optimizer
        if event != "accumulate" or step != 1:
            optimizer.zero_grad()
        if step != STEPS - 1:
            return
        if event == "reload":
            saved = copy.deepcopy(optimizer.state_dict())
            saved["state"] = dict(reversed(saved["state"].items()))
            optimizer.load_state_dict(saved)
        elif event == "new rate":
            optimizer.param_groups[0].update(lr=0.03, weight_decay=0.0)
        elif event == "forget":
            del optimizer.state[self.model.embedding.weight]
        elif event == "unfreeze":
            self.model.blocks[0].gain.requires_grad_(True)

    def forward_and_backward(self, step):
        """The outputs and the gradients, by name."""
        program = self.program
        torch.manual_seed(step)
        batch = batch_for(program, step, self.device)
        with torch.autocast(self.device, torch.bfloat16, enabled=self.precision == "autocast"):
            outputs = self._forward(batch)

        total = outputs["loss"].float()
        if "changed" in program.logits:
            outputs["logits"].div_(0.7)
        if program.skip_padding:
            outputs = {name: _without_padding(name, x, batch) for name, x in outputs.items()}
        if program.logits == "in the loss":
            total = total + outputs["logits"].float().sin().mean()
        uses_side = program.side_use == "in the loss" or ("some" in program.side_use and step == 1)
        if "side" in outputs and uses_side:
            total = total + outputs["side"].float().square().mean()
        self.model.prior.mul_(0.5)
        total.backward()

        found = {f"output {name}": x for name, x in outputs.items()}
        found |= {f"requires_grad of {name}": x.requires_grad for name, x in outputs.items()}
        return found | {f"gradient of {name}": x.grad for name, x in self.weights.items()}

    def after_update(self):
        """The weights, the gradients and the optimizer's state, by name."""
        found = {}
        for name, weight in self.weights.items():
            state = {"value": weight, "clipped gradient": weight.grad}
            state |= self.optimizer.state.get(weight, {})
            found |= {f"{key} of {name}": x for key, x in state.items()}
        return found

    @torch.no_grad()
    def take_from(self, other, gradients_only=False):
        """Copy values, so that rounding does not grow from step to step."""
        for weight, source in zip(self.weights.values(), other.weights.values()):
            if weight.grad is not None and source.grad is not None:
                weight.grad.copy_(source.grad)
            if not gradients_only:
                weight.copy_(source)
                for key, value in self.optimizer.state.get(weight, {}).items():
                    value.copy_(other.optimizer.state[source][key])
