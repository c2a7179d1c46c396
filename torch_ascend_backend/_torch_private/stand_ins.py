"""Fake tensors of a length that is not known, apart from any graph's own symbols."""

from __future__ import annotations

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

_TYPICAL_LENGTH = 1 << 24


class StandIns:
    def __init__(self) -> None:
        env = ShapeEnv()
        symbol = env.create_symbol(_TYPICAL_LENGTH, ConstantSource("length"), DimDynamic.DYNAMIC)
        self._length = env.create_symintnode(symbol, hint=_TYPICAL_LENGTH)
        self._mode = FakeTensorMode(shape_env=env)

    def like(self, model: torch.Tensor, is_flat: bool) -> torch.Tensor:
        """A vector of that length, or else one number, with the model's type and device."""
        dtype, device = model.dtype, model.device
        with self._mode:
            return torch.empty([self._length] * is_flat, dtype=dtype, device=device)
