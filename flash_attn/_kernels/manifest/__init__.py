"""The manifest of kernel instances: every module here that defines `instances()` contributes to it."""

import importlib
import pkgutil
from collections import Counter

from ..architectures import AMD_ARCHS, ARCHS, NVIDIA_ARCHS
from .instance import DTYPES, GENERAL, MASKED, PLAIN, Feature, Instance
from .scratch import without_scratch

__all__ = [
    "AMD_ARCHS",
    "ARCHS",
    "DTYPES",
    "GENERAL",
    "MASKED",
    "NVIDIA_ARCHS",
    "PLAIN",
    "Feature",
    "Instance",
    "all_instances",
]


def all_instances() -> list[Instance]:
    """Every instance of every architecture, by module name and then in each module's own order."""
    found: list[Instance] = []
    for name in sorted(module.name for module in pkgutil.iter_modules(__path__)):
        module = importlib.import_module(f"{__name__}.{name}")
        if hasattr(module, "instances"):
            found += map(without_scratch, module.instances())
    repeated = [name for name, count in Counter(instance.name for instance in found).items() if count > 1]
    if repeated:
        raise ValueError(f"the manifest repeats {', '.join(repeated)}; give one of each pair a tag")
    return found
