"""Each way of installing gives a package that runs from outside the checkout, with no compiler in reach."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from filelock import FileLock

from flash_attn._kernels.manifest import AMD_ARCHS
from tools.build_support import hip_toolchain
from tools.build_support.common import ROOT

PROBE = """
import importlib.metadata, pathlib, sys, torch
import flash_attn, flash_attn_2_cuda

here = pathlib.Path(sys.argv[1])
assert all(here in pathlib.Path(module.__file__).parents for module in (flash_attn, flash_attn_2_cuda))
# What transformers and diffusers ask before they use the package.
distribution = importlib.metadata.distribution("flash_attn")
assert here in pathlib.Path(distribution.locate_file("flash_attn")).parents
assert distribution.version == flash_attn.__version__ == "2.8.3"
assert "flash-attn" in importlib.metadata.packages_distributions()["flash_attn"]

q, k, v = torch.randn(3, 1, 70, 2, 32).unbind()
expected = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
torch.testing.assert_close(flash_attn.flash_attn_func(q, k, v, causal=True), expected.transpose(1, 2))
"""
# This alone needs a compiler, and the wheel's headers.
SCORE_PROBE = """
import torch, flash_attn

q = torch.randn(1, 2, 70, 32)
expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, scale=0.25)
torch.testing.assert_close(flash_attn.flex_attention(q, q, q, lambda score, *_: score / 4, scale=1), expected)
"""


def run(*command, cwd=ROOT, **settings):
    environment = os.environ | {"GPU_ARCHS": "cpu", "PYTHON": sys.executable} | settings
    result = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-4000:]
    return result.stdout + result.stderr


def install(source, target, *options):
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", target, *options, source)


def assert_works(target):
    run(sys.executable, "-c", PROBE, target, cwd=target.parent, PYTHONPATH=str(target), PATH="")


@pytest.fixture
def checkout():
    """setuptools stages its files inside the checkout, so only one test at a time may package it."""
    (ROOT / "build").mkdir(exist_ok=True)
    with FileLock(ROOT / "build" / "packaging.lock"):
        yield ROOT


@pytest.fixture
def wheel(checkout, tmp_path):
    run(checkout / "tools/wheel", tmp_path, FLASH_ATTN_BUILD_DIR=str(checkout / "build" / "wheel-test"))
    (path,) = tmp_path.glob("*.whl")
    return path


def test_wheel(wheel, tmp_path):
    assert wheel.name.startswith("flash_attn-2.8.3-py3-none-linux_")
    top_level = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert top_level == {"flash_attn", "flash_attn_2_cuda.py", "flash_attn-2.8.3.dist-info"}
    install(wheel, tmp_path / "site")
    assert_works(tmp_path / "site")
    settings = {"PYTHONPATH": str(tmp_path / "site"), "FLASH_ATTN_CACHE_DIR": str(tmp_path / "cache")}
    assert "compiling a score_mod" in run(sys.executable, "-c", SCORE_PROBE, cwd=tmp_path, **settings)
    assert "compiling" not in run(sys.executable, "-c", SCORE_PROBE, cwd=tmp_path, **settings)


@pytest.mark.skipif(not os.environ.get("OTHER_TORCH_PYTHON"), reason="OTHER_TORCH_PYTHON names no second Python")
def test_the_same_wheel_under_another_torch(wheel, tmp_path):
    install(wheel, tmp_path / "site")
    reports = [
        run(python, "-m", "flash_attn", "selftest", "--device", "cpu", cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
        for python in (sys.executable, os.environ["OTHER_TORCH_PYTHON"])
    ]
    assert len({line for report in reports for line in report.splitlines() if line.startswith("torch ")}) == 2


@pytest.mark.slow
def test_sdist(checkout, tmp_path):
    run(sys.executable, "-c", "import sys, setuptools.build_meta as b; b.build_sdist(sys.argv[1])", tmp_path)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    ck = "third_party/composable_kernel"
    assert {"REVISION", "LICENSE", f"{ck}/LICENSE", f"{ck}/include/ck_tile/core.hpp"} <= names
    assert not any(name.endswith(".so") for name in names)
    install(sdist, tmp_path / "site", "--no-build-isolation")
    assert_works(tmp_path / "site")


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_git_url_with_build_isolation(tmp_path):
    install(f"git+{ROOT.as_uri()}", tmp_path / "site")
    assert_works(tmp_path / "site")


def real_hip_runtime():
    named = os.environ.get("REAL_HIP_RUNTIME") or "/opt/rocm/lib/libamdhip64.so"
    return named if Path(named).is_file() and (shutil.which("hipcc") or hip_toolchain.installed()) else None


@pytest.mark.slow
@pytest.mark.skipif(not real_hip_runtime(), reason="needs ROCm, or a libamdhip64.so named in REAL_HIP_RUNTIME")
def test_amd_wheel_links_and_holds_every_instance(checkout, tmp_path):
    settings = {"FLASH_ATTN_HIP_RUNTIME": real_hip_runtime(), "FLASH_ATTN_BUILD_DIR": str(checkout / "build/amd-wheel")}
    output = run(checkout / "tools/wheel", tmp_path, GPU_ARCHS=";".join(AMD_ARCHS), **settings)
    assert f"instances for {', '.join(AMD_ARCHS)}" in output
    ck, (wheel,) = "flash_attn/_include/composable_kernel", tmp_path.glob("*.whl")
    assert {f"{ck}/LICENSE", f"{ck}/include/ck_tile/core.hpp"} <= set(zipfile.ZipFile(wheel).namelist())
