"""The installed torch, as the build sees it."""

import hashlib
import importlib.util
import inspect
import json
import os
import re
from dataclasses import asdict
from pathlib import Path

from flash_attn._kernels.torch_setup import TorchSetup, ask_torch

from .common import CSRC, ROOT, BuildError, write_if_changed


def query_torch() -> TorchSetup:
    """Remembers the answer, because importing torch takes longer than a small rebuild."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise BuildError("torch is not installed; run `pip install 'torch>=2.10'` first")
    stamps = [os.stat(path).st_mtime_ns for path in (spec.origin, inspect.getfile(ask_torch))]
    key = hashlib.sha256(repr((spec.origin, stamps)).encode()).hexdigest()[:16]
    memo = ROOT / "build" / "torch" / f"{key}.json"
    if not memo.is_file():
        write_if_changed(memo, json.dumps(asdict(ask_torch())))
    return TorchSetup(**json.loads(memo.read_text()))


def require_stable_headers(torch: TorchSetup) -> None:
    """Vendors' images have previews of torch 2.10, the earliest of which lack parts of its stable ABI."""
    for source in sorted(CSRC.glob("host/**/*.*")):
        for header in re.findall(r"^#include <(torch/.+)>", source.read_text(), re.MULTILINE):
            if not Path(torch.include_dir, header).is_file():
                raise BuildError(f"torch {torch.version} has no {header}; install a release of torch 2.10 or later")
