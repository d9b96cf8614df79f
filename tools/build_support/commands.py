"""The setuptools commands that put the op library into a wheel, and what a build needs into an sdist."""

import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools.command.sdist import sdist
from setuptools.errors import CompileError

from flash_attn._kernels.headers import HEADERS, headers_in

from . import composable_kernel
from .builder import BUILD_INFO, REVISION_FILE, Build, revision
from .common import CSRC, ROOT, BuildError, note, write_if_changed
from .torch_setup import query_torch


def setup_arguments() -> dict[str, Any]:
    try:
        query_torch()
    except BuildError as error:
        sys.exit(f"flash-attn: {error}")
    from setuptools.command.bdist_wheel import bdist_wheel
    from torch.utils.cpp_extension import BuildExtension, CppExtension

    class BuildOps(BuildExtension):
        """Keeps cpp_extension's compiler checks and naming, and hands the sources to the incremental graph."""

        def build_extension(self, extension: Any) -> None:
            try:
                build = Build()
                if build.toolkit and not build.toolkit.links_runtime:
                    raise BuildError("an AMD package needs ROCm's libamdhip64; install ROCm and set ROCM_HOME to it")
                note(f"building for {', '.join((*build.targets.archs, 'the CPU'))} (MAX_JOBS={build.jobs})")
                package = Path(self.get_ext_fullpath(extension.name)).parent
                build.make_library(package)
                _add_headers(package / HEADERS.name, build.targets.vendor)
            except BuildError as error:
                raise CompileError(f"flash-attn: {error}") from None

        def copy_extensions_to_source(self) -> None:
            super().copy_extensions_to_source()
            self.copy_file(str(Path(self.build_lib, "flash_attn", BUILD_INFO)), str(ROOT / "flash_attn"))

    class AnyPythonWheel(bdist_wheel):
        """The library uses no Python API, so one wheel serves every Python."""

        def get_tag(self) -> tuple[str, str, str]:
            return "py3", "none", super().get_tag()[2]

    return {
        "ext_modules": [CppExtension("flash_attn._ops", sources=[])],
        "cmdclass": {
            "build_ext": BuildOps.with_options(no_python_abi_suffix=True, use_ninja=False),
            "bdist_wheel": AnyPythonWheel,
            "sdist": SelfContainedSdist,
        },
    }


def _add_headers(folder: Path, vendor: str) -> None:
    """What a score function is compiled against, once the package is installed."""
    shutil.rmtree(folder, ignore_errors=True)
    for header in headers_in(CSRC):
        write_if_changed(folder / "csrc" / header.relative_to(CSRC), header.read_bytes())
    if vendor == "hip":
        include = composable_kernel.include_dir()
        shutil.copytree(include / "ck_tile", folder / "composable_kernel" / "include" / "ck_tile")
        shutil.copy(include.parent / "LICENSE", folder / "composable_kernel")


class SelfContainedSdist(sdist):
    """Carries the Composable Kernel headers and the revision, so that it builds with no network and no git."""

    def run(self) -> None:
        try:
            composable_kernel.pinned_include_dir()
        except BuildError as error:
            sys.exit(f"flash-attn: {error}")
        super().run()

    def make_release_tree(self, base_dir: str, files: Any) -> None:
        super().make_release_tree(base_dir, files)
        Path(base_dir, REVISION_FILE).write_text(revision() + "\n")
