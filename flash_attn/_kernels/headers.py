"""The headers that kernels are compiled against on demand: a wheel's own copies, or else the checkout's."""

import functools
import hashlib
import os
from pathlib import Path

from .settings import BuildError

PACKAGE = Path(__file__).parents[1]
HEADERS = PACKAGE / "_include"  # Only a wheel has it.
_FOLDERS = ("core", "host", "on_demand", "portable", "amd", "nvidia")
_SUFFIXES = (".h", ".hpp", ".cuh")


def headers_in(csrc: Path) -> list[Path]:
    """Those that an instance or a generated function may include."""
    return sorted(path for folder in _FOLDERS for path in (csrc / folder).rglob("*") if path.suffix in _SUFFIXES)


def own_headers() -> Path:
    return HEADERS / "csrc" if HEADERS.is_dir() else PACKAGE.parent / "csrc"


def ck_headers() -> Path:
    checkout = Path(os.environ.get("CK_DIR") or PACKAGE.parent / "third_party" / "composable_kernel").absolute()
    return (HEADERS / "composable_kernel" if HEADERS.is_dir() else checkout) / "include"


@functools.cache
def digest_of(folder: Path) -> str:
    """Of own_headers() or ck_headers()."""
    return _digest(folder, headers_in(folder) or sorted((folder / "ck_tile").rglob("*.hpp")))


@functools.cache
def interface_digest() -> str:
    """Of the headers on which the op library and a library that is compiled later must agree."""
    csrc = own_headers()
    return _digest(csrc, [path for path in headers_in(csrc) if path.relative_to(csrc).parts[0] in ("core", "host")])


def _digest(folder: Path, files: list[Path]) -> str:
    if not files:
        raise BuildError(f"{folder} lacks the headers of this installation; reinstall flash-attn")
    digest = hashlib.sha256()
    for file in files:
        digest.update(bytes(file.relative_to(folder)) + b"\0" + file.read_bytes())
    return digest.hexdigest()
