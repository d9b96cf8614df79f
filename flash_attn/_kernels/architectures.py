"""The GPU architectures. Every other list of them, in Python and in C++, comes from this table."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    name: str
    vendor: str  # "amd" or "nvidia": the folder under csrc/.
    family: str | None  # The folder of its kernels under that one; None if it has no instances of its own.
    wave_size: int
    shared_kb: int  # The shared memory, or LDS, that one block may have.
    fp8: str  # The encoding in which it multiplies FP8, or else stores it.
    fallback: str | None  # Each kernel that it lacks is this architecture's.
    cards: str  # Other names for it, in lower case and without spaces of their own.
    compiled_as: str = ""  # The compiler's target, where one piece of machine code serves several architectures.

    @property
    def target(self) -> str:
        return self.compiled_as or self.name

    @property
    def runtime(self) -> str:
        return "hip" if self.vendor == "amd" else "cuda"

    def lineage(self) -> list[str]:
        """The architectures whose instances it runs, its own first."""
        own = [self.name] if self.family else []
        return own + (ARCHITECTURES[self.fallback].lineage() if self.fallback else [])


def _radeon(name: str, generation: str, cards: str) -> Architecture:
    return Architecture(name, "amd", None, 32, 64, "e4m3", generation, cards, f"{generation}-generic")


_TABLE = (
    Architecture("sm80", "nvidia", "sm80", 32, 163, "e4m3", None, "a30 a100 a800"),
    Architecture("sm86", "nvidia", "sm80", 32, 99, "e4m3", None, "a10 a10g a40 rtxa6000 rtx3060 rtx3080 rtx3090"),
    Architecture("sm87", "nvidia", None, 32, 163, "e4m3", "sm86", "orin"),
    Architecture("sm89", "nvidia", "sm89", 32, 99, "e4m3", "sm86", "l4 l20 l40 l40s rtx4060 rtx4070 rtx4080 rtx4090"),
    Architecture("sm90", "nvidia", "sm90", 32, 227, "e4m3", None, "h20 h100 h200 h800 gh200"),
    # The mma.sync of these two has no FP8: their compiler widens it, in every step.
    Architecture("sm100", "nvidia", None, 32, 227, "e4m3", "sm86", "b200 gb200"),
    Architecture("sm103", "nvidia", None, 32, 227, "e4m3", "sm86", "b300 gb300", "sm100"),
    Architecture("sm120", "nvidia", None, 32, 99, "e4m3", "sm89", "rtx5060 rtx5070 rtx5080 rtx5090 rtxpro6000"),
    Architecture("sm121", "nvidia", None, 32, 99, "e4m3", "sm89", "gb10", "sm120"),
    Architecture("gfx90a", "amd", "cdna", 64, 64, "e4m3", None, "mi210 mi250 mi250x"),
    Architecture("gfx942", "amd", "cdna", 64, 64, "e4m3fnuz", None, "mi300a mi300x mi308x mi325x"),
    Architecture("gfx950", "amd", "cdna", 64, 160, "e4m3", None, "mi350x mi355x"),
    # No card is named so: each stands for the rows below that fall back on it, which share one code object.
    Architecture("gfx11", "amd", "rdna", 32, 64, "e4m3", None, "", "gfx11-generic"),
    Architecture("gfx12", "amd", "rdna", 32, 64, "e4m3", None, "", "gfx12-generic"),
    _radeon("gfx1100", "gfx11", "rx7900xt rx7900xtx rx7900gre w7800 w7900"),
    _radeon("gfx1101", "gfx11", "rx7700xt rx7800xt w7700 v710"),
    _radeon("gfx1102", "gfx11", "rx7600 rx7600xt rx7700s"),
    _radeon("gfx1103", "gfx11", "760m 780m"),
    _radeon("gfx1150", "gfx11", "880m 890m"),
    _radeon("gfx1151", "gfx11", "8050s 8060s"),
    _radeon("gfx1152", "gfx11", "840m 860m"),
    _radeon("gfx1153", "gfx11", "820m"),
    _radeon("gfx1200", "gfx12", "rx9060 rx9060xt"),
    _radeon("gfx1201", "gfx12", "rx9070 rx9070xt r9700"),
)
ARCHITECTURES = {architecture.name: architecture for architecture in _TABLE}
# For a compute capability from 8.0 on that has no row: the driver compiles this one's PTX, and its tiles fit any card.
OTHER_NVIDIA = "sm86"

# The architectures that have instances of their own.
ARCHS = tuple(each.name for each in _TABLE if each.family)
AMD_ARCHS = tuple(name for name in ARCHS if ARCHITECTURES[name].vendor == "amd")
NVIDIA_ARCHS = tuple(name for name in ARCHS if ARCHITECTURES[name].vendor == "nvidia")


def cards_of(arch: str) -> tuple[str, ...]:
    """The architectures of real cards that look for their kernels in `arch` first."""
    return tuple(each.name for each in _TABLE if each.cards and each.lineage()[0] == arch)


def archs_of(family: str) -> tuple[str, ...]:
    return tuple(each.name for each in _TABLE if each.family == family)


def find_architecture(card: str) -> Architecture | None:
    """Reads names such as `gfx942:xnack-`, `sm_90a`, `MI300X` and `RTX 4090`, as `fa::arch_for` does."""
    name = re.sub(r"[ _-]", "", card.partition(":")[0].lower())
    if match := re.fullmatch(r"sm([89][0-9]|[1-9][0-9]{2})[af]?", name):
        return ARCHITECTURES.get(f"sm{match[1]}", ARCHITECTURES[OTHER_NVIDIA])
    return next((each for each in _TABLE if name in (each.name, *each.cards.split())), None)


def supported_cards() -> str:
    """For the error that an unknown card gets."""
    rows = (f"{each.name} ({', '.join(each.cards.upper().split())})" for each in _TABLE if each.cards)
    return f"{', '.join(rows)}, and any other NVIDIA card from sm80 on"
