"""Runs a kernel for each row of a table of tensors: on an NPU, in one launch."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._codegen.program import KernelPlan, Program
from .._options import Options
from ..fx_passes.fusion.groups import Table
from ..kernels.schedule.build import Scratch
from ..kernels.target import BuildError, Launcher
from . import npu_device
from .kernel_site import KernelSite
from .support import obstacle_to_kernels

Columns = Sequence[Sequence[Any]]  # For each input of the kernel, a tensor or a float a row.

_SAMPLE = (1 << 17) - 3  # Elements: tiles for many cores, and a ragged end.


def site_for(
    program: Program,
    plan: KernelPlan,
    launcher: Launcher | BuildError,
    namespace: dict[str, Any],
    options: Options,
) -> KernelSite:
    if plan.table is None:
        return KernelSite(program, plan, launcher, namespace, options)
    # The time of one row says nothing of the launches that a table saves.
    site = KernelSite(program, plan, launcher, namespace, dataclasses.replace(options, tune=False))
    namespace[f"kernel_{plan.number}_table"] = _TableSite(site, plan.table, namespace)
    return site


class _TableSite:
    """The kernel's own site checks it on a copy of part of one row, so that takes little memory."""

    def __init__(self, site: KernelSite, table: Table, namespace: dict[str, Any]) -> None:
        self._site, self._table, self._namespace = site, table, namespace

    def __call__(self, *columns: Sequence[Any]) -> tuple[Tensor, ...]:
        table, device = self._table, self._site.plan.device
        rows = len(columns[table.flat[0]])
        columns = tuple(own if len(own) == rows else [own[0]] * rows for own in columns)
        lengths = [x.numel() for x in columns[table.flat[0]]]
        results = [torch.empty(rows, dtype=dtype, device=device) for dtype in table.results]
        # A replay would not follow the gradients to their new addresses.
        can_launch = not npu_device.is_capturing(device) and self._are_fit(columns)
        if can_launch and not self._site.is_settled:
            self._try_sample(columns, lengths)
        if can_launch and not self._site.replaced_because:
            self._launch(columns, lengths, results)
        else:
            for row, arguments in enumerate(zip(*columns, lengths)):
                for result, value in zip(results, self._function("original")(*arguments)):
                    result[row] = value
        return tuple(results)

    def _function(self, role: str) -> Callable[..., Any]:
        function: Callable[..., Any] = self._namespace[f"{role}_{self._site.plan.number}"]
        return function

    def _are_fit(self, columns: Columns) -> bool:
        """Dynamo's guards vouch for layouts, but not for formats or for what eager computed."""
        for key, buffer in zip(self._table.buffers, self._site.plan.kernel.buffers):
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
        self._function("kernel")(*row, length)

    def _launch(self, columns: Columns, lengths: list[int], results: list[Tensor]) -> None:
        buffers = list(self._buffers(columns, len(lengths), iter(results)))
        scalars = [_floats(columns[position]) for position in self._table.scalars]
        run = self._function("run")
        if run_rows := getattr(run, "run_rows", None):
            run_rows(buffers, lengths, scalars)
        else:
            for arguments in zip(*buffers, lengths, *scalars):
                run(*arguments)

    def _buffers(
        self, columns: Columns, rows: int, results: Iterator[Tensor]
    ) -> Iterator[Sequence[Tensor] | Tensor]:
        for key in self._table.buffers:
            if isinstance(key, Scratch):
                dtype = getattr(torch, key.dtype)
                yield torch.empty(rows, key.elements, dtype=dtype, device=self._site.plan.device)
            else:
                yield next(results) if key is None else columns[key]


def _floats(column: Sequence[Tensor | float]) -> list[float]:
    if all(x is column[0] for x in column):
        return [float(column[0])] * len(column)
    return list(map(float, column))
