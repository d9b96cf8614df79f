"""Loads the compiled op library, and reaches its plain C entry points (csrc/host/ops/exports.h)."""

import ctypes
import importlib.machinery
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

OLDEST_TORCH = (2, 10)
_VENDORS = {"cuda": "NVIDIA (CUDA)", "hip": "AMD (ROCm)"}
_REINSTALL = "run `pip install --force-reinstall --no-deps --no-build-isolation .` in its source folder"

PATH = Path(os.environ.get("FLASH_ATTN_LIBRARY") or Path(__file__).parents[1] / "_ops.so").absolute()


class OptionValue(ctypes.Structure):
    """FlashAttnOption."""

    _fields_ = [("given", ctypes.c_int64), ("number", ctypes.c_double), ("text", ctypes.c_char_p)]


class Query(ctypes.Structure):
    """FlashAttnQuery."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("backward", "additive_mask", "bias_gradient", "dtype", "kv_dtype", "batch", "seqlen_q", "seqlen_k"),
            *("heads", "heads_k", "head_dim", "head_dim_v", "page_size"),
        )
    ] + [("options", ctypes.POINTER(OptionValue))]


@dataclass(frozen=True)
class BuildInfo:
    runtime: str  # "cuda", "hip" or "none"
    emulated: bool
    cpu_isa: str
    kernels: tuple[str, ...]


def build_info() -> BuildInfo:
    """What the loaded library contains."""
    text = _handle.flash_attn_build_info().decode()
    if text.startswith("refused "):
        raise RuntimeError(text.removeprefix("refused "))
    lines = [line.partition(" ")[::2] for line in text.splitlines()]
    facts = dict(lines)
    kernels = tuple(value for key, value in lines if key == "kernel")
    return BuildInfo(facts["runtime"], facts["emulated"] == "1", facts["cpu_isa"], kernels)


def build_record() -> dict:
    """What the build wrote beside the library; empty if the library has travelled alone."""
    try:
        return json.loads(PATH.with_name("_build_info.json").read_text())
    except (OSError, ValueError):
        return {}


def option_table() -> list[list[str]]:
    return [line.split(",") for line in _handle.flash_attn_option_table().decode().splitlines()]


def ask_planner(arch: str, query: Query) -> list[str]:
    return _handle.flash_attn_explain(arch.encode(), ctypes.byref(query)).decode().splitlines()


def add_preference(kernel: str, causal: bool, shortest: int, longest: int) -> bool:
    """False if this build lacks the kernel."""
    return bool(_handle.flash_attn_add_preference(kernel.encode("unicode_escape"), causal, shortest, longest))


def clear_preferences() -> None:
    _handle.flash_attn_clear_preferences()


@contextmanager
def checks_only() -> Iterator[None]:
    """Inside, this thread's ops validate their arguments and allocate their results, but compute nothing."""
    _handle.flash_attn_set_checks_only(1)
    try:
        yield
    finally:
        _handle.flash_attn_set_checks_only(0)


def _require_recent_torch() -> None:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise ImportError(f"flash_attn needs torch {oldest} or later, but torch {torch.__version__} is installed.")


def _require_same_vendor(built_for: str | None) -> None:
    running_on = "hip" if torch.version.hip else "cuda" if torch.version.cuda else None
    if built_for in _VENDORS and running_on and built_for != running_on:
        raise ImportError(
            f"flash_attn was built for {_VENDORS[built_for]} GPUs, but torch {torch.__version__} is for "
            f"{_VENDORS[running_on]} GPUs. Install the matching torch, or rebuild flash_attn: {_REINSTALL}."
        ) from None


def _require_same_rocm(built_with: str | None) -> None:
    # Each major release has its own runtime library, in which the other's streams mean nothing.
    if built_with and torch.version.hip and built_with.split(".")[0] != torch.version.hip.split(".")[0]:
        raise ImportError(
            f"flash_attn was built with ROCm {built_with}, but torch {torch.__version__} uses ROCm "
            f"{torch.version.hip}. Rebuild flash_attn with torch's major version of ROCm: {_REINSTALL}."
        ) from None


def _warn_of_leftover_extension() -> None:
    spec = importlib.machinery.PathFinder.find_spec("flash_attn_2_cuda")
    if spec and isinstance(spec.loader, importlib.machinery.ExtensionFileLoader):
        warnings.warn(
            f"{spec.origin} is left over from another flash-attn and hides this package's flash_attn_2_cuda. "
            "Delete that file.",
            RuntimeWarning,
            stacklevel=2,
        )


def _load() -> ctypes.CDLL:
    if not PATH.is_file():
        remedy = "Correct FLASH_ATTN_LIBRARY" if os.environ.get("FLASH_ATTN_LIBRARY") else f"To build it, {_REINSTALL}"
        raise ImportError(f"flash_attn's compiled library {PATH} is missing. {remedy}.")
    try:
        torch.ops.load_library(str(PATH))
    except OSError as error:
        _require_same_vendor(build_record().get("vendor"))
        if build_record().get("vendor") == "hip":
            _require_same_rocm(build_record().get("toolkit"))
        raise ImportError(
            f"flash_attn's compiled library does not load: {error.__cause__ or error}. To rebuild it, {_REINSTALL}."
        ) from error
    handle = ctypes.CDLL(str(PATH))
    handle.flash_attn_option_table.restype = ctypes.c_char_p
    handle.flash_attn_explain.argtypes = [ctypes.c_char_p, ctypes.POINTER(Query)]
    handle.flash_attn_explain.restype = ctypes.c_char_p
    handle.flash_attn_build_info.restype = ctypes.c_char_p
    handle.flash_attn_add_preference.argtypes = [ctypes.c_char_p, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
    handle.flash_attn_clear_preferences.restype = None
    handle.flash_attn_set_checks_only.restype = None
    return handle


_require_recent_torch()
_warn_of_leftover_extension()
_handle = _load()
if not build_info().emulated:
    _require_same_vendor(build_info().runtime)
    if build_info().runtime == "hip":
        _require_same_rocm(build_record().get("toolkit"))

# Python's share of the flash_attn namespace. Its registrations last as long as this object.
registry = torch.library.Library("flash_attn", "FRAGMENT")
