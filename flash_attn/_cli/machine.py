"""This installation and its devices, described for a bug report."""

import os
import platform
from collections import Counter

import torch

import flash_attn
from flash_attn._api.explain import arch_of
from flash_attn._dispatch import library
from flash_attn._kernels import tuning


def variables() -> dict[str, str]:
    """Settings that can choose another back end or library."""
    return {name: value for name, value in sorted(os.environ.items()) if name.startswith("FLASH_ATT")}


def description() -> str:
    build, record = library.build_info(), library.build_record()
    counts = Counter(kernel.split("_")[0] for kernel in build.kernels)
    kernels = ", ".join(f"{count} for {arch}" for arch, count in counts.items()) or "none"
    if record.get("kernel_filter"):
        kernels += f" (only those matching {record['kernel_filter']})"
    toolkit = f" and {build.runtime.upper()} {record['toolkit']}" if record.get("toolkit") else ""
    facts = {
        "flash-attn": f"{flash_attn.__version__} API, independent implementation",
        "revision": record.get("revision", "unknown"),
        "library": library.PATH,
        "built with": f"torch {record.get('torch', 'unknown')}{toolkit}",
        "GPU kernels": kernels + (", emulated" if build.emulated else ""),
        "CPU kernels": build.cpu_isa,
        "tuning": f"{len(tuning.active())} choices from {tuning.path()}" if tuning.active() else "none",
        "torch": torch.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
    }
    for index in range(torch.cuda.device_count()):
        device = torch.device("cuda", index)
        facts[str(device)] = f"{torch.cuda.get_device_name(device)}, {arch_of(device)}"
    lines = [f"{name:<12} {value}" for name, value in facts.items()]
    return "\n".join([*lines, *(f"{name}={value}" for name, value in variables().items())])
