"""Fails if two files of the package import each other, directly or through others.

`make lint` runs this. The layers in `pyproject.toml` order only folders, and not the files in one.
An import inside a function, or only for type checking, counts too.
"""

import graphlib
import sys

import grimp

# `kernels` has no `__init__.py`, so it would be overlooked unless it is named.
PACKAGES = ("torch_ascend_backend", "torch_ascend_backend.kernels")


def main():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        cycle = reversed(error.args[1])
        sys.exit("These files import each other:\n    " + "\n -> ".join(cycle))
    print(f"No import cycle among {len(imports)} modules.")


if __name__ == "__main__":
    main()
