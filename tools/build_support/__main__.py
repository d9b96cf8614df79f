"""Builds the op library incrementally, without installing it. docs/install.md lists the environment variables."""

import argparse
import os
import sys
from pathlib import Path

from flash_attn._kernels.manifest import all_instances

from . import ninja_file
from .amd_compiler import compile_as_rocm
from .builder import Build
from .common import ROOT, BuildError
from .resources import parse_resources
from .targets import choose_instances, choose_targets
from .torch_setup import query_torch

GOALS = """\
library  the op library, in FLASH_ATTN_BUILD_DIR if that is set and otherwise in the package (the default)
kernels  only the selected instances' objects, with a report of their registers and spills
code     only their machine code (.hsaco or .cubin), with the same report
rocm     the same for AMD targets and the portable kernels, from the code generator of ROCm 7.2
list     their names; nothing is compiled"""


def main() -> None:
    parser = argparse.ArgumentParser("tools/build", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "goal", nargs="?", default="library", choices=["library", "kernels", "code", "rocm", "list"], help=GOALS
    )
    try:
        _make(parser.parse_args().goal)
    except BuildError as error:
        sys.exit(f"flash-attn: {error}")


def _make(goal: str) -> None:
    if goal == "list":
        for instance in choose_instances(all_instances(), choose_targets(query_torch().vendor)):
            print(instance.name)
        return
    build = Build()
    if goal == "library":
        print(build.make_library(None if os.environ.get("FLASH_ATTN_BUILD_DIR") else ROOT / "flash_attn"))
        return
    if goal == "rocm":
        for code in compile_as_rocm(build):
            _report(build, code.path, code.resources())
        return
    if goal == "code":
        outputs = [ninja_file.code_path(instance, build.targets.vendor) for instance in build.instances]
    else:
        outputs = [ninja_file.object_path(unit) for unit in build.units]
    for output in build.make_files(outputs):
        _report(build, output, parse_resources(Path(f"{output}.log").read_text()))


def _report(build: Build, file: Path, kernels: dict[str, dict[str, int]]) -> None:
    for symbol, kernel in kernels.items():
        # A symbol spells a name after its length.
        instance = next((each.name for each in build.instances if f"{len(each.name)}{each.name}" in symbol), file.stem)
        print(instance, *(f"{name}={value}" for name, value in kernel.items()))


if __name__ == "__main__":
    main()
