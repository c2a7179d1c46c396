"""Times a training step in eager, under Inductor and under this backend, in one process."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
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
from padded_step import padded_step
from workloads import Setting, Workload

from torch_ascend_backend import _targets
from torch_ascend_backend.simulator.session import is_simulated

VARIANTS = {
    "fp32": (Setting(), False),
    "bf16": (Setting(dtype=torch.bfloat16), False),
    "dynamic": (Setting(), True),
    "x10": (Setting(scale=10), False),
}
GROUPS = {
    "kernels": workloads.KERNELS,
    "models": workloads.MODELS,
    "recipes": workloads.RECIPES,
    "pretrained": (padded_step,),
}
WORKLOADS = {build.__name__: build for group in GROUPS.values() for build in group}
# A CPU with no bf16 instructions takes minutes over the head's matmuls in that type.
ONLY_IN = {"head_and_loss": ("fp32", "dynamic"), "lora": ("bf16",), "padded_step": ("fp32",)}
OPTIONS = {"padded_step": {"skip_padding": True}}
Results = tuple[torch.Tensor, ...]
Record = dict[str, Any]  # One workload in one variant, as the JSON has it.


def require_eagers_results(got: Results, want: Results, dtype: torch.dtype) -> None:
    """By norm: single bf16 elements differ, as eager rounds at every operator and we do not."""
    largest = max(x.float().norm().item() for x in want[1:] or want)
    for ours, eager in zip(got, want, strict=True):
        tolerance = 1e-3 if dtype == torch.float32 else 6e-2
        error = (ours.float() - eager.float()).norm().item()
        if not error <= tolerance * max(eager.float().norm().item(), 1e-2 * largest):
            raise AssertionError(f"differs from eager by {error:.3g}")


def steps_of(
    workload: Workload, dynamic: bool, on: Setting, ours: dict[str, Any]
) -> dict[str, Callable[[], Any]]:
    """One training step for each backend, each checked against eager first."""
    steps = {"eager": workload.step}
    want = workload.step()
    for backend, options in (("inductor", None), ("ascend", {"strict": True, **ours})):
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


def kernel_shares(workload: Workload, bandwidth: float) -> dict[str, dict[str, float]]:
    """Each kernel's time in a step, and its bytes a second as a share of the memory bandwidth."""
    host = measure.TimedHost()
    repeats = 5
    torch._dynamo.reset()
    with (
        mock.patch.object(_targets, "HostTarget", lambda: host),
        mock.patch("torch_ascend_backend._compile.graph_cache.key_for", return_value=None),
    ):
        compiled = torch.compile(workload.function, backend="ascend")
        for _ in range(2):  # The first round only warms up.
            host.launches.clear()
            for _ in range(repeats):
                workload.step(compiled)
    shares = {}
    for name, launches in host.launches.items():
        moved = sum(moved for moved, _ in launches)
        seconds = sum(seconds for _, seconds in launches)
        shares[name] = {
            "ms": 1e3 * seconds / repeats,
            "bandwidth_share": moved / seconds / bandwidth,
        }
    return shares


def peak_megabytes(step: Callable[[], Any]) -> float:
    torch.npu.reset_peak_memory_stats()
    step()
    return torch.npu.max_memory_allocated() / 2**20


def run(name: str, variant: str, settings: argparse.Namespace, bandwidth: float) -> Record:
    """Time one workload in one variant, and print its lines."""
    setting, dynamic = VARIANTS[variant]
    setting = dataclasses.replace(setting, device=settings.device)
    on_npu = settings.device == "npu"
    torch._dynamo.reset()
    torch.manual_seed(0)
    workload = WORKLOADS[name](setting)
    steps = steps_of(workload, dynamic, setting, OPTIONS.get(name, {}))

    seconds = settings.seconds if name in names_in("kernels") else 4 * settings.seconds
    wait = torch.npu.synchronize if on_npu else lambda: None
    timings = measure.interleaved(steps, seconds, wait)
    ours = timings["ascend"].median_ms
    speedups = {who: timing.median_ms / ours for who, timing in timings.items() if who != "ascend"}
    record: Record = {
        "workload": name,
        "variant": variant,
        "timings": {who: dataclasses.asdict(timing) for who, timing in timings.items()},
        "speedup": speedups,
    }
    columns = [f"{who} {t.median_ms:8.3f} ms ±{t.spread:4.0%}" for who, t in timings.items()]
    columns += [f"{ratio:5.2f}x {who}" for who, ratio in speedups.items()]
    print(f"{variant:8}{name:15}{'  '.join(columns)}", flush=True)

    if on_npu:
        record["peak_mb"] = {who: peak_megabytes(step) for who, step in steps.items()}
        peaks = [f"{who} {megabytes:.0f} MiB" for who, megabytes in record["peak_mb"].items()]
        print(f"{'':23}peak memory:", *peaks)
    elif variant == "fp32" and name not in names_in("pretrained"):
        record["kernels"] = kernel_shares(workload, bandwidth)
        for kernel, figures in record["kernels"].items():
            share = f"{figures['bandwidth_share']:5.0%} of bandwidth"
            print(f"{'':10}{kernel:46}{figures['ms']:8.3f} ms {share}")
    return record


def names_in(group: str) -> list[str]:
    return [build.__name__ for build in GROUPS[group]]


def summarise(rows: list[Record]) -> None:
    for variant, group, who in itertools.product(VARIANTS, GROUPS, ("eager", "inductor")):
        ratios = [
            row["speedup"][who]
            for row in rows
            if row["variant"] == variant
            and row["workload"] in names_in(group)
            and who in row["speedup"]
        ]
        if ratios:
            print(
                f"{variant:8}{len(ratios)} {group:11}against {who:9}"
                f"geometric mean {statistics.geometric_mean(ratios):.2f}x, least {min(ratios):.2f}x"
            )


def chart(rows: list[Record], title: str, path: Path) -> None:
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

        name = torch.npu.get_device_name(0)
        if is_simulated():
            return f"{name} SIMULATED on the CPU: these are not device timings"
        return name
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    processor = names[0] if names else platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "npu"), default="cpu")
    parser.add_argument("--workloads", nargs="*", choices=[*GROUPS, *WORKLOADS], default=GROUPS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--seconds", type=float, default=3, help="of timing, for a kernel workload")
    parser.add_argument("--no-first-step", action="store_true", help="skip the compile times")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("results"))
    settings = parser.parse_args()
    names = []
    for chosen in settings.workloads:
        names += names_in(chosen) if chosen in GROUPS else [chosen]

    warnings.simplefilter("ignore", FutureWarning)
    measure.keep_freed_memory()
    title = f"{hardware(settings.device)}, torch {torch.__version__}"
    on_cpu = settings.device == "cpu"
    bandwidth = measure.memory_bandwidth() if on_cpu else 0.0
    print(f"{title}, memory bandwidth {bandwidth / 1e9:.1f} GB/s" if on_cpu else title, flush=True)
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
        for who, times in results["first_step"].items():
            cold = f"cold {times['cold_s']:5.1f} s"
            print(f"first Llama step, {who:9}{cold}, warm {times['warm_s']:4.1f} s")
    settings.out.mkdir(parents=True, exist_ok=True)
    (settings.out / f"{settings.device}.json").write_text(json.dumps(results, indent=1))
    chart(rows, title, settings.out / f"{settings.device}.png")
    print(f"Results and chart are in {settings.out}")


if __name__ == "__main__":
    main()
