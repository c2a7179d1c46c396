"""What each run showed, and the two side by side: a table and advice, and the same as data."""

import math
import os
import platform
import statistics
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ...kernels.ascend import stacks
from ...kernels.notices import memory_text


@dataclass
class Step:
    seconds: float
    launches: int
    bytes: int
    loss: float | None
    is_steady: bool  # Not the first, and nothing was compiled during it.
    update_share: float  # The optimizer's share of the launches, or on a device of the time.
    is_update_compiled: bool


@dataclass
class Run:
    steps: list[Step] = field(default_factory=list)
    device: str = "cpu"
    device_bytes: int = 0
    fits: bool = True
    peak_bytes: int = 0
    resident_bytes: int = 0  # What was held at the end of a step.
    graphs: int = 0
    compile_seconds: float = 0.0
    reached_backend: bool = False
    uncompiled: list[str] = field(default_factory=list)
    note: str | None = None  # Why it ended before its last step.
    error: str | None = None
    output: str = ""


_PACKAGES = "torch-ascend-backend torch torch-npu triton-ascend transformers peft accelerate"
_USABLE = 0.95  # CANN and the driver keep about the rest of a chip's memory from a job.
_SHOWN_PLACES = 3


def _typical(run: Run, other: Run) -> list[Step]:
    """The same steps of both runs, since batches differ, and if possible none that compiled."""
    pairs = list(zip(run.steps, other.steps or run.steps))
    steady = [own for own, twin in pairs if own.is_steady and twin.is_steady]
    return steady or [own for own, _ in pairs[-1:]]


def _figures(run: Run, other: Run, is_simulated: bool) -> dict[str, float]:
    found: dict[str, float] = {"peak_bytes": run.peak_bytes, "graphs": run.graphs}
    found["compile_seconds"] = round(run.compile_seconds, 1)
    if steps := _typical(run, other):
        if is_simulated:
            found |= {"launches": steps[-1].launches, "bytes": steps[-1].bytes}
        else:
            found["seconds"] = statistics.median(step.seconds for step in steps)
        if run.device_bytes and (per_batch := run.peak_bytes - run.resident_bytes) > 0:
            room = _USABLE * run.device_bytes - run.resident_bytes
            most = math.inf if run.fits else 0.9
            found["batch_room"] = round(min(max(room, 0) / per_batch, most), 2)
    return found


def data(eager: Run, compiled: Run, is_simulated: bool) -> dict[str, object]:
    """No tensor, path or line of the user's is in it, so it can be sent as it is."""

    def way(run: Run, other: Run) -> dict[str, object]:
        keys = ("launches", "bytes") if is_simulated else ("seconds",)
        found = {"fits": run.fits, "steps": len(run.steps), **dict.fromkeys(keys)}
        if not is_simulated:
            found["step_seconds"] = [step.seconds for step in run.steps]  # type: ignore[assignment]
            found["losses"] = [step.loss for step in run.steps]  # type: ignore[assignment]
        return {**found, **_figures(run, other, is_simulated)}

    versions = {"python": platform.python_version(), "machine": platform.machine()}
    versions |= {name: own for name in _PACKAGES.split() if (own := stacks.installed(name))}
    if not is_simulated and (toolkit := os.environ.get("ASCEND_HOME_PATH")):
        versions["cann"] = os.path.basename(os.path.realpath(toolkit))
    where = {"simulated": is_simulated, "device": eager.device, "device_bytes": eager.device_bytes}
    ways = {"eager": way(eager, compiled), "compiled": way(compiled, eager)}
    return {**where, "versions": versions, **ways}


def text(eager: Run, compiled: Run, is_simulated: bool) -> str:
    before, after = _figures(eager, compiled, is_simulated), _figures(compiled, eager, is_simulated)
    rows = [("", "eager", "compiled", "")]

    def add(label: str, key: str, form: Callable[[float], str], has_change: bool = True) -> None:
        if key in before or key in after:
            old, new = (form(own[key]) if key in own else "-" for own in (before, after))
            is_known = has_change and before.get(key) and key in after
            change = f"{after[key] / before[key] - 1:+.0%}" if is_known else ""
            rows.append((label, old, new, change))

    add("launches a step", "launches", "{:,}".format)
    scale, unit = (1e9, "GB") if (after | before).get("bytes", 0) >= 1e9 else (1e6, "MB")
    add("bytes moved a step", "bytes", lambda count: f"{count / scale:,.1f} {unit}")
    add("time of a step", "seconds", lambda seconds: f"{1000 * seconds:,.1f} ms")
    label = "peak memory" if eager.device_bytes else "peak memory of the process"
    add(label, "peak_bytes", lambda size: memory_text(size, digits=1))
    if eager.device_bytes or not (eager.fits and compiled.fits):
        label = f"fits in {eager.device_bytes / 2**30:.0f} GiB" if eager.device_bytes else "fits"
        rows.append((label, "yes" if eager.fits else "NO", "yes" if compiled.fits else "NO", ""))
    add("largest batch, estimated", "batch_room", "{:,.1f} x this".format, has_change=False)
    rows.append(("graphs", "-", str(compiled.graphs), ""))
    rows.append(("compile time on this host", "-", f"{compiled.compile_seconds:.0f} s", ""))
    title = f"Measured on {'the CPU' if eager.device == 'cpu' else eager.device}."
    if is_simulated:
        title = f"Simulated {eager.device}: counts and memory, not from hardware. No step is timed."
    lines = [title, "", *(f"{a:<26}{b:>14}{c:>14}{d:>7}".rstrip() for a, b, c, d in rows)]
    if remarks := list(_remarks(eager, compiled, is_simulated)):
        lines += ["", *(textwrap.fill(remark, 100) for remark in remarks)]
    advice = list(_advice(compiled)) or ["Nothing was found."]
    wrap = textwrap.TextWrapper(100, "- ", "  ", break_long_words=False, break_on_hyphens=False)
    return "\n".join([*lines, "", "To gain more", *map(wrap.fill, advice)])


def _remarks(eager: Run, compiled: Run, is_simulated: bool) -> Iterator[str]:
    pairs = [(a.loss, b.loss) for a, b in zip(eager.steps, compiled.steps)]
    gaps = [abs(a - b) for a, b in pairs if a is not None and b is not None]
    if gaps and not is_simulated:
        gap = math.nan if any(map(math.isnan, gaps)) else max(gaps)
        yield f"The largest gap between the losses of {len(gaps)} steps is {gap:.2g}."
    if compiled.note and compiled.steps:
        yield f"Only {len(compiled.steps)} steps ran: {compiled.note}."
    if compiled.steps and not any(step.is_steady for step in compiled.steps):
        yield "Every step set up or compiled something, and the figures include that work."
    for way, run in (("eager", eager), ("compiled", compiled)):
        if is_simulated and not run.fits and run.peak_bytes < run.device_bytes:
            yield f"The {way} run fails below the chip's size, since its free memory is in pieces."
        if is_simulated and run.fits and run.peak_bytes > _USABLE * run.device_bytes:
            yield f"The {way} run only just fits, and on a real chip CANN keeps about 5%."


def _advice(compiled: Run) -> Iterator[str]:
    if not compiled.fits:
        yield "To make it fit, use a smaller batch with accumulation, or activation checkpointing."
    yield from (f"Not compiled: {place}." for place in compiled.uncompiled[:_SHOWN_PLACES])
    if not compiled.steps:
        return
    last = compiled.steps[-1]
    if len(compiled.steps) > 3 and not last.is_steady:
        yield "The last step still compiled. TORCH_LOGS=recompiles says why; try dynamic=True."
    if last.update_share > 0.1 and not last.is_update_compiled:
        remedy = 'Compile it too: optimizer.step = torch.compile(optimizer.step, backend="ascend")'
        yield f"The optimizer is {last.update_share:.0%} of the compiled step. {remedy}"
    if compiled.fits and 0.1 < compiled.peak_bytes / (compiled.device_bytes or math.inf) < 0.7:
        less = 'recompute less: options={"activation_memory": "auto"}'
        yield f"Memory is left over. Use a larger batch or, if the model is checkpointed, {less}"
