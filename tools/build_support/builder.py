"""One build of the op library, configured by the environment (see docs/install.md)."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

from flash_attn._kernels.generate import architecture_table, instance_source, kernel_table
from flash_attn._kernels.headers import interface_digest
from flash_attn._kernels.manifest import all_instances
from flash_attn._kernels.toolkits import Toolkit, find_cuda, find_hip

from . import hip_toolchain, ninja_file
from .common import ROOT, BuildError, job_count, locked, write_if_changed
from .hipify import hipify_portable
from .ninja_file import LIBRARY
from .targets import choose_instances, choose_targets
from .torch_setup import query_torch, require_stable_headers
from .units import units_of

BUILD_INFO = "_build_info.json"
REVISION_FILE = "REVISION"  # An sdist has no git history, so it carries this file.


class Build:
    """Construction checks the whole configuration, so that a missing tool stops the build before anything compiles."""

    def __init__(self) -> None:
        self.torch = query_torch()
        self.targets = choose_targets(self.torch.vendor)
        self.manifest = all_instances()
        self.instances = choose_instances(self.manifest, self.targets)
        self.units = units_of(self.instances)
        self.jobs = job_count()
        self.toolkit = self._find_toolkit()
        require_stable_headers(self.torch)
        self.links = ninja_file.links(self.torch, self.toolkit)
        self.graph = ninja_file.render(self.torch, self.targets, self.toolkit, self.instances)
        self.folder = Path(os.environ.get("FLASH_ATTN_BUILD_DIR") or ROOT / "build" / "ops").absolute()

    def make_library(self, package: Path | None = None) -> Path:
        """Builds the library, and copies it with its description into `package` if one is given."""
        with locked(self.folder):
            self._run_ninja([Path(LIBRARY)], with_portable=True)
            write_if_changed(self.folder / BUILD_INFO, json.dumps(self._description(), indent=2) + "\n")
            for name in (LIBRARY, BUILD_INFO) if package else ():
                write_if_changed((package or self.folder) / name, (self.folder / name).read_bytes())
        return (package or self.folder) / LIBRARY

    def make_files(self, outputs: Sequence[Path], with_portable: bool = False) -> list[Path]:
        """Builds some of the graph's files without the library."""
        if not outputs:
            raise BuildError("no kernel is selected; set GPU_ARCHS, and check FLASH_ATTN_KERNELS")
        with locked(self.folder):
            self._run_ninja(outputs, with_portable)
        return [self.folder / output for output in outputs]

    def _find_toolkit(self) -> Toolkit | None:
        if self.targets.vendor == "hip":
            return find_hip(self.torch, hip_toolchain.installed())
        return find_cuda() if self.targets.vendor == "cuda" else None

    def _run_ninja(self, outputs: Sequence[Path], with_portable: bool) -> None:
        if with_portable and self.targets.vendor == "hip":
            hipify_portable(self.folder / ninja_file.HIPIFIED / "portable")
        for name, target in self.links.items():
            self._link(self.folder / name, target)
        write_if_changed(self.folder / ninja_file.GENERATED / "kernel_table.inc", kernel_table(self.manifest))
        write_if_changed(self.folder / ninja_file.GENERATED / "architectures.inc", architecture_table())
        for instance in self.instances:
            write_if_changed(self.folder / ninja_file.source_path(instance), instance_source(instance))
        for unit in self.units:
            write_if_changed(self.folder / ninja_file.source_path(unit), unit.source())
        if not self.graph.run(self.folder, f"-j{self.jobs}", *outputs):
            raise BuildError("the build failed; the compiler's message is above")

    def _link(self, link: Path, target: Path) -> None:
        if link.is_symlink() and link.readlink() != target:
            link.unlink()
            (self.folder / ".ninja_log").unlink(missing_ok=True)  # The new files may be older than the objects.
        if not link.is_symlink():
            if link.exists():
                raise BuildError(f"{link} is in the build's way; give FLASH_ATTN_BUILD_DIR a folder of its own")
            link.symlink_to(target)

    def _description(self) -> dict[str, object]:
        return {
            "revision": revision(),
            "vendor": self.targets.vendor,
            "archs": self.targets.archs,
            "cards": self.targets.cards,
            "kernel_filter": os.environ.get("FLASH_ATTN_KERNELS") or None,
            "kernels": len(self.instances),
            "interface": interface_digest(),
            "torch": self.torch.version,
            "toolkit": self.toolkit.version if self.toolkit else None,
        }


def revision() -> str:
    if (ROOT / REVISION_FILE).is_file():
        return (ROOT / REVISION_FILE).read_text().strip()
    command = ["git", "--no-optional-locks", "--git-dir", str(ROOT / ".git"), "rev-parse", "--short=12", "HEAD"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
