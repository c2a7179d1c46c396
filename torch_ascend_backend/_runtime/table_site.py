"""Runs a kernel for each row of a table of tensors: on an NPU, in one launch."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.ascend.table import NpuTableTarget
from ..kernels.schedule.build import Scratch
from ..kernels.target import Loaded
from . import npu_device
from .checking import verification
from .checking.reference import Arguments
from .kernel_site import KernelSite
from .support import obstacle_to_kernels

Columns = Sequence[Sequence[Any]]  # For each input of the kernel, a tensor or a float a row.

_SAMPLE = (1 << 17) - 3  # Elements: tiles for many cores, and a ragged end.
# Of the rows that check the table itself. A few are long enough to be shared among cores.
_CHECKED_LENGTHS = (3, 64, 1, 1001, 17, 256, 130, 8, 33, 500, 2, 96, 7, 20_011, 40)
_MORE_ROWS_THAN_CORES = 9


class TableSite(KernelSite):
    """Its kernel is checked on a copy of part of one row, so that takes little memory."""

    _is_tunable = False  # The time of one row says nothing of the launches that a table saves.

    def _bind(self, launcher: Loaded) -> None:
        super()._bind(launcher)
        assert self.plan.table
        self._table = self.plan.table
        self._is_built = self.plan.target.name == "c"  # Triton builds at the first launch.
        self._names[f"kernel_{self.plan.number}_table"] = self

    def __call__(self, *given: Sequence[Any]) -> tuple[Tensor, ...]:
        """A column that all rows share is given as one item."""
        rows = len(given[self._table.flat[0]])
        columns = [column if len(column) == rows else [column[0]] * rows for column in given]
        # A replay would not follow the gradients to their new addresses.
        if npu_device.is_capturing(self.plan.device) or not self._are_fit(columns):
            return self._run_originals(columns)
        self.prepare(columns)
        if self.replaced_because or self._interrupts.is_pending:
            return self._run_originals(columns)
        return self.launch(columns)

    def prepare(self, columns: Columns) -> None:
        """Build and check the kernel, if that is still to do. Nothing in `columns` changes."""
        if self.replaced_because or (self.is_settled and self._is_built):
            return
        lengths = self._lengths(columns)
        longest = max(lengths)
        if not longest:
            return
        length = min(longest, _SAMPLE)
        sample = [column[lengths.index(longest)] for column in columns]
        for position in self._table.flat:
            sample[position] = sample[position].detach().as_strided([length], [1]).clone()
        self._names[f"kernel_{self.plan.number}"](*sample, length)
        self._is_built = not self._interrupts.is_pending

    def launch(self, columns: Columns) -> tuple[Tensor, ...]:
        """Each result is a vector with one number for each row."""
        lengths = self._lengths(columns)
        rows = len(lengths)
        results = [self._empty([rows], dtype) for dtype in self._table.results]
        if not results and not any(lengths):
            return ()
        buffers: list[Any] = []
        unused_results = iter(results)
        for key in self._table.buffers:
            if isinstance(key, Scratch):
                buffers.append(self._empty([rows, key.elements], getattr(torch, key.dtype)))
            else:
                buffers.append(next(unused_results) if key is None else columns[key])
        scalars = [_floats(columns[position]) for position in self._table.scalars]

        run = self._names[f"run_{self.plan.number}"]
        if run_rows := getattr(run, "run_rows", None):
            run_rows(buffers, lengths, scalars)
        else:
            for arguments in zip(*buffers, lengths, *scalars):
                run(*arguments)
        return tuple(results)

    def _lengths(self, columns: Columns) -> list[int]:
        return [x.numel() for x in columns[self._table.flat[0]]]

    def _empty(self, shape: list[Any], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.plan.device)

    def _run_originals(self, columns: Columns) -> tuple[Tensor, ...]:
        results = [self._original(*row) for row in zip(*columns, self._lengths(columns))]
        return tuple(torch.stack(column) for column in zip(*results))

    def _are_fit(self, columns: Columns) -> bool:
        """Dynamo's guards vouch for layouts, but not for formats or for what eager computed."""
        for key, buffer in zip(self._table.buffers, self.plan.kernel.buffers):
            dtype = getattr(torch, buffer.dtype)
            tensors = columns[key] if isinstance(key, int) else ()
            if any(x.dtype is not dtype or obstacle_to_kernels(x) for x in tensors):
                return False
        return True

    def _find_mismatch(self, args: Arguments) -> str | None:
        mismatch = super()._find_mismatch(args)
        target = self.plan.target
        if mismatch or not isinstance(target, NpuTableTarget):
            return mismatch
        return self._find_mismatch_in_rows(args[:-1], target.cores + _MORE_ROWS_THAN_CORES)

    def _find_mismatch_in_rows(self, sample: Arguments, rows: int) -> str | None:
        """One row gives each core one line of the table. In a real table each loops over several.

        The rows are made from the sample. They lie end to end in one vector for each column, so
        that they can be checked as any kernel's arguments are.
        """
        flat = self._table.flat
        lengths = [_CHECKED_LENGTHS[row % len(_CHECKED_LENGTHS)] for row in range(rows)]

        def columns_of(joined: Arguments) -> Columns:
            columns: list[Sequence[Any]] = []
            for position, x in enumerate(joined):
                if not isinstance(x, Tensor):
                    columns.append([x] * rows)
                else:
                    columns.append(x.split(lengths) if position in flat else x.unbind())
            return columns

        joined = [
            _repeated(x, sum(lengths)) if position in flat else _varied(x, rows)
            for position, x in enumerate(sample)
        ]
        mismatch = verification.find_mismatch(
            lambda *args: self.launch(columns_of(args)),
            lambda *args: self._run_originals(columns_of(args)),
            # The sample has been probed for what particular operators get wrong.
            dataclasses.replace(self.plan, operators=[]),
            joined,
        )
        return mismatch and f"in a table of {rows} rows, {mismatch}"


def _repeated(vector: Any, length: int) -> Tensor:
    copies = math.ceil(length / len(vector))
    return vector.cpu().repeat(copies)[:length].to(vector.device)


def _varied(number: Any, rows: int) -> Any:
    """A little smaller in some rows, so that a core that reads another row's number is seen."""
    if not isinstance(number, Tensor):
        return number
    factors = 1 - torch.arange(rows, device="cpu") % 4 / 16
    return (number.detach().cpu() * factors).to(number.dtype).to(number.device)


def _floats(column: Sequence[Tensor | float]) -> list[float]:
    """Most rows share their numbers, and reading a tensor is slow, so each is read once."""
    distinct = dict(zip(map(id, column), column))
    values = {identity: float(x) for identity, x in distinct.items()}
    return list(map(values.__getitem__, map(id, column)))
