"""A comparison as text: a table, what qualifies its figures, and advice."""

import math
import textwrap
from collections.abc import Callable, Iterator
from functools import partial

from ..._common.notices import memory_text
from . import advice
from .figures import SLOWER_KERNELS, USABLE, Comparison, Side
from .records import Step

Row = tuple[str, str, str, str]  # A label, eager's figure, the compiled one, and the change.

_WIDTH = 100
_PARTS = {
    "matmul": "matmuls",
    "attention": "attention",
    "generated": "generated kernels",
    "other": "other operators",
    "launch": "starting launches",
}
# A count is shown in the largest of its units that leaves it at least 1.
_BYTE_UNITS = {1e6: "MB", 1e9: "GB"}
_FLOP_UNITS = {1e6: "MFLOP", 1e9: "GFLOP", 1e12: "TFLOP"}
_HIGHER_PEAK = 1.1  # Beyond this ratio, the first steps' peak gets a remark.
_KNOWN_ERROR = (
    "The modelled time is no measurement. It is arithmetic on published rates, leaves out "
    "communication and Python, and is 9 to 26% too fast on eight published throughputs. Nothing "
    "supports the speed that it gives generated kernels, so the range runs from their reaching "
    "all of the modelled bandwidth to half of it."
)


def text(comparison: Comparison) -> str:
    rows = [("", "eager", "compiled", "")]
    rows += _counts(comparison) if comparison.is_simulated else _timings(comparison)
    rows += _padding(comparison)
    rows += _memory(comparison)
    rows.append(("graphs", "-", str(comparison.compiled.run.graphs), ""))
    compiling = f"{comparison.compiled.run.compile_seconds:.0f} s"
    rows.append(("compile time on this host", "-", compiling, ""))

    lines = [_title(comparison), "", *_aligned(rows)]
    if remarks := list(_remarks(comparison)):
        lines += ["", *(textwrap.fill(remark, _WIDTH) for remark in remarks)]
    bullets = textwrap.TextWrapper(
        _WIDTH,
        initial_indent="- ",
        subsequent_indent="  ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    suggestions = advice.ranked(comparison) or ["Nothing was found."]
    return "\n".join([*lines, "", "To gain more", *map(bullets.fill, suggestions)])


def _title(comparison: Comparison) -> str:
    run = comparison.eager.run
    rank = f", one rank of {run.ranks}" if run.ranks > 1 else ""
    if comparison.is_simulated:
        return f"Simulated {run.device}{rank}: counts and a model, not from hardware."
    return f"Measured on {'the CPU' if run.device == 'cpu' else run.device}{rank}."


def _aligned(rows: list[Row]) -> Iterator[str]:
    label_width, *widths = (max(map(len, column)) for column in zip(*rows))
    for label, *cells in rows:
        figures = (cell.rjust(width) for cell, width in zip(cells, widths))
        yield "   ".join([label.ljust(label_width), *figures]).rstrip()


def _row(
    comparison: Comparison,
    label: str,
    figure: Callable[[Side], float | None],
    form: Callable[[float], str],
    has_change: bool = True,
) -> Iterator[Row]:
    """The row, unless neither run has the figure."""
    before = figure(comparison.eager)
    after = figure(comparison.compiled)
    if before is None and after is None:
        return
    eager_cell = "-" if before is None else form(before)
    compiled_cell = "-" if after is None else form(after)
    change = ""
    if has_change and before and after is not None:
        change = _change(before, after)
    yield label, eager_cell, compiled_cell, change


def _change(before: float, after: float) -> str:
    return f"{round(100 * (after / before - 1)):+}%"


def _counts(comparison: Comparison) -> Iterator[Row]:
    row = partial(_count_row, comparison)
    yield from row("launches a step", lambda step: step.launches)
    yield from row("bytes moved a step", lambda step: step.cost.bytes_moved, _BYTE_UNITS)
    yield from row("arithmetic a step", lambda step: step.cost.flops, _FLOP_UNITS)
    if comparison.eager.run.ranks > 1:
        yield from row("bytes sent a step", lambda step: step.collective_bytes, _BYTE_UNITS)
    yield from _modelled_time(comparison)


def _count_row(
    comparison: Comparison,
    label: str,
    count: Callable[[Step], int],
    units: dict[float, str] | None = None,
) -> Iterator[Row]:
    """Both counts are shown in the unit that suits the larger."""

    def figure(side: Side) -> int | None:
        return count(side.step) if side.step else None

    if units is None:
        return _row(comparison, label, figure, "{:,}".format)
    larger = max(figure(comparison.eager) or 0, figure(comparison.compiled) or 0)
    unit = max((size for size in units if size <= larger), default=min(units))
    return _row(comparison, label, figure, lambda value: f"{value / unit:,.1f} {units[unit]}")


def _modelled_time(comparison: Comparison) -> Iterator[Row]:
    before = comparison.eager.modelled_seconds()
    best = comparison.compiled.modelled_seconds()
    worst = comparison.compiled.modelled_seconds(SLOWER_KERNELS)
    if before is None or best is None or worst is None:
        return

    decimals = 0 if before >= 0.1 else 1

    def number(seconds: float) -> str:
        return f"{1000 * seconds:,.{decimals}f}"

    def milliseconds(seconds: float) -> str:
        return f"{number(seconds)} ms"

    span = _range(number(best), number(worst)) + " ms"
    change = _range(_change(before, best), _change(before, worst))
    yield "modelled time of a step", milliseconds(before), span, change
    for part, label in _PARTS.items():
        figure = partial(_device_seconds, part)
        yield from _row(comparison, f"  {label}", figure, milliseconds, has_change=False)
    if _idle_seconds(comparison.eager) or _idle_seconds(comparison.compiled):
        label = "  waiting for the host"
        yield from _row(comparison, label, _idle_seconds, milliseconds, has_change=False)


def _range(low: str, high: str) -> str:
    return low if low == high else f"{low} to {high}"


def _device_seconds(part: str, side: Side) -> float | None:
    return side.step.cost.device_seconds()[part] if side.step else None


def _idle_seconds(side: Side) -> float | None:
    return side.step.cost.idle_seconds if side.step else None


def _timings(comparison: Comparison) -> Iterator[Row]:
    def milliseconds(seconds: float) -> str:
        return f"{1000 * seconds:,.1f} ms"

    return _row(comparison, "time of a step", lambda side: side.seconds, milliseconds)


def _padding(comparison: Comparison) -> Iterator[Row]:
    if share := comparison.eager.run.padding_share:
        after = "skipped" if comparison.compiled.run.skips_padding else f"{share:.0%}"
        yield "tokens that are padding", f"{share:.0%}", after, ""


def _memory(comparison: Comparison) -> Iterator[Row]:
    runs = (comparison.eager.run, comparison.compiled.run)
    device_bytes = runs[0].device_bytes
    label = "peak memory" if device_bytes else "peak memory of the process"
    yield from _row(comparison, label, lambda side: side.peak_bytes, _memory_text)
    if device_bytes or not all(run.fits for run in runs):
        label = f"fits in {device_bytes / 2**30:.0f} GiB" if device_bytes else "fits"
        before, after = ("yes" if run.fits else "NO" for run in runs)
        yield label, before, after, ""
    label = "largest batch, estimated"
    form = "{:,.1f} x this".format
    yield from _row(comparison, label, lambda side: side.batch_room, form, has_change=False)


def _memory_text(size: float) -> str:
    return memory_text(size, digits=1)


def _remarks(comparison: Comparison) -> Iterator[str]:
    eager = comparison.eager.run
    compiled = comparison.compiled.run
    if not comparison.is_simulated:
        yield from _on_losses(comparison)
    elif comparison.compiled.modelled_seconds() is not None:
        yield _KNOWN_ERROR
    elif compiled.steps:
        yield f"No time is modelled, since the rates of the {eager.device} are not published."

    if comparison.devices and eager.ranks < comparison.devices:
        yield f"The command started ranks on only {eager.ranks} of {comparison.devices} devices."
    if compiled.steps and compiled.fits and not compiled.is_complete:
        yield f"The command ended after {len(compiled.steps)} steps."
    if compiled.steps and not any(step.is_steady for step in comparison.compiled.steps):
        yield "Every step set up or compiled something, and the figures include that work."
    yield from _on_memory("eager", comparison.eager, comparison.is_simulated)
    yield from _on_memory("compiled", comparison.compiled, comparison.is_simulated)


def _on_losses(comparison: Comparison) -> Iterator[str]:
    pairs = zip(comparison.eager.run.steps, comparison.compiled.run.steps)
    gaps = [
        abs(eager.loss - compiled.loss)
        for eager, compiled in pairs
        if eager.loss is not None and compiled.loss is not None
    ]
    if gaps:
        gap = math.nan if any(map(math.isnan, gaps)) else max(gaps)
        yield f"The largest gap between the losses of {len(gaps)} steps is {gap:.2g}."


def _on_memory(name: str, side: Side, is_simulated: bool) -> Iterator[str]:
    run = side.run
    if run.device_bytes and run.peak_bytes > _HIGHER_PEAK * side.peak_bytes:
        yield f"In its first steps, the {name} run reached {_memory_text(run.peak_bytes)}."
    if not is_simulated:
        return
    if not run.fits and run.peak_bytes < run.device_bytes:
        yield f"The {name} run fails below the chip's size, since its free memory is fragmented."
    if run.fits and run.peak_bytes > USABLE * run.device_bytes:
        yield f"The {name} run only just fits, and on a real chip CANN keeps about 5%."
