"""Groups kernel instances into translation units.

More than half of an AMD instance's compile time goes into Composable Kernel's headers and templates. Instances of one
kernel that are compiled together pay for those once.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from flash_attn._kernels.generate import instance_source
from flash_attn._kernels.manifest import Instance

MOST_INSTANCES = {"amd": 12, "nvidia": 1}


@dataclass(frozen=True)
class Unit:
    """Instances that share their architecture, header and flags."""

    instances: tuple[Instance, ...]

    @property
    def first(self) -> Instance:
        return self.instances[0]

    @property
    def name(self) -> str:
        others = len(self.instances) - 1
        return f"{self.first.name}_and_{others}_more" if others else self.first.name

    def source(self) -> str:
        return "\n".join(map(instance_source, self.instances))


def units_of(instances: Iterable[Instance]) -> list[Unit]:
    kinds: dict[object, list[Instance]] = defaultdict(list)
    for instance in instances:
        kinds[instance.arch, instance.header, instance.dtype, instance.compiler_flags].append(instance)
    units = []
    for kind in kinds.values():
        size = MOST_INSTANCES[kind[0].architecture.vendor]
        units += [Unit(tuple(kind[start : start + size])) for start in range(0, len(kind), size)]
    return units
