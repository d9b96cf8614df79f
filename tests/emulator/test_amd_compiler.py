"""The kernels as users get them, from the code generator of ROCm 7.2: no scratch, and none of the faulty forms."""

import pytest

from flash_attn._kernels.architectures import AMD_ARCHS
from tools.build_support import hip_toolchain
from tools.build_support.amd_compiler import compile_as_rocm
from tools.build_support.builder import Build
from tools.build_support.common import ROOT
from tools.emulator.amd.faulty_forms import faulty_instructions

# Kernels that have had scratch or a faulty form under this compiler, one with scaled MFMAs, and the fullest of RDNA.
SAMPLE = (
    "gfx942_backward_dq_bf16_d128",
    "gfx942_decode_bf16_d256_general_paged",
    "gfx950_quantised_forward_sage_d128",
    "gfx950_portable_rows",
    "gfx11_backward_bf16_d128",
    "gfx12_quantised_backward_fp8_d128",
    "gfx12_backward_bf16_d128",
)


@pytest.fixture
def compiled(monkeypatch):
    def compile_matching(archs, pattern):
        monkeypatch.setenv("GPU_ARCHS", ";".join(archs))
        monkeypatch.setenv("FLASH_ATTN_KERNELS", pattern)
        monkeypatch.setenv("FLASH_ATTN_TUNING_KERNELS", "1")
        monkeypatch.setenv("FLASH_ATTN_BUILD_DIR", str(ROOT / "build" / "amd-compiler"))
        monkeypatch.setenv("ROCM_HOME", str(hip_toolchain.prefix()))
        return {code.path.stem: code for code in compile_as_rocm(Build())}

    return compile_matching


def faults(codes):
    found = {}
    for name, code in codes.items():
        kernels = code.resources()
        assert kernels, name
        found[name] = [
            f"{symbol}: {each['scratch']} bytes of scratch" for symbol, each in kernels.items() if each["scratch"]
        ]
        found[name] += faulty_instructions(code.path.read_bytes(), code.arch)
    return {name: each for name, each in found.items() if each}


def test_a_sample_is_sound(compiled):
    codes = compiled(AMD_ARCHS, f"^({'|'.join(SAMPLE)})$")
    assert set(codes) == set(SAMPLE)
    assert faults(codes) == {}


@pytest.mark.slow
@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_every_kernel_is_sound(compiled, arch):
    assert faults(compiled([arch], "")) == {}
