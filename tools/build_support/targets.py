"""Which architectures and kernel instances a build is for."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from flash_attn._kernels.architectures import ARCHITECTURES, ARCHS, Architecture, find_architecture, supported_cards
from flash_attn._kernels.manifest import Instance
from flash_attn._kernels.settings import switched_on

from .common import BuildError, note

CUDA_GENERATIONS = {"ampere": "8.0 8.6", "ada": "8.9", "hopper": "9.0", "blackwell": "10.0 12.0"}
KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


@dataclass(frozen=True)
class Targets:
    archs: tuple[str, ...]  # Empty for a build with the CPU back end alone.
    cards: tuple[str, ...] = ()  # The architectures that were asked for, each of which gets machine code.

    @property
    def vendor(self) -> str:
        return ARCHITECTURES[self.archs[0]].runtime if self.archs else "cpu"


def _architecture(card: str) -> Architecture | None:
    """A card may be named as in torch's lists, such as `8.9+PTX`."""
    return find_architecture(re.sub(r"^(\d+)\.(\d[af]?)", r"sm\1\2", card.removesuffix("+ptx")))


def kernel_archs(card: str) -> list[str]:
    """The architectures whose instances a card runs."""
    architecture = _architecture(card)
    return architecture.lineage() if architecture else []


def amd_gpus_present(nodes: Path = KFD_NODES) -> list[str]:
    """Asks the kernel driver, since the torch of an isolated build may be for the other vendor."""
    names = []
    for properties in sorted(nodes.glob("*/properties")):
        try:
            match = re.search(r"^gfx_target_version (\d+)$", properties.read_text(), re.MULTILINE)
        except OSError:  # A container may read only the nodes that it was given.
            continue
        if match and (version := int(match[1])):
            names.append(f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}")
    return names


def nvidia_gpus_present() -> list[str]:
    if not (smi := shutil.which("nvidia-smi")):
        return []
    result = subprocess.run([smi, "--query-gpu=compute_cap", "--format=csv,noheader"], capture_output=True, text=True)
    return [f"sm{major}{minor}" for major, minor in re.findall(r"^(\d+)\.(\d)\s*$", result.stdout, re.MULTILINE)]


def choose_targets(torch_vendor: str) -> Targets:
    """GPU_ARCHS decides; failing that, torch's own lists; failing those, the GPUs present."""
    names = _split(os.environ.get("GPU_ARCHS", ""))
    if names and names != ["native"]:
        return _from_gpu_archs(names)
    if not names:
        lists = {"hip": "PYTORCH_ROCM_ARCH", "cuda": "TORCH_CUDA_ARCH_LIST"}
        for vendor in sorted(lists, key=lambda vendor: vendor != torch_vendor):
            if listed := _split(os.environ.get(lists[vendor], "")):
                expanded = " ".join(CUDA_GENERATIONS.get(name.removesuffix("+ptx"), name) for name in listed)
                return _supported_among(expanded.split(), lists[vendor])
    amd, nvidia = amd_gpus_present(), nvidia_gpus_present()
    # Beside an NVIDIA card, an AMD one is often just the processor's own graphics.
    prefer_amd = torch_vendor == "hip" and any(map(kernel_archs, amd))
    if present := amd if prefer_amd else nvidia or amd:
        return _supported_among(present, "this machine")
    if torch_vendor != "cpu":
        note("no GPU is visible and GPU_ARCHS is not set: building for the CPU only")
    return Targets(())


def choose_instances(manifest: Iterable[Instance], targets: Targets) -> list[Instance]:
    candidates = [instance for instance in manifest if instance.arch in targets.archs]
    pattern = os.environ.get("FLASH_ATTN_KERNELS", "")
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise BuildError(f"FLASH_ATTN_KERNELS={pattern!r} is not a regular expression: {error}") from None
    tuning = switched_on("FLASH_ATTN_TUNING_KERNELS")
    chosen = [each for each in candidates if regex.search(each.name) and (tuning or not each.on_request)]
    if candidates and not chosen:
        note(f"FLASH_ATTN_KERNELS={pattern!r} matches no kernel; `tools/build list` shows the names")
    return chosen


def _split(value: str) -> list[str]:
    return re.sub(r"[;,]", " ", value.lower()).split()


def _cards_of_vendor(vendor: str) -> list[str]:
    return [name for name, each in ARCHITECTURES.items() if each.vendor == vendor and each.cards]


def _from_gpu_archs(names: list[str]) -> Targets:
    names = [card for name in names if name != "cpu" for card in _cards_of_vendor(name) or [name]]
    if "native" in names:
        raise BuildError("GPU_ARCHS: 'native' cannot be combined with other names")
    if unknown := [name for name in names if not kernel_archs(name)]:
        known = f"cpu, native, amd, nvidia, {supported_cards()}"
        raise BuildError(f"GPU_ARCHS: there are no kernels for {unknown[0]!r}; known: {known}")
    return _supported_among(names, "GPU_ARCHS") if names else Targets(())


def _supported_among(names: list[str], origin: str) -> Targets:
    wanted = {arch for name in names for arch in kernel_archs(name)}
    archs = tuple(arch for arch in ARCHS if arch in wanted)
    skipped = ", ".join(sorted({name for name in names if not kernel_archs(name)}))
    if not archs:
        raise BuildError(
            f"{origin} has only {skipped}, for which there are no kernels. Set GPU_ARCHS=cpu to build for the CPU "
            f"alone; supported are {supported_cards()}"
        )
    if len({ARCHITECTURES[arch].vendor for arch in archs}) > 1:
        raise BuildError(f"{origin} mixes AMD and NVIDIA ({', '.join(archs)}); one build serves one vendor")
    if skipped:
        note(f"skipping {skipped} from {origin}: there are no kernels for it")
    cards = set(map(_architecture, names))
    return Targets(archs, tuple(name for name, each in ARCHITECTURES.items() if each in cards))
