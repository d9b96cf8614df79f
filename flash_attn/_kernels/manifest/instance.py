"""The record that describes one compiled kernel."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..architectures import ARCHITECTURES, ARCHS, Architecture

QUANTIZED_ROLES = ("quantized_forward", "quantized_backward")
ROLES = ("forward", "backward", "backward_dq", "decode", *QUANTIZED_ROLES)
DTYPES = ("fp16", "bf16")
FP8_DTYPES = ("e4m3", "e4m3fnuz")
SCHEMES = ("fp8", "sage", "sage_mxfp4")


class Feature(enum.Flag):
    """What an instance can do beyond plain attention. In csrc/core/variant/features.h, SOFT_CAP is kSoftCap."""

    SOFT_CAP = enum.auto()
    ALIBI = enum.auto()
    DROPOUT = enum.auto()
    ANY_SCALE = enum.auto()  # A scale that is not positive.
    PAGES = enum.auto()
    BIAS = enum.auto()
    TILE_MASK = enum.auto()
    BIAS_GRADIENT = enum.auto()
    SCORE_FUNCTION = enum.auto()
    LATENT = enum.auto()  # MLA. An instance that has it serves nothing else.
    CACHE_MASK = enum.auto()

    def names(self) -> list[str]:
        return [name.lower() for name, feature in Feature.__members__.items() if feature in self]


PLAIN = Feature(0)
GENERAL = Feature.SOFT_CAP | Feature.ALIBI | Feature.DROPOUT | Feature.ANY_SCALE
MASKED = GENERAL | Feature.BIAS | Feature.TILE_MASK | Feature.BIAS_GRADIENT


@dataclass(frozen=True)
class Instance:
    """One instantiation of `fa::<family>::launch_<role>`, compiled for one architecture."""

    arch: str
    family: str  # The C++ namespace: a family, or the vendor for a kernel that its families share.
    role: str
    dtype: str  # In a quantized role, the scheme: such a kernel writes any dtype.
    head_dim: int
    block_q: int
    block_k: int
    head_dim_v: int = 0  # Defaults to head_dim.
    kv_dtype: str = ""  # Defaults to dtype.
    features: Feature = PLAIN
    deterministic: bool = False
    writes_dq: bool = False  # A backward that needs no dQ accumulator.
    finds_delta: bool = False  # A backward that needs no pass before it.
    wide_dq: bool = False  # An FP8 backward whose product for dQ is in bf16.
    packs: int = 0  # A forward tile may hold several heads, each with a multiple of this many queries.
    splits_keys: bool = False  # A forward that can end an item as a part, for the merge.
    aligned_pages: bool = False  # It takes only pages of a multiple of 16 keys, and with pages no left padding.
    most_keys: int = 0  # If positive, it is chosen only for calls whose sequences have at most so many keys.
    options: Mapping[str, int | bool] = field(default_factory=dict, hash=False)  # `num_warps` becomes `kNumWarps`.
    tag: str = ""  # Tells apart instances whose names would otherwise be equal.
    on_request: bool = False  # An alternative tile, built only for tuning.
    compiler_flags: tuple[str, ...] = ()
    subfamily: str = ""  # A folder and namespace within the family's, such as "wide".

    def __post_init__(self) -> None:
        object.__setattr__(self, "head_dim_v", self.head_dim_v or self.head_dim)
        object.__setattr__(self, "kv_dtype", self.kv_dtype or self.dtype)
        self._require("arch", ARCHS)
        vendor = self.architecture.vendor
        families = {each.family for each in ARCHITECTURES.values() if each.vendor == vendor and each.family}
        self._require("family", (vendor, *sorted(families)))
        self._require("role", ROLES)
        self._require("dtype", SCHEMES if self.quantized else DTYPES)
        self._require("kv_dtype", (self.dtype, *FP8_DTYPES))
        if not re.fullmatch(r"[a-z0-9_]*", self.tag):
            raise ValueError(f"tag {self.tag!r} may hold only lower-case letters, digits and underscores")
        for option, value in self.options.items():
            if not re.fullmatch(r"[a-z][a-z0-9_]*", option) or not isinstance(value, int):
                raise ValueError(f"{self.name}: options map snake_case names to int or bool, got {option}={value!r}")

    def _require(self, attribute: str, allowed: tuple[str, ...]) -> None:
        value = getattr(self, attribute)
        if value not in allowed:
            raise ValueError(f"{attribute} is {value!r}; allowed: {', '.join(allowed)}")

    def alternative(self, tag: str) -> "Instance":
        return replace(self, tag=tag, on_request=True)

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def general(self) -> bool:
        return GENERAL in self.features

    @property
    def paged(self) -> bool:
        return Feature.PAGES in self.features

    @property
    def persistent(self) -> bool:
        """Whether it has no more blocks than the multiprocessors that it is given, and so honours sm_margin."""
        return self.role == "decode" or (self.family == "sm90" and not self.subfamily)

    @property
    def quantized(self) -> bool:
        return self.role in QUANTIZED_ROLES

    @property
    def header(self) -> str:
        """The kernel's entry, under csrc/."""
        vendor = self.architecture.vendor
        folder = vendor if self.family == vendor else f"{vendor}/{self.family}"
        folder += f"/{self.subfamily}" if self.subfamily else ""
        return f"{folder}/{self.role.replace('quantized', 'fp8')}/kernel.{'hpp' if vendor == 'amd' else 'cuh'}"

    @property
    def name(self) -> str:
        """A C identifier, such as `sm90_backward_fp16_d192v128_general` or `sm90_forward_bf16_d128_softcap_paged`."""
        # Tuning files store names, so the spelling of a role in them is fixed.
        parts = [self.arch, self.role.replace("quantized", "quantised"), self.dtype]
        if self.kv_dtype != self.dtype:
            parts.append(self.kv_dtype)
        parts.append(f"d{self.head_dim}" + (f"v{self.head_dim_v}" if self.head_dim_v != self.head_dim else ""))
        spelled = self.features & ~Feature.PAGES
        if MASKED in self.features:
            parts.append("masked")
            spelled &= ~MASKED
        elif self.general:
            parts.append("general")
            # In a decode kernel the bias is one of the general features.
            spelled &= ~(GENERAL | Feature.BIAS) if self.role == "decode" else ~GENERAL
        parts += [name.replace("_", "") for name in spelled.names()]
        if self.paged:
            parts.append("paged")
        if self.tag:
            parts.append(self.tag)
        return "_".join(parts)
