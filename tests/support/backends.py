"""The back ends that this process can reach, and whether one of them can run a given call."""

import functools
import os
import re
from dataclasses import dataclass
from typing import ClassVar

import pytest
import torch


@dataclass(frozen=True)
class Backend:
    arch: str  # As flash_attn.explain takes it.
    device: str
    emulated: bool = False
    reference: bool = False

    must_be_built: ClassVar[bool] = False
    kernel_pattern: ClassVar[str | None] = None

    @property
    def name(self):
        return f"reference_{self.device}" if self.reference else self.arch

    @property
    def is_gpu(self):
        return self.device != "cpu"

    @property
    def marks(self):
        return [pytest.mark.gpu] if self.is_gpu else []

    def runs(self, instance):
        from flash_attn._kernels.architectures import find_architecture

        architecture = find_architecture(self.arch)
        return architecture is not None and instance.arch in architecture.lineage()

    def require(self, **query):
        """The names of the kernels for a call, in `flash_attn.explain`'s words. Skips the test if they cannot run."""
        import flash_attn  # Not at the top: the tests of the tools run without the library.

        answer = flash_attn.explain("cpu" if self.reference else self.arch, **query)
        if not answer.supported:
            pytest.skip(answer.reason)
        names = [kernel.name for kernel in answer.kernels]
        if self.kernel_pattern and not any(re.search(self.kernel_pattern, name) for name in names):
            pytest.skip("left out by --kernel")
        for kernel in answer.kernels:
            if not kernel.built:
                if self.must_be_built:
                    pytest.fail(f"{kernel.name} is not in this build")
                pytest.skip("its kernel is not in this build")
        return names

    def require_case(self, case, backward=False):
        return self.require(**case.query(backward))


def _gpu_arch():
    if os.environ.get("FLASH_ATTN_BACKEND") in ("sm80", "sm86", "sm89"):
        return os.environ["FLASH_ATTN_BACKEND"]
    card = torch.cuda.get_device_properties(0)
    return card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm{card.major}{card.minor}"


@functools.cache
def present():
    """The emulated architecture alone, or else the CPU and then the GPU, if there is one."""
    if arch := os.environ.get("FLASH_ATTN_EMULATED_ARCH"):
        return (Backend(arch, "cpu", emulated=True),)
    reference = os.environ.get("FLASH_ATTN_BACKEND") == "reference"
    cpu = Backend("cpu", "cpu", reference=reference)
    return (cpu, Backend(_gpu_arch(), "cuda", reference=reference)) if torch.cuda.is_available() else (cpu,)
