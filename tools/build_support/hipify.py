"""The HIP copies of csrc/portable, which is written in CUDA."""

import contextlib
import io
import shutil
import tempfile
from pathlib import Path

from .common import CSRC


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
