"""Paths, the build's error type and small file helpers."""

import os
import re
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from flash_attn._kernels.settings import BuildError as BuildError
from flash_attn._kernels.settings import cache_dir as cache_dir

ROOT = Path(__file__).resolve().parents[2]
CSRC = ROOT / "csrc"
MEMORY_PER_JOB = 2 << 30


def note(message: str) -> None:
    print(f"flash-attn: {message}", file=sys.stderr, flush=True)


def job_count() -> int:
    if value := os.environ.get("MAX_JOBS"):
        if not re.fullmatch(r"[1-9][0-9]*", value):
            raise BuildError(f"MAX_JOBS is {value!r}; allowed: a positive whole number")
        return int(value)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return max(1, min(len(os.sched_getaffinity(0)), memory // MEMORY_PER_JOB))


def write_if_changed(path: Path, content: str | bytes) -> None:
    """Keeps the time stamp of an unchanged file, and never exposes half of a changed one."""
    data = content.encode() if isinstance(content, str) else content
    if path.is_file() and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_bytes(data)
    partial.replace(path)


def locked(folder: Path) -> AbstractContextManager[object]:
    """Admits one process at a time to a folder, creating it if needed."""
    from filelock import FileLock  # It comes with torch, whose absence has a message of its own.

    return FileLock(folder / ".lock")
