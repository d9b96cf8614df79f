"""Sources written into the build folder: one per kernel instance, the table of all instances, and hipified copies."""

import contextlib
import io
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from .common import CSRC
from .manifest import Instance

BANNER = "// Generated from tools/build_support/manifest. Do not edit.\n"
FLAGS = ("general", "paged", "deterministic", "writes_dq", "finds_delta", "wide_dq")
SIZES = ("head_dim", "head_dim_v", "block_q", "block_k")


def instance_source(instance: Instance) -> str:
    scheme, dtype, kv_dtype = _types(instance)
    members = [f"Scheme kScheme = {scheme}", f"DType kDType = {dtype}", f"DType kKvDType = {kv_dtype}"]
    values = [*((name, getattr(instance, name)) for name in SIZES + FLAGS), *instance.options.items()]
    members += [f"{type(value).__name__} {_constant(name)} = {_literal(value)}" for name, value in values]
    body = "".join(f"  static constexpr {member};\n" for member in members)
    name, family, role = instance.name, instance.family, instance.role
    return (
        f'{BANNER}#include "{instance.header}"\n'
        '#include "host/registry.h"\n\n'
        f"namespace fa::instances {{\nstruct {name} {{\n{body}}};\n}}  // namespace fa::instances\n\n"
        f"FA_REGISTER_KERNEL({name}, fa::{family}::launch_{role}<fa::instances::{name}>)\n"
    )


def kernel_table(manifest: Iterable[Instance]) -> str:
    """Lists unbuilt instances too, so that the planner can answer for any architecture on any machine."""
    rows = []
    for instance in manifest:
        cells = [f'"{instance.name}"', f"Arch::{_constant(instance.arch)}", f"Role::{_constant(instance.role)}"]
        cells += _types(instance)
        cells += [_literal(getattr(instance, name)) for name in (*SIZES, *FLAGS, "on_request")]
        resident = instance.options.get("resident_blocks", 1)
        cells += [_literal(resident), _literal(instance.options.get("saturating_blocks", resident))]
        rows.append("{" + ", ".join(cells) + "},\n")
    return BANNER + "".join(rows)


def hipify_portable(destination: Path) -> None:
    """Mirrors csrc/portable in HIP under the same file names, so that includes need no rewriting."""
    folder = CSRC / "portable"
    sources = {destination / path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    for copy in destination.rglob("*"):
        if copy.is_file() and copy not in sources:
            copy.unlink()
    for copy, source in sources.items():
        if not copy.exists() or copy.stat().st_mtime_ns <= source.stat().st_mtime_ns:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(_hipified(source))


def _hipified(source: Path) -> str:
    from torch.utils.hipify import hipify_python

    chatter = io.StringIO()
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(chatter):
        copy = str(shutil.copy(source, scratch))
        results = hipify_python.hipify(
            project_directory=scratch,
            output_directory=scratch,
            extra_files=[copy],
            hipify_extra_files_only=True,
            hip_clang_launch=True,
            is_pytorch_extension=True,
            show_progress=False,
        )
        return Path(results[copy].hipified_path).read_text()


def _constant(snake_case: str) -> str:
    return "k" + "".join(word.capitalize() for word in snake_case.split("_"))


def _types(instance: Instance) -> tuple[str, str, str]:
    """The scheme, and the dtypes of the queries and of the keys that the kernel reads."""
    if instance.quantized:
        fp8 = _dtype("e4m3fnuz" if instance.arch == "gfx942" else "e4m3")
        return f"Scheme::{_constant(instance.dtype)}", fp8, fp8
    return "Scheme::kExact", _dtype(instance.dtype), _dtype(instance.kv_dtype)


def _dtype(name: str) -> str:
    return f"DType::{_constant(name.replace('fnuz', '_fnuz'))}"


def _literal(value: int | bool) -> str:
    return str(value).lower()
