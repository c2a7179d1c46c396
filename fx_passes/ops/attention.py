"""torch_npu's fused attention, and wrappers for what a traced graph cannot tell that operator.

Before its third version it returns its seed as an int, which tracing fixes at 0. And its mode is a
constant, though whether a batch has padding is known only at run time.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from . import Kernel, define, library

UNLIMITED = 2**31 - 1  # For `pre_tockens` and `next_tockens`, as torch_npu spells them.
HIDDEN_ROWS = 2  # The `inner_precise` under which a row may see no key, and then gives zeros.
_COMPRESSED = 2048  # The side of the one mask that the causal and band modes take at any length.
_CAUSAL, _CAUSAL_FROM_END, _BAND = 2, 3, 4  # Values of `sparse_mode`.
_ASCEND_950 = 260
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_HEADS, _WIDEST, _WIDEST_IF_COMPATIBLE = 2048, 512, 256

Length = int | torch.SymInt
Maybe = Tensor | None
Operator = Callable[..., tuple[Tensor, ...]]
Settings = Mapping[str, object]  # torch_npu's arguments that are not tensors, by name.


def has_third_version() -> bool:
    """Whether eager calls `npu_fusion_attention_v3`, which raises on the 950."""
    if not hasattr(torch.ops.npu, "npu_fusion_attention_v3"):
        return False
    return bool(torch.get_device_module("npu").utils.get_soc_version() < _ASCEND_950)


def can_fuse(query: Tensor, key: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """torch_npu's own rule, for (batch, head, length, width). No length is looked at."""
    if dtype not in _FLOATS or not query.dim() == key.dim() == value.dim() == 4:
        return False
    widths = [int(x.size(3)) for x in (query, key, value)]
    if dtype == torch.float32 and any(width % 4 for width in widths):
        return False
    if getattr(torch.get_device_module("npu"), "are_compatible_impl_enabled", bool)():
        switches = torch.backends.cuda  # They hold for every device.
        only_math = switches.math_sdp_enabled() and not switches.flash_sdp_enabled()
        if only_math or max(widths) > _WIDEST_IF_COMPATIBLE:
            return False
    heads, groups = int(query.size(1)), int(key.size(1))
    return 0 < groups <= heads <= _MOST_HEADS and heads % groups == 0 and widths[0] <= _WIDEST


def fused(qkv: Sequence[Tensor], pse: Maybe, mask: Maybe, keep: float, *ways: Settings) -> Tensor:
    """The operator that eager calls on this chip, wrapped only if it has to be."""
    is_third = has_third_version()
    # The older one is tagged as random even with no dropout, so a checkpoint would save its state.
    if len(ways) == 1 and is_third:
        given = {"pse": pse, "atten_mask": mask, "keep_prob": keep, **ways[0]}
        return _vendor(is_third)(*qkv, **given)[0]
    return wrapped([*qkv, pse, None, mask], keep, is_third, *ways)[0]


def wrapped(tensors: Sequence[object], keep_prob: float, is_third: bool, *ways: Settings) -> Any:
    """The first of `ways` holds for a dense mask, and the last for any other."""
    name = "fusion_attention" if keep_prob == 1 else "fusion_attention_dropout"
    operator = getattr(torch.ops.ascend, name).default
    return operator(*tensors, keep_prob, json.dumps([is_third, ways]))


def _vendor(is_third: bool, name: str = "npu_fusion_attention") -> Operator:
    return getattr(torch.ops.npu, f"{name}_v3" if is_third else name).default


_decoded = functools.lru_cache(256)(json.loads)


class _Inputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    pse: Tensor | None
    sink: Tensor | None
    mask: Tensor | None
    keep_prob: float
    ways: str

    def by_name(self) -> tuple[bool, dict[str, object]]:
        """Whether to call the third version, and with what."""
        is_third, ways = _decoded(self.ways)
        rank = 0 if self.mask is None else self.mask.dim()
        given = dict(zip(self._fields[:5], self), atten_mask=self.mask if rank > 1 else None)
        given = {key: x for key, x in given.items() if x is not None}  # Older releases have fewer.
        return is_third, given | ways[0 if rank == 4 else -1] | {"keep_prob": self.keep_prob}


def _forward(call: _Inputs) -> tuple[Tensor, ...]:
    """The result, the softmax's statistics, and the generator's state if there is dropout."""
    is_third, given = call.by_name()
    results = _vendor(is_third)(**given)
    if call.keep_prob == 1:
        return *results[:3], call.query.new_empty(0)
    drawn = results[4:]
    return *results[:3], torch.cat(drawn) if is_third else torch.tensor(drawn, device="cpu")


def _infer_forward(call: _Inputs) -> tuple[Tensor, ...]:
    query, (is_third, (way, *_)) = call.query, _decoded(call.ways)
    layout, width = way["input_layout"].upper(), call.value.size(-1)
    if layout in ("BSH", "SBH"):
        width = query.size(-1) * width // call.key.size(-1)
    sizes = {"N": way["head_num"]} | dict(zip(layout, query.shape))
    rows = [sizes[axis] for axis in ("TN" if layout == "TND" else "BNS")]
    peak, total = (query.new_empty(*rows, 8, dtype=torch.float32) for _ in range(2))
    state = query.new_empty(0)
    if call.keep_prob != 1:
        state = query.new_empty(2 if is_third else 3, dtype=torch.int64, device="cpu")
    return query.new_empty(*query.shape[:-1], width), peak, total, state


def _gradient(call: _Inputs, upstream: Tensor, results: Sequence[Tensor]) -> list[Tensor]:
    is_third, given = call.by_name()
    given["scale_value"] = given.pop("scale", 1.0)
    given |= zip(("attention_in", "softmax_max", "softmax_sum"), results)
    if call.keep_prob != 1:
        state = results[3]
        given |= zip(("seed", "offset", "numels"), state.split(1) if is_third else state.tolist())
    gradients = _vendor(is_third, "npu_fusion_attention_grad")(dy=upstream, **given)
    return [x for x, of in zip(gradients, call[:5]) if of is not None]


def _save(ctx: Any, inputs: tuple[object, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.constants = inputs[6:]


def _backward(ctx: Any, upstream: Tensor, *_: object) -> tuple[Tensor | None, ...]:
    inputs, results = ctx.saved_tensors[:6], ctx.saved_tensors[6:]
    found = iter(torch.ops.ascend.fusion_attention_grad(*inputs, *ctx.constants, upstream, results))
    return *(None if x is None else next(found) for x in inputs[:5]), None, None, None


def _define(name: str, rest: str, kernels: tuple[Kernel, Kernel], *tags: torch.Tag) -> Operator:
    inputs = "Tensor query, Tensor key, Tensor value, Tensor? pse, Tensor? sink, Tensor? mask"
    compute, fake = (lambda *x, own=own: own(_Inputs(*x[:8]), *x[8:]) for own in kernels)
    return define(f"{name}({inputs}, float keep_prob, str ways{rest}", compute, fake, *tags)


_GIVEN_RESULTS = ", Tensor upstream, Tensor[] results) -> Tensor[]"
_GRADIENT = _gradient, lambda call, *_: [x.new_empty(x.shape) for x in call[:5] if x is not None]
_define("fusion_attention_grad", _GIVEN_RESULTS, _GRADIENT)
# Two operators, since only a tag can tell torch that one is random.
_TAGS = {"fusion_attention": (), "fusion_attention_dropout": (torch.Tag.nondeterministic_seeded,)}
for _name, _tags in _TAGS.items():
    _define(_name, ") -> (Tensor, Tensor, Tensor, Tensor)", (_forward, _infer_forward), *_tags)
    torch.library.register_autograd(f"ascend::{_name}", _backward, setup_context=_save, lib=library)


# Masks. In all of torch_npu's, true means hidden.


def compressed_mask(like: Tensor) -> Tensor:
    return like.new_ones((_COMPRESSED, _COMPRESSED), dtype=torch.bool).triu(1)


def mask_shape(sizes: Sequence[Length], masks: Sequence[Tensor]) -> list[Length]:
    """CANN broadcasts a mask over heads, or over batch and heads, but never over a length."""
    heads, batch = (is_broadcast(masks, axis) for axis in (1, 0))
    return [1 if heads and batch else sizes[0], 1 if heads else sizes[1], *sizes[2:]]


def is_broadcast(masks: Sequence[Tensor], axis: int) -> bool:
    """Whether all are the same along that axis of the scores."""
    return all(x.dim() < 4 - axis or statically_known_true(x.size(axis - 4) == 1) for x in masks)


class Band(NamedTuple):
    """How far before and after its query a visible key may lie.

    The first query is level with the first key, or else the last with the last.
    """

    before: int = UNLIMITED
    after: int = UNLIMITED
    is_from_end: bool = False

    @property
    def is_everything(self) -> bool:
        return self.before == self.after == UNLIMITED

    @property
    def is_causal(self) -> bool:
        return (self.before, self.after) == (UNLIMITED, 0)

    @property
    def name(self) -> str:
        return "no mask" if self.is_everything else "causal mode" if self.is_causal else "band mode"

    @property
    def settings(self) -> dict[str, int]:
        if self.is_causal:
            mode = _CAUSAL_FROM_END if self.is_from_end else _CAUSAL
            return {"sparse_mode": mode, "next_tockens": 0}
        limits = {"pre_tockens": self.before, "next_tockens": self.after}
        return {} if self.is_everything else {"sparse_mode": _BAND} | limits

    def drawn(self, like: Tensor, rows: int, columns: int) -> Tensor:
        level, near = columns - rows if self.is_from_end else 0, like.new_ones(rows, columns)
        near = near if self.after == UNLIMITED else near.tril(level + self.after)
        return near if self.before == UNLIMITED else near.triu(level - self.before)


def _mask(allowed: Tensor, shape: Sequence[int], *settings: Any) -> Tensor:
    """Looks once for padding, and builds only the mask that is needed: dense, compressed or empty.

    Keys are visible if `allowed` and in the band. With `is_guess`, `allowed` alone decides. The
    traced shape is not the real one, so only `ascend::fusion_attention` may read the result.
    """
    band, is_guess = Band(*settings[:3]), settings[3]
    # A graph that is being captured cannot wait, and must hold for later batches too.
    may_wait = not torch.get_device_module("npu").is_current_stream_capturing()
    if may_wait and (allowed == band.drawn(allowed, *shape[2:]) if is_guess else allowed).all():
        return allowed.new_empty(0) if band.is_everything else compressed_mask(allowed)
    if not (is_guess or band.is_everything):
        allowed = allowed & band.drawn(allowed, *shape[2:])
    return allowed.expand(shape).logical_not()


_ARGUMENTS = "Tensor allowed, SymInt[] shape, int before, int after, bool from_end, bool is_guess"
define(f"attention_mask({_ARGUMENTS}) -> Tensor", _mask, lambda x, *_: x.new_empty(1))
