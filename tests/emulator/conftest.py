import functools
import os
from pathlib import Path

import pytest
import torch

from tools.build_support import hip_toolchain
from tools.emulator.amd.library import Library

# Floats round after every step, and the host has hardware for fp16, so that host and device agree to the bit.
FLAGS = ["-ffp-contract=off", "-fwrapv", "-Xarch_host", "-march=native"]


@pytest.fixture(autouse=True, scope="session")
def toolchain():
    if torch.version.hip:
        pytest.skip("a ROCm build of torch has already loaded the real HIP runtime")
    if not hip_toolchain.installed():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("the HIP toolchain is not set up; run tools/toolchain")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def library(toolchain):
    """library(name, arch) is tests/emulator/kernels/<name>.hip, compiled."""
    return functools.cache(lambda name, arch: Library(arch, [Path(__file__).parent / "kernels" / f"{name}.hip"], FLAGS))
