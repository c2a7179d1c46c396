"""Times a training step in eager, under Inductor and under this backend, in one process."""

from __future__ import annotations

import argparse
import dataclasses
import json
import platform
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import first_step
import measure
import torch
import workloads
from workloads import Setting, Workload

from torch_ascend_backend import _targets
from torch_ascend_backend.simulator.session import is_simulated

VARIANTS = {
    "fp32": (Setting(), False),
    "bf16": (Setting(dtype=torch.bfloat16), False),
    "dynamic": (Setting(), True),
    "x10": (Setting(scale=10), False),
}
GROUPS = {"kernels": workloads.KERNELS, "models": workloads.MODELS, "recipes": workloads.RECIPES}
WORKLOADS = {build.__name__: build for group in GROUPS.values() for build in group}
# A CPU with no bf16 instructions takes minutes over the head's matmuls in that type.
ONLY_IN = {"head_and_loss": ("fp32", "dynamic"), "lora": ("bf16",)}
Results = tuple[torch.Tensor, ...]
Row = dict[str, Any]


def require_eagers_results(got: Results, want: Results, dtype: torch.dtype) -> None:
    """By norm, since single bf16 cells differ when eager rounds at every operator and we do not."""
    largest = max(x.float().norm().item() for x in want[1:] or want)
    for ours, eager in zip(got, want, strict=True):
        tolerance = 1e-3 if dtype == torch.float32 else 6e-2
        error = (ours.float() - eager.float()).norm().item()
        if not error <= tolerance * max(eager.float().norm().item(), 1e-2 * largest):
            raise AssertionError(f"differs from eager by {error:.3g}")


def steps_of(workload: Workload, dynamic: bool, on: Setting) -> dict[str, Callable[[], Any]]:
    steps, want = {"eager": workload.step}, workload.step()
    for backend, options in (("inductor", None), ("ascend", {"strict": True})):
        compiled = torch.compile(
            workload.function, backend=backend, dynamic=dynamic, options=options
        )
        try:
            require_eagers_results(workload.step(compiled), want, on.dtype)
        except Exception as error:
            if backend == "ascend" or on.device == "cpu":
                raise
            print(f"  torch_npu's Inductor did not run: {str(error).splitlines()[0][:100]}")
            continue
        steps[backend] = partial(workload.step, compiled)
    return steps


def kernel_shares(workload: Workload, bandwidth: float) -> dict[str, Row]:
    """Each kernel's time in a step, and its bytes a second as a share of the memory bandwidth."""
    host, repeats = measure.TimedHost(), 5
    torch._dynamo.reset()
    with (
        mock.patch.object(_targets, "HostTarget", lambda: host),
        mock.patch("torch_ascend_backend._runtime.graph_cache.key_for", return_value=None),
    ):
        compiled = torch.compile(workload.function, backend="ascend")
        for _ in range(2):
            host.launches.clear()
            for _ in range(repeats):
                workload.step(compiled)
    totals = {name: [sum(part) for part in zip(*own)] for name, own in host.launches.items()}
    return {
        name: {"ms": 1e3 * seconds / repeats, "bandwidth_share": moved / seconds / bandwidth}
        for name, (moved, seconds) in totals.items()
    }


def peak_megabytes(step: Callable[[], Any]) -> float:
    torch.npu.reset_peak_memory_stats()
    step()
    return torch.npu.max_memory_allocated() / 2**20


def run(name: str, variant: str, settings: argparse.Namespace, bandwidth: float) -> Row:
    setting, dynamic = VARIANTS[variant]
    torch._dynamo.reset()
    torch.manual_seed(0)
    setting = dataclasses.replace(setting, device=settings.device)
    workload = WORKLOADS[name](setting)
    steps, on_npu = steps_of(workload, dynamic, setting), settings.device == "npu"
    wait = torch.npu.synchronize if on_npu else lambda: None
    timings = measure.interleaved(
        steps, settings.seconds * (4 if name not in names_in("kernels") else 1), wait
    )
    row: Row = {"workload": name, "variant": variant}
    row["timings"] = {who: dataclasses.asdict(timing) for who, timing in timings.items()}
    row["speedup"] = {
        who: timing.median_ms / timings["ascend"].median_ms
        for who, timing in timings.items()
        if who != "ascend"
    }
    cells = [f"{who} {t.median_ms:8.3f} ms ±{t.spread:4.0%}" for who, t in timings.items()]
    cells += [f"{ratio:5.2f}x {who}" for who, ratio in row["speedup"].items()]
    print(f"{variant:8}{name:15}{'  '.join(cells)}", flush=True)
    if on_npu:
        row["peak_mb"] = {who: peak_megabytes(step) for who, step in steps.items()}
        print(
            f"{'':23}peak memory:", *(f"{who} {mb:.0f} MiB" for who, mb in row["peak_mb"].items())
        )
    elif variant == "fp32":
        row["kernels"] = kernel_shares(workload, bandwidth)
        for kernel, own in row["kernels"].items():
            print(
                f"{'':10}{kernel:46}{own['ms']:8.3f} ms {own['bandwidth_share']:5.0%} of bandwidth"
            )
    return row


def names_in(group: str) -> list[str]:
    return [build.__name__ for build in GROUPS[group]]


def summarise(rows: list[Row]) -> None:
    for variant in VARIANTS:
        for group in GROUPS:
            own = [r for r in rows if r["variant"] == variant and r["workload"] in names_in(group)]
            for who in ("eager", "inductor"):
                if ratios := [row["speedup"][who] for row in own if who in row["speedup"]]:
                    mean = statistics.geometric_mean(ratios)
                    print(
                        f"{variant:8}{len(ratios)} {group:8}against {who:9}"
                        f"geometric mean {mean:.2f}x, least {min(ratios):.2f}x"
                    )


def chart(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.5 + 0.35 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for shift, who in ((-0.2, "eager"), (0.2, "inductor")):
        ratios = [row["speedup"].get(who, 0) for row in rows]
        axes.barh([n + shift for n in range(len(rows))], ratios, 0.4, label=f"against {who}")
    axes.set_yticks(range(len(rows)), [f"{row['workload']}, {row['variant']}" for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="times as fast", ylim=(len(rows) - 0.4, -0.6))
    axes.set_title(title, fontsize=9)
    axes.legend()
    figure.savefig(path, dpi=120)


def hardware(device: str) -> str:
    if device == "npu":
        import torch_npu  # noqa: F401

        simulated = " SIMULATED on the CPU: these are not device timings" * is_simulated()
        return torch.npu.get_device_name(0) + simulated
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return f"{(names or [platform.machine()])[0]}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "npu"), default="cpu")
    parser.add_argument("--workloads", nargs="*", choices=[*GROUPS, *WORKLOADS], default=GROUPS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seconds", type=float, default=3, help="of timing, for a kernel workload")
    parser.add_argument("--no-first-step", action="store_true", help="skip the compile times")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    settings = parser.parse_args()
    names = [n for own in settings.workloads for n in (names_in(own) if own in GROUPS else [own])]

    warnings.simplefilter("ignore", FutureWarning)
    measure.keep_freed_memory()
    title, on_cpu = (
        f"{hardware(settings.device)}, torch {torch.__version__}",
        settings.device == "cpu",
    )
    bandwidth = measure.memory_bandwidth() if on_cpu else 0.0
    print(title + f", memory bandwidth {bandwidth / 1e9:.1f} GB/s" * on_cpu, flush=True)
    rows = [
        run(name, variant, settings, bandwidth)
        for variant in settings.variants
        for name in names
        if variant in ONLY_IN.get(name, VARIANTS)
    ]
    summarise(rows)
    results = {"hardware": title, "bandwidth": bandwidth, "steps": rows}
    if on_cpu and not settings.no_first_step:
        results["first_step"] = {who: first_step.measure(who) for who in ("inductor", "ascend")}
        for who, own in results["first_step"].items():
            print(
                f"first Llama step, {who:9}cold {own['cold_s']:5.1f} s, warm {own['warm_s']:4.1f} s"
            )
    settings.out.mkdir(parents=True, exist_ok=True)
    (settings.out / f"{settings.device}.json").write_text(json.dumps(results, indent=1))
    chart(rows, title, settings.out / f"{settings.device}.png")
    print(f"Results and chart are in {settings.out}")


if __name__ == "__main__":
    main()
