"""Attention of a batch's live rows under a mask that is no set of sequences.

The rows go back to their places in the padded batch for this one call, and the mask is used whole.
No live row sees a dead one, so the zeros that stand for those change nothing.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor


class Attending(Protocol):
    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The result, two statistics of each row, and dropout's state."""

    def gradient(self, upstream: Tensor, saved: Sequence[Tensor]) -> list[Tensor]: ...


class SpreadOut:
    """The operands are (1, live rows, heads, width), and `index` gives each row's place."""

    def __init__(
        self,
        call_on: Callable[..., Attending],
        operands: Sequence[Tensor],
        index: Tensor,
        batch: int,
        length: int,
    ) -> None:
        self._index = index
        self._shape = batch, length
        self._call = call_on(*map(self._spread, operands))

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        result, *statistics, state = self._call.forward()
        maxima, sums = (self._gather(x.transpose(1, 2)).transpose(1, 2) for x in statistics)
        return self._gather(result), maxima.contiguous(), sums.contiguous(), state

    def gradient(self, upstream: Tensor, saved: Sequence[Tensor]) -> list[Tensor]:
        result, *statistics, state = saved
        # With ones a dead row's weights are finite, so its gradient of zeros cancels them.
        spread = (self._spread(x.transpose(1, 2), filler=1).transpose(1, 2) for x in statistics)
        saved = [self._spread(result), *(x.contiguous() for x in spread), state]
        return list(map(self._gather, self._call.gradient(self._spread(upstream), saved)))

    def _spread(self, x: Tensor, filler: int = 0) -> Tensor:
        whole = x.new_full((*self._shape, *x.shape[2:]), filler)
        whole.flatten(0, 1).index_copy_(0, self._index, x[0])
        return whole

    def _gather(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._index)[None].detach()
