"""The C++ that is written from the manifest: a source for each instance, and the planner's tables."""

from collections.abc import Sequence

from .architectures import ARCHITECTURES, OTHER_NVIDIA, supported_cards
from .manifest import Feature, Instance

BANNER = "// Generated from flash_attn/_kernels/manifest. Do not edit.\n"
FLAGS = ("deterministic", "writes_dq", "finds_delta", "wide_dq", "splits_keys", "persistent", "aligned_pages")
SIZES = ("head_dim", "head_dim_v", "block_q", "block_k", "packs")


def instance_source(instance: Instance, features: Feature | None = None) -> str:
    """Given `features`, the instance keeps its name and tiles, but is compiled for those."""
    scheme, dtype, kv_dtype = _types(instance)
    members = [f"Scheme kScheme = {scheme}", f"DType kDType = {dtype}", f"DType kKvDType = {kv_dtype}"]
    members.append(f"Features kFeatures = {_features(instance.features if features is None else features)}")
    values = [*((name, getattr(instance, name)) for name in SIZES + FLAGS), *instance.options.items()]
    members += [f"{type(value).__name__} {_constant(name)} = {_literal(value)}" for name, value in values]
    body = "".join(f"  static constexpr {member};\n" for member in members)
    name, role = instance.name, instance.role
    family = "::".join(filter(None, (instance.family, instance.subfamily)))
    return (
        f'{BANNER}#include "{instance.header}"\n'
        '#include "core/variant/features.h"\n'
        '#include "host/registry.h"\n\n'
        f"namespace fa::instances {{\nstruct {name} {{\n{body}}};\n}}  // namespace fa::instances\n\n"
        f"FA_REGISTER_KERNEL({name}, fa::{family}::launch_{role}<fa::instances::{name}>)\n"
    )


def kernel_table(manifest: Sequence[Instance]) -> str:
    """Lists unbuilt instances too, so that the planner can answer for any architecture on any machine."""
    names = {instance.name for instance in manifest}
    rows = []
    for instance in manifest:
        cells = [f'"{instance.name}"', f"Arch::{_constant(instance.arch)}", _users(instance, names)]
        cells += [f"Role::{_constant(instance.role)}", *_types(instance), _features(instance.features)]
        cells += [_literal(getattr(instance, name)) for name in (*SIZES, *FLAGS, "on_request", "most_keys")]
        resident = instance.options.get("resident_blocks", 1)
        cells += [_literal(resident), _literal(instance.options.get("saturating_blocks", resident))]
        rows.append("{" + ", ".join(cells) + "},\n")
    return BANNER + "".join(rows)


def _users(instance: Instance, names: set[str]) -> str:
    """A bit for each `Arch` that runs the instance: its own, and those that fall back on it for this kernel."""
    kernel, bits = instance.name.removeprefix(instance.arch), 0
    for index, architecture in enumerate(ARCHITECTURES.values(), start=1):
        if next((arch for arch in architecture.lineage() if arch + kernel in names), None) == instance.arch:
            bits |= 1 << index
    return hex(bits)


def architecture_table() -> str:
    """Included by csrc/host/plan/architecture.h."""
    rows = [("cpu", "", False), *((each.name, each.cards, each.vendor == "amd") for each in ARCHITECTURES.values())]
    table = "".join(f'    {{"{name}", "{cards}", {_literal(amd)}}},\n' for name, cards, amd in rows)
    return (
        f"{BANNER}enum class Arch {{ {', '.join(_constant(name) for name, _, _ in rows)} }};\n"
        f"inline constexpr ArchInfo kArchitectures[] = {{\n{table}}};\n"
        f"inline constexpr Arch kOtherNvidia = Arch::{_constant(OTHER_NVIDIA)};\n"
        f'inline constexpr char kSupportedCards[] = "{supported_cards()}";\n'
    )


def _constant(snake_case: str) -> str:
    return "k" + "".join(word.capitalize() for word in snake_case.split("_"))


def _features(features: Feature) -> str:
    return " | ".join(map(_constant, features.names())) or "0"


def _types(instance: Instance) -> tuple[str, str, str]:
    """The scheme, and the dtypes of the queries and of the keys that the kernel reads."""
    if instance.quantized:
        fp8 = _dtype(instance.architecture.fp8)
        return f"Scheme::{_constant(instance.dtype)}", fp8, fp8
    return "Scheme::kExact", _dtype(instance.dtype), _dtype(instance.kv_dtype)


def _dtype(name: str) -> str:
    return f"DType::{_constant(name.replace('fnuz', '_fnuz'))}"


def _literal(value: int | bool) -> str:
    return str(value).lower()
