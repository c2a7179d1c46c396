"""Runs a kernel for each row of a table of tensors: on an NPU, in one launch."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._codegen.program import KernelPlan, Program
from ..fx_passes.graph.context import Options
from ..kernels.schedule.build import Scratch
from ..kernels.target import Loaded
from . import npu_device
from .kernel_site import KernelSite, Names
from .support import obstacle_to_kernels

Columns = Sequence[Sequence[Any]]  # For each input of the kernel, a tensor or a float a row.

_SAMPLE = (1 << 17) - 3  # Elements: tiles for many cores, and a ragged end.


class TableSite(KernelSite):
    """Its kernel is checked on a copy of part of one row, so that takes little memory."""

    def __init__(
        self, program: Program, plan: KernelPlan, launcher: Loaded, names: Names, options: Options
    ) -> None:
        # The time of one row says nothing of the launches that a table saves.
        super().__init__(program, plan, launcher, names, dataclasses.replace(options, tune=False))
        assert plan.table
        self._table, names[f"kernel_{plan.number}_table"] = plan.table, self

    def __call__(self, *columns: Sequence[Any]) -> tuple[Tensor, ...]:
        table, device = self._table, self.plan.device
        rows = len(columns[table.flat[0]])
        columns = tuple(own if len(own) == rows else [own[0]] * rows for own in columns)
        lengths = [x.numel() for x in columns[table.flat[0]]]
        results = [torch.empty(rows, dtype=dtype, device=device) for dtype in table.results]
        # A replay would not follow the gradients to their new addresses.
        can_launch = not npu_device.is_capturing(device) and self._are_fit(columns)
        if can_launch and not self.is_settled:
            self._try_sample(columns, lengths)
        if can_launch and not self.replaced_because:
            self._launch_rows(columns, lengths, results)
        else:
            for row, arguments in enumerate(zip(*columns, lengths)):
                for result, value in zip(results, self._original(*arguments)):
                    result[row] = value
        return tuple(results)

    def _are_fit(self, columns: Columns) -> bool:
        """Dynamo's guards vouch for layouts, but not for formats or for what eager computed."""
        for key, buffer in zip(self._table.buffers, self.plan.kernel.buffers):
            dtype = getattr(torch, buffer.dtype)
            tensors = columns[key] if isinstance(key, int) else ()
            if any(x.dtype is not dtype or obstacle_to_kernels(x) for x in tensors):
                return False
        return True

    def _try_sample(self, columns: Columns, lengths: list[int]) -> None:
        longest = max(lengths)
        row, length = [own[lengths.index(longest)] for own in columns], min(longest, _SAMPLE)
        for position in self._table.flat:
            row[position] = row[position].detach().as_strided([length], [1]).clone()
        self._names[f"kernel_{self.plan.number}"](*row, length)

    def _launch_rows(self, columns: Columns, lengths: list[int], results: list[Tensor]) -> None:
        buffers, unused = list[Any](), iter(results)
        for key in self._table.buffers:
            if isinstance(key, Scratch):
                shape, dtype = (len(lengths), key.elements), getattr(torch, key.dtype)
                buffers.append(torch.empty(shape, dtype=dtype, device=self.plan.device))
            else:
                buffers.append(next(unused) if key is None else columns[key])
        scalars = [_floats(columns[position]) for position in self._table.scalars]
        run = self._names[f"run_{self.plan.number}"]
        if run_rows := getattr(run, "run_rows", None):
            run_rows(buffers, lengths, scalars)
        else:
            for arguments in zip(*buffers, lengths, *scalars):
                run(*arguments)


def _floats(column: Sequence[Tensor | float]) -> list[float]:
    if all(x is column[0] for x in column):
        return [float(column[0])] * len(column)
    return list(map(float, column))
