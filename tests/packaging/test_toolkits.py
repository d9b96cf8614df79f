"""Toolkits and torches as their distributors lay them out: each is used, or refused at once with the remedy."""

import importlib.metadata
import subprocess
import sys
from dataclasses import replace

import pytest
from packaging.requirements import Requirement

from flash_attn._kernels import toolkits
from flash_attn._kernels.flags import instance_flags
from flash_attn._kernels.manifest import Instance
from flash_attn._kernels.settings import BuildError
from flash_attn._kernels.torch_setup import TorchSetup
from tools.build_support.common import ROOT
from tools.build_support.torch_setup import query_torch, require_stable_headers

ROCM_7_TORCH = TorchSetup("2.10.0+rocm7.1", "hip", "7.1.25424", "", [], [])


def lay_out(home, *names, text=""):
    for name in names:
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
        (home / name).chmod(0o755)
    return home


def rocm(home, major, minor, *extras):
    version = f"#define HIP_VERSION_MAJOR {major}\n#define HIP_VERSION_MINOR {minor}\n"
    lay_out(home, "include/hip/hip_version.h", text=version)
    return lay_out(home, "bin/hipcc", f"lib/libamdhip64.so.{major}", *extras)


def cuda(home, target=".", number=13000):
    lay_out(
        home / target, "include/cuda_runtime_api.h", "lib/libcudart_static.a", text=f"#define CUDART_VERSION {number}"
    )
    return lay_out(home, "bin/nvcc", "bin/nvcc.profile")


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A machine whose PATH is env/bin, whose packages are in env/packages, and whose own toolkits are in system."""
    for name in ("CUDA_HOME", "CUDA_PATH", "ROCM_HOME", "ROCM_PATH", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "env/bin"))
    monkeypatch.setattr(toolkits, "_in_python", lambda folder: [tmp_path / "env/packages" / folder])
    monkeypatch.setattr(toolkits, "SYSTEM_CUDA", tmp_path / "system")
    monkeypatch.setattr(toolkits, "SYSTEM_ROCM", tmp_path / "system")
    return tmp_path


@pytest.mark.parametrize("packages", [["_rocm_sdk_core"], ["_rocm_sdk_core", "_rocm_sdk_devel"]])
def test_rocm_from_pip_is_found_behind_its_launcher(root, packages):
    lay_out(root / "env", "bin/hipcc")
    rocm(root / "system", 7, 0)
    homes = [rocm(root / "env/packages" / name, 7, 2, "lib/llvm/amdgcn/bitcode/ocml.bc") for name in packages]
    toolkit = toolkits.find_hip(ROCM_7_TORCH)
    assert toolkit.compiler == homes[-1] / "bin/hipcc"
    assert f"--rocm-device-lib-path={homes[-1]}/lib/llvm/amdgcn/bitcode" in toolkit.device_flags
    assert toolkit.link_flags == [f"-L{homes[-1]}/lib", "-l:libamdhip64.so.7"]


def test_rocm_must_be_of_torchs_major_version(root, monkeypatch):
    rocm(root / "env", 6, 4)
    with pytest.raises(BuildError, match="env holds ROCm 6.4, but torch .* uses ROCm 7.1.*Install ROCm 7"):
        toolkits.find_hip(ROCM_7_TORCH, own=rocm(root / "own", 7, 1))
    rocm(root / "system", 7, 0)
    assert toolkits.find_hip(ROCM_7_TORCH).version == "7.0"
    monkeypatch.setenv("ROCM_HOME", str(root / "env"))
    with pytest.raises(BuildError, match="holds ROCm 6.4"):
        toolkits.find_hip(ROCM_7_TORCH)
    assert toolkits.find_hip(replace(ROCM_7_TORCH, vendor="cpu", hip_version=None)).version == "6.4"


@pytest.mark.parametrize("status", [0, 1])
def test_an_option_that_an_older_rocm_lacks_is_left_out(root, status):
    lay_out(rocm(root / "system", 7, 0), "bin/hipcc", text=f"#!/bin/sh\nexit {status}\n")
    forward = Instance("gfx942", "cdna", "forward", "bf16", 64, 64, 64)
    assert ("-amdgpu-mfma-vgpr-form" in instance_flags(toolkits.find_hip(ROCM_7_TORCH), forward)) == (status == 0)


def test_the_hip_runtime_is_torchs_own_and_the_newest(root):
    lay_out(root, "torch/libamdhip64.so.6", "torch/libamdhip64.so.10", "rocm/libamdhip64.so")
    assert toolkits.find_hip_runtime([root / "torch", root / "rocm"]) == root / "torch/libamdhip64.so.10"


@pytest.mark.parametrize("named", [False, True])
def test_condas_cuda_is_taken_before_the_systems(root, monkeypatch, named):
    cuda(root / "system")
    home = cuda(root / "env", "targets/x86_64-linux", 12080)
    if named:
        monkeypatch.setenv("CUDA_HOME", str(home))
    toolkit = toolkits.find_cuda()
    assert (toolkit.version, toolkit.compiler) == ("12.8", home / "bin/nvcc")
    assert f"-I{home}/targets/x86_64-linux/include" in toolkit.host_flags
    assert f"-L{home}/targets/x86_64-linux/lib" in toolkit.link_flags


@pytest.mark.parametrize("file", ["cuda_runtime_api.h", "libcudart_static.a"])
def test_an_incomplete_cuda_is_not_replaced_in_silence(root, file):
    cuda(root / "system")
    next(cuda(root / "env", "targets/x86_64-linux").rglob(file)).unlink()
    with pytest.raises(BuildError, match=f"env has nvcc but no {file}.*conda install"):
        toolkits.find_cuda()


def test_a_script_named_nvcc_is_no_toolkit(root):
    lay_out(root / "env", "bin/nvcc")
    with pytest.raises(BuildError, match="nvcc was not found"):
        toolkits.find_cuda()
    home = cuda(root / "system")
    assert toolkits.find_cuda().compiler == home / "bin/nvcc"


def test_a_preview_of_torch_without_the_stable_headers_is_refused(tmp_path):
    require_stable_headers(query_torch())
    with pytest.raises(BuildError, match=r"torch 2.10.0a0 has no torch/csrc/.*install a release"):
        require_stable_headers(replace(query_torch(), version="2.10.0a0", include_dir=str(tmp_path)))


def test_the_metadata_needs_no_recent_packaging_and_keeps_a_vendors_torch(tmp_path):
    """packaging.licenses came with packaging 24.2."""
    script = (
        "import sys; sys.modules['packaging.licenses'] = None; from setuptools import build_meta;"
        "build_meta.prepare_metadata_for_build_wheel(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, check=True)
    (folder,) = tmp_path.glob("*.dist-info")
    distribution = importlib.metadata.PathDistribution(folder)
    assert distribution.metadata["License"] == "BSD-3-Clause"
    (torch,) = (each.specifier for each in map(Requirement, distribution.requires) if each.name == "torch")
    versions = ["2.9.1", "2.10.0a0+b558c98.nv25.11", "2.10.0.dev20251101+rocm7.1", "2.10.0"]
    assert list(torch.filter(versions, prereleases=True)) == versions[1:]


@pytest.mark.parametrize(
    ("version", "archs", "cards", "codes"),
    [
        (
            "13.0",
            ["sm86"],
            ["sm86", "sm89", "sm90", "sm103", "sm120", "sm121"],
            "86:sm_86 86:sm_89 86:sm_100 86:sm_120 86:compute_86",
        ),
        ("13.0", ["sm89"], ["sm86", "sm120"], "89:sm_120 89:compute_89"),
        (
            "13.0",
            ["sm86", "sm89", "sm90"],
            ["sm86", "sm90", "sm120"],
            "86:sm_86 90a:sm_90a 89:sm_120 86:compute_86 89:compute_89",
        ),
        ("12.6", ["sm86"], ["sm89", "sm120"], "86:sm_89 86:compute_86"),
    ],
)
def test_each_nvidia_card_gets_machine_code_of_its_own(version, archs, cards, codes):
    flags = toolkits.Toolkit("cuda", version, ROOT, [], [], []).arch_flags(archs, cards)
    assert [flag.removeprefix("-gencode=arch=compute_").replace(",code=", ":") for flag in flags] == codes.split()
