"""Sorts rows of tensors into tables, and gets each table's kernel ready before any of them runs."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from .. import _targets
from .._codegen.dump import Dump
from .._codegen.generate import generate
from .._common.bugs import report_bug
from .._common.notices import Cause, Reason
from .._runtime import npu_device, recordings
from .._runtime.checking import consensus
from .._runtime.loading import LoadedProgram
from .._runtime.table_site import TableSite
from .._torch_private import real_tensors, shapes_of
from ..fx_passes.fusion.table_kernel import table_of_whole_graph
from ..fx_passes.graph.context import Context, Options
from . import memory
from .formulas import Formula


class Row:
    """The arguments of a formula, for one weight."""

    def __init__(self, formula: Formula, vectors: list[Tensor], numbers: list[Tensor]) -> None:
        self.formula = formula
        self.vectors = vectors
        self.numbers = numbers
        self.parts = memory.local_parts(vectors)  # What this rank holds of each vector.

    def kind(self) -> Hashable:
        """Equal for the rows that one kernel serves."""
        first = self.parts[0]
        return self.formula, first.dtype, first.device, *[x.dtype for x in self.numbers]


def unfit_rows(rows: Iterable[Row]) -> dict[Row, str]:
    """Those whose tensors no kernel can walk as vectors, each with why."""
    unfit = {}
    for row in rows:
        if why := memory.why_not_vectors(row.vectors, row.parts):
            unfit[row] = why
    return unfit


@functools.lru_cache(1024)
def host_number(value: float) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device="cpu")


@dataclass(frozen=True)
class _Kernel:
    loaded: LoadedProgram
    site: TableSite
    taken: list[int]  # Which of a row's arguments it reads.


class Table:
    """Rows of one kind, which one launch serves."""

    def __init__(self, rows: list[Row], kernel: _Kernel) -> None:
        self.rows = rows
        self._kernel = kernel
        columns = list(zip(*(row.parts + row.numbers for row in rows)))
        self._columns = [columns[position] for position in kernel.taken]

    def prepare(self) -> Reason | None:
        """Build and check the kernel, on copies. Gives why it cannot be used."""
        self._kernel.site.prepare(self._columns)
        return self._kernel.site.replaced_because

    def launch(self) -> tuple[Tensor, ...]:
        kernel = self._kernel
        positions = [kernel.taken[number] for number in kernel.site.plan.updated]
        written = [row.vectors[position] for row in self.rows for position in positions]
        for recording in recordings.active:
            recording.before_write(written)
            recording.runs.append(kernel.loaded)
        results = kernel.site.launch(self._columns)
        # So that autograd notices, as in eager, if a graph that saved a weight is used again.
        torch.autograd.graph.increment_version(written)
        return results


class Kernels:
    """The kernels of one compiled update, each made when a row first needs it."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._made: dict[Hashable, _Kernel | Reason] = {}

    def tables_for(self, rows: Iterable[Row]) -> tuple[list[Table], dict[Row, Reason]]:
        """Tables that are ready to launch, and the rows that have no kernel. Nothing is changed."""
        alike: dict[Hashable, list[Row]] = defaultdict(list)
        for row in rows:
            alike[row.kind()].append(row)
        tables: list[Table] = []
        refused: dict[Row, Reason] = {}
        for kind, members in alike.items():
            table = self._table(kind, members)
            if isinstance(table, Table):
                tables.append(table)
            else:
                refused |= dict.fromkeys(members, table)
        return tables, refused

    def _table(self, kind: Hashable, rows: list[Row]) -> Table | Reason:
        if npu_device.is_capturing(rows[0].vectors[0].device):
            return Cause.UNSUPPORTED.because("a replay would not follow gradients that move")
        if kind not in self._made:
            self._made[kind] = self._kernel_on_every_rank(rows[0])
        kernel = self._made[kind]
        if isinstance(kernel, Reason):
            return kernel
        table = Table(rows, kernel)
        return table.prepare() or table

    def _kernel_on_every_rank(self, row: Row) -> _Kernel | Reason:
        try:
            kernel = _kernel_for(row, self._options)
        except Exception as error:
            if self._options.strict or isinstance(error, Warning | consensus.RanksDisagree):
                raise
            kernel = report_bug(error, f"making the kernel {row.formula.name}", "it runs in eager")
        first = row.vectors[0]
        subject = repr((row.formula, first.dtype, first.device.type, self._options.disable))
        objection = kernel if isinstance(kernel, Reason) else None
        return consensus.agreed_objection(subject, objection, updates=True) or kernel


def _kernel_for(row: Row, options: Options) -> _Kernel | Reason:
    if disabled := [name for name in ("many_tensors", "fuse") if name in options.disable]:
        return Cause.DISABLED.because(f"the {disabled[0]} pass is disabled")
    first = row.vectors[0]
    target = _targets.target_for(first.device, options.strict)
    if isinstance(target, str):
        return Cause.NO_TARGET.because(target)

    def run_in_place(*arguments: Tensor) -> Tensor | None:
        result = row.formula.run(*arguments)
        if isinstance(result, Tensor):
            return result
        rounded = [(tensor, value.to(tensor.dtype)) for tensor, value in result]
        for tensor, value in rounded:
            tensor.copy_(value)
        return None

    with real_tensors():
        vectors = [torch.empty(2, dtype=first.dtype, device=first.device) for _ in row.vectors]
        numbers = [torch.empty((), dtype=x.dtype, device=x.device) for x in row.numbers]
        module = make_fx(run_in_place, tracing_mode="fake")(*vectors, *numbers)
        context = Context("forward", shapes_of(module), lambda _: target, {}, options)
        taken = table_of_whole_graph(module.graph, context)
        if taken is None:
            return Cause.DECLINED.because("no one kernel can do it for every tensor")
        program = generate(module.graph, context)

    (plan,) = program.kernels
    plan.kernel = dataclasses.replace(plan.kernel, name=f"fused_{row.formula.name}_each_0")
    program.rewrites = []
    Dump(options.dump_dir, "forward").program(program)
    loaded = LoadedProgram(program, dataclasses.replace(options, replay=False))
    (site,) = loaded.sites
    assert isinstance(site, TableSite)
    return _Kernel(loaded, site, taken)


def note_eager(what: str, reasons: Sequence[Reason]) -> None:
    """Tell `explain` of the rows that were left to torch."""
    for reason in dict.fromkeys(reasons):
        recordings.note_eager(what, "forward", reason)
