"""Decides which elements of a result are further from the reference than rounding explains."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCES = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_NOISE_ALLOWED = 4
_TYPICAL_FROM = 4096  # Elements.


def wrong_elements(
    got: Tensor, plain: Tensor, nudged: Sequence[Tensor], eager: Sequence[Tensor], tolerance: float
) -> Tensor:
    """The positions in `got` that no reference accounts for. All tensors are flat.

    `plain` is the reference, `nudged` are its results for operands that were moved slightly, and
    `eager` holds the device's own result, if that has been asked for.
    """
    references = torch.stack([x.to(got.dtype) for x in (plain, *nudged, *eager)])
    if not got.is_floating_point():
        return (got != references).all(0).nonzero().flatten()

    tolerance = max(tolerance, TOLERANCES.get(got.dtype, 0.0))
    smallest = torch.finfo(got.dtype).tiny
    got = got.float()
    references = references.float()
    magnitudes = references.abs().nan_to_num(0, 0) + typical_magnitude(plain)
    allowed = tolerance * magnitudes + smallest
    if nudged:
        moves = references[1 : 1 + len(nudged)] - references[0]
        spread = moves.abs().nan_to_num(0, 0).amax(0)
        # The spread of one element may be small by chance, so that of a typical one is added.
        allowed += _NOISE_ALLOWED * (spread + 4 * typical_magnitude(spread, zeros=True))

    is_lost = ~got.isfinite() & references.isnan()  # Eager's running mean makes NaN of an infinity.
    is_close = ((got - references).abs() <= allowed) | (got == references) | is_lost
    return (~is_close).all(0).nonzero().flatten()


def typical_magnitude(flat: Tensor, zeros: bool = False) -> float:
    """A quantile: a mean or a maximum would be that of a mask's -1e9, and excuse anything."""
    sample = evenly_spread(flat, _TYPICAL_FROM).float().abs()
    sample = sample[sample.isfinite()]
    if not zeros:
        sample = sample[sample > 0]
    if not len(sample):
        return 0.0
    return float(sample.quantile(0.75 if zeros else 0.25))


def evenly_spread(flat: Tensor, count: int) -> Tensor:
    """About `count` elements. The stride is odd, so that they do not all lie in one column."""
    stride = (len(flat) // count) | 1
    return flat[::stride]
