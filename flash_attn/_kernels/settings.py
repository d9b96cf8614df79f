"""A build's error type, and its settings in the environment."""

import os
from pathlib import Path


class BuildError(Exception):
    """A failure whose message tells the user what to do."""


def switched_on(variable: str) -> bool:
    value = os.environ.get(variable, "")
    if value not in ("", "0", "1"):
        raise BuildError(f"{variable} is {value!r}; allowed: 0 or 1")
    return value == "1"


def cache_dir() -> Path:
    """Where compiled score functions live, and a build's downloads, so that every checkout shares them."""
    if chosen := os.environ.get("FLASH_ATTN_CACHE_DIR"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve() / "flash-attn"
