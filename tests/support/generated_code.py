"""Shows whether a change alters any generated code. `make diff-kernels` runs this.

Every program of `tests/cases/fixed_corpus.py` is compiled for the host and for an NPU, once by the
working tree and once by another commit, and the two sets of dumps are compared. Nothing is built
and nothing runs, so neither a C compiler nor the simulator is needed. The tensors stay on the CPU,
which leaves out the passes that act only on NPU tensors.
"""

import argparse
import dataclasses
import gc
import hashlib
import importlib.metadata
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
OUTPUT = ROOT / "build" / "generated"
PACKAGE_FOLDERS = ("torch_ascend_backend", "fx_passes", "kernels")
CORPUS_FOLDERS = ("tests/support", "tests/cases", "benchmarks", "examples")
# What every symbolic size of a kernel is set to, in turn. Tiles are chosen at launch.
LAUNCH_SIZES = (7, 5000)


class Compiled(Exception):
    """Raised in place of running a graph."""


def triton_variants(kernel):
    """The kernel's Triton on another chip, in its fallback styles and at other sizes."""
    from torch_ascend_backend.kernels.ascend.chips import find_chip
    from torch_ascend_backend.kernels.ascend.emit.tiling import Style
    from torch_ascend_backend.kernels.ascend.target import listing, programs_for
    from torch_ascend_backend.kernels.target import BuildError

    usual = find_chip("Ascend910B2")
    # With so little room, small tensors take several tiles and short rows count as long.
    small = dataclasses.replace(usual, cores=3, buffer_bytes=24_576)
    settings = [(usual, style) for style in Style]
    settings.append((small, Style.FULL))
    settings.append((find_chip("Ascend950PR_9579"), Style.FULL))
    for size in LAUNCH_SIZES if kernel.sizes else LAUNCH_SIZES[:1]:
        for chip, style in settings:
            try:
                programs = programs_for(kernel, [size] * len(kernel.sizes), chip, style)
            except BuildError as error:
                yield f"# {error}\n"
                continue
            moved = [program.operand_bytes for program in programs]
            yield listing(programs, [f"{chip.cores} cores, sizes of {size}, {moved} bytes"])


def decisions(program):
    """What `explain` would say of a program."""
    for rewrite in program.rewrites:
        yield f"{rewrite.pass_name}: {rewrite.description}\n"
    for op in program.eager_ops:
        yield f"eager {op.op}, {op.bytes} bytes: {op.reason.cause.name}: {op.reason}\n"
    for plan in program.kernels:
        yield f"{plan.kernel.name} rounds to {plan.coarsest}, and ends: {plan.ends_because}\n"


def write_corpus(folder, only):
    """Dump each case into a folder of its name, with whichever package is on the path."""
    gc.disable()  # Collecting among torch's many objects would take much of the time.
    import fixed_corpus
    import torch

    from torch_ascend_backend import _targets
    from torch_ascend_backend._codegen.dump import Dump
    from torch_ascend_backend.backend import ascend
    from torch_ascend_backend.kernels.ascend.chips import find_chip
    from torch_ascend_backend.kernels.ascend.target import NpuTarget
    from torch_ascend_backend.kernels.host.target import HostTarget

    targets = {"host": HostTarget(), "npu": NpuTarget(find_chip("Ascend910B2"))}
    dump_program = Dump.program

    def dump_more(dump, program):
        dump_program(dump, program)
        dump._write("decisions.txt", "".join(decisions(program)))
        for plan in program.kernels:
            if isinstance(plan.target, NpuTarget):
                variants = "".join(triton_variants(plan.kernel))
                dump._write(f"{plan.kernel.name}.variants.py", variants)

    def build_nothing(target, kernels):
        return [stop] * len(kernels)

    def stop(*args):
        raise Compiled

    def compile_case(name, case):
        def backend(graph, inputs):
            for target_name, target in targets.items():
                options = {"strict": True, "dump_dir": folder / name / target_name}
                with mock.patch.object(_targets, "target_for", return_value=target):
                    ascend(graph, inputs, options=options)
            return stop

        torch.compiler.reset()
        try:
            torch.compile(case.function, backend=backend, dynamic=case.dynamic)(*case.inputs)
        except Compiled:
            return
        raise AssertionError(f"{name} gave the backend no graph")

    warnings.simplefilter("ignore")
    with (
        mock.patch.object(Dump, "program", dump_more),
        # Not the graph after each pass, or adding a pass would make every case differ.
        mock.patch.object(Dump, "graph", lambda *args: None),
        mock.patch.object(HostTarget, "load", build_nothing),
        mock.patch.object(NpuTarget, "load", build_nothing),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        for name, make_case in fixed_corpus.cases():
            if only in name:
                torch.manual_seed(0)
                compile_case(name, make_case())


def generate(source, folder, only):
    """Write the corpus into `folder`, in a process that imports the package from `source`."""
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        # Only the package goes on the path: `transformers` must not find our `kernels`.
        Path(scratch, "torch_ascend_backend").symlink_to(source / "torch_ascend_backend")
        paths = [scratch, *(str(ROOT / name) for name in CORPUS_FOLDERS)]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
        environment["TORCH_ASCEND_CACHE_DIR"] = str(Path(scratch, "cache"))
        unfinished = Path(scratch, "dumps")
        command = [sys.executable, __file__, "--write", str(unfinished), "--only", only]
        subprocess.run(command, env=environment, check=True)
        if not unfinished.exists():
            sys.exit(f"No case has {only!r} in its name.")
        folder.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(unfinished, folder)


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def generated_by(commit, only):
    """The folder of a commit's dumps. It is kept until that code or the corpus changes."""
    key = hashlib.sha256(git("ls-tree", commit, *PACKAGE_FOLDERS))
    key.update(f"{only} {importlib.metadata.version('torch')}".encode())
    for name in CORPUS_FOLDERS:
        for path in sorted((ROOT / name).glob("*.py")):
            key.update(path.read_bytes())
    folder = OUTPUT / key.hexdigest()[:12]
    if not folder.exists():
        archive = io.BytesIO(git("archive", commit, *PACKAGE_FOLDERS))
        with tempfile.TemporaryDirectory() as source, tarfile.open(fileobj=archive) as files:
            files.extractall(source, filter="data")
            generate(Path(source), folder, only)
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="HEAD", help="what to compare with")
    parser.add_argument("--only", default="", help="only the cases with this in their names")
    parser.add_argument("--write", type=Path, help="write the dumps here, and compare nothing")
    args = parser.parse_args()
    if args.write:
        write_corpus(args.write, args.only)
        os._exit(0)  # Freeing all that was traced takes seconds.

    before = generated_by(args.commit, args.only)
    after = OUTPUT / "working-tree"
    generate(ROOT, after, args.only)
    status = subprocess.run(["diff", "--recursive", "--unified", before, after]).returncode
    cases = len(list(after.iterdir()))
    kernels = len(list(after.rglob("*.ir")))
    verdict = "differs from" if status else "is the same as at"
    print(f"The code for {cases} programs, with {kernels} kernels, {verdict} {args.commit}.")
    return status


if __name__ == "__main__":
    sys.exit(main())
