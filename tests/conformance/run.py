"""Runs PyTorch's operator suite against eager, forward and backward, and prints a summary."""

import argparse
import collections
import contextlib
import gc
import json
import logging
import multiprocessing
import multiprocessing.connection
import re
import sys
import time
import warnings
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))

from operator_cases import OPERATORS, all_cases, has_rule, run_case

CASE_TIMEOUT_SECONDS = 300


def _serve(pipe, parents_end, samples):
    parents_end.close()  # So that this process ends when its parent does.
    gc.freeze()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            case, backend = pipe.recv()
            pipe.send(run_case(case, samples, backend))


class _Worker:
    """A process of its own, so that a sample that crashes or hangs loses only its case."""

    def __init__(self, samples):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=_serve, args=(theirs, self.pipe, samples), daemon=True
        )
        self.process.start()
        theirs.close()

    def begin(self, job):
        self.job, self.deadline = job, time.monotonic() + CASE_TIMEOUT_SECONDS
        self.pipe.send(job)

    def outcome(self):
        """The job's result; None if the process has died or hung."""
        try:
            return self.pipe.recv() if self.pipe.poll() else None
        except EOFError:
            return None

    def stop(self):
        self.process.kill()
        self.process.join()


def outcomes(cases, samples, processes):
    """Each case with its outcome, as they finish."""
    jobs, idle, busy = collections.deque((case, "ascend") for case in cases), [], []
    while jobs or busy:
        while jobs and len(busy) < processes:
            busy.append(idle.pop() if idle else _Worker(samples))
            busy[-1].begin(jobs.popleft())
        ready = multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=5)
        for worker in [w for w in busy if w.pipe in ready or w.deadline < time.monotonic()]:
            busy.remove(worker)
            (case, backend), outcome = worker.job, worker.outcome()
            idle.append(worker) if outcome else worker.stop()
            if backend != "ascend":
                status, details = "failed" if outcome else "shared", ["it crashed or hung"]
                yield case, {"status": status, "samples": 0, "kernels": 0, "details": details}
            elif outcome:
                yield case, outcome
            else:
                jobs.appendleft((case, "aot_eager"))
    for worker in idle:
        worker.stop()


def summary(cases, results):
    done = [case for case in cases if str(case) in results]
    groups = collections.defaultdict(lambda: collections.defaultdict(list))
    for case in done:
        for label in (f"{case.dtype}, {'dynamic' if case.dynamic else 'static'}", "together"):
            groups[label][case.operator].append(results[str(case)])
    lines = [
        "| Cases | Operators | Agree | of those, in kernels | Fail as `aot_eager` does "
        "| Fail | No sample |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    for label in sorted(groups):
        counts = collections.Counter()
        for outcomes in groups[label].values():
            statuses = {outcome["status"] for outcome in outcomes}
            worst = next(s for s in ("failed", "shared", "agrees", "no sample") if s in statuses)
            counts[worst] += 1
            has_kernels = any(outcome["kernels"] for outcome in outcomes)
            counts["kernels"] += worst == "agrees" and has_kernels
        figures = [counts[key] for key in ("agrees", "kernels", "shared", "failed", "no sample")]
        lines.append(f"| {label} | {len(groups[label])} | {' | '.join(map(str, figures))} |")
    samples = sum(results[str(case)]["samples"] for case in done)
    lines.append(
        f"\n{len(done)} of {len(cases)} cases ran, with {samples} samples. "
        f"torch {torch.__version__} lists {len(OPERATORS)} operators."
    )
    return "\n".join(lines)


def _is_known(case, outcome):
    """Outputs keep their traced strides, and torch traces this operator's wrongly."""
    only_strides = all(": strides of output " in line for line in outcome["details"])
    return only_strides and case.operator.startswith("nn.functional.max_unpool2d")


def _arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="a regular expression, such as '^sum-.*-dynamic'")
    add("--samples", type=int, default=2, help="for each static case; half for dynamic")
    add("-j", "--processes", type=int, default=1)
    add("--results", type=Path, default=Path("build/conformance.jsonl"), help="one line a case")
    add("--resume", action="store_true", help="run only what has failed or is not in --results")
    add("--summary", action="store_true", help="run nothing, and summarise --results")
    return parser.parse_args()


def main():
    options = _arguments()
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    cases = [case for case in all_cases() if re.search(options.pattern, str(case))]
    if not cases:
        sys.exit(f"no case matches {options.pattern!r}")
    results, continues = {}, options.resume or options.summary
    if continues and options.results.exists():
        whole_lines = options.results.read_text().split("\n")[:-1]
        results = {row["case"]: row for row in map(json.loads, whole_lines)}

    def has_failed(case):
        return results.get(str(case), {}).get("status") == "failed"

    pending = [c for c in cases if not options.summary and (str(c) not in results or has_failed(c))]
    pending.sort(key=lambda case: not has_rule(case.operator))
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("a" if continues else "w", buffering=1) as log:
        for case, outcome in outcomes(pending, options.samples, options.processes):
            results[str(case)] = {"case": str(case), **outcome}
            log.write(json.dumps(results[str(case)]) + "\n")
            if has_failed(case):
                print(f"FAILED {case}", *outcome["details"], sep="\n    ", flush=True)
    print(summary(cases, results))
    failed = [case for case in cases if has_failed(case)]
    if known := [case for case in failed if _is_known(case, results[str(case)])]:
        print("Of the failures, a known difference in strides only:", *known)
    if failed := [str(case) for case in failed if case not in known]:
        sys.exit(f"Failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
