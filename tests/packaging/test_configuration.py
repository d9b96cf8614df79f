"""From the environment to targets, instances and tools; a bad setting stops the build with its remedy."""

import subprocess
import sys
import zipfile

import pytest

from flash_attn._kernels.manifest import Instance
from tools.build_support import composable_kernel, targets
from tools.build_support.builder import Build
from tools.build_support.common import ROOT, BuildError
from tools.build_support.targets import Targets, choose_instances, choose_targets
from tools.build_support.wheels import PinnedWheel


@pytest.fixture
def machine(monkeypatch):
    def with_gpus(amd=(), nvidia=()):
        monkeypatch.setattr(targets, "amd_gpus_present", lambda: list(amd))
        monkeypatch.setattr(targets, "nvidia_gpus_present", lambda: list(nvidia))

    with_gpus()
    return with_gpus


@pytest.mark.parametrize(
    ("variable", "value", "archs"),
    [
        ("GPU_ARCHS", "gfx950;gfx942:sramecc+:xnack-", ("gfx942", "gfx950")),
        ("GPU_ARCHS", "sm_90a, sm89", ("sm86", "sm89", "sm90")),
        ("GPU_ARCHS", "amd", ("gfx90a", "gfx942", "gfx950", "gfx11", "gfx12")),
        ("GPU_ARCHS", "RX9070XT;gfx1200", ("gfx12",)),
        ("GPU_ARCHS", "sm120", ("sm86", "sm89")),
        ("GPU_ARCHS", "MI300X;mi355x", ("gfx942", "gfx950")),
        ("GPU_ARCHS", "h100,rtx-4090", ("sm86", "sm89", "sm90")),
        ("GPU_ARCHS", "cpu", ()),
        ("GPU_ARCHS", "native", ("sm80",)),
        ("PYTORCH_ROCM_ARCH", "gfx908;gfx90a;gfx1030;gfx1100;gfx1151", ("gfx90a", "gfx11")),
        ("TORCH_CUDA_ARCH_LIST", "7.5 8.6 9.0a 12.0+PTX", ("sm86", "sm89", "sm90")),
        ("TORCH_CUDA_ARCH_LIST", "Ampere+PTX", ("sm80", "sm86")),
    ],
)
def test_the_environment_overrides_the_gpus_present(machine, monkeypatch, variable, value, archs):
    machine(nvidia=["sm80"])
    monkeypatch.setenv(variable, value)
    assert choose_targets("cuda").archs == archs


@pytest.mark.parametrize(
    ("amd", "nvidia", "torch_vendor", "archs"),
    [
        ([], [], "cpu", ()),
        (["gfx942"] * 8, [], "cuda", ("gfx942",)),  # The torch of an isolated build.
        (["gfx1036"], ["sm89"], "cuda", ("sm86", "sm89")),
        (["gfx1036", "gfx1201", "gfx1103"], [], "hip", ("gfx11", "gfx12")),
        (["gfx90a"], ["sm90"], "hip", ("gfx90a",)),
        ([], ["sm90"], "cpu", ("sm90",)),
    ],
)
def test_the_default_is_the_gpus_present(machine, amd, nvidia, torch_vendor, archs):
    machine(amd, nvidia)
    assert choose_targets(torch_vendor).archs == archs


def test_a_gpu_never_gets_a_cpu_build_silently(machine, capsys):
    assert choose_targets("cuda").archs == ()
    assert "CPU only" in capsys.readouterr().err
    machine(nvidia=["sm75"])
    with pytest.raises(BuildError, match="sm75.*GPU_ARCHS=cpu"):
        choose_targets("cuda")


def test_amd_names_come_from_the_driver(tmp_path):
    for node, version in enumerate([0, 90010, 90402, 90500, 110001]):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {version}\n")
    assert targets.amd_gpus_present(tmp_path) == ["gfx90a", "gfx942", "gfx950", "gfx1101"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"GPU_ARCHS": "gfx942;gfx9000"}, "'gfx9000'; known: .*sm90.*H100.*gfx942.*MI300X"),
        ({"GPU_ARCHS": "gfx942;sm90"}, "one vendor"),
        ({"GPU_ARCHS": "sm90", "FLASH_ATTN_KERNELS": "("}, "not a regular expression"),
        ({"GPU_ARCHS": "sm90", "CUDA_HOME": "/no/such/folder"}, "CUDA_HOME=/no/such/folder has no bin/nvcc"),
        ({"GPU_ARCHS": "gfx942", "ROCM_HOME": "/no/such/folder"}, "ROCM_HOME=/no/such/folder has no bin/hipcc"),
        ({"GPU_ARCHS": "cpu", "CXX": "no-such-compiler"}, "install g\\+\\+"),
        ({"GPU_ARCHS": "cpu", "MAX_JOBS": "0"}, "MAX_JOBS is '0'"),
    ],
)
def test_a_bad_setting_stops_the_build_before_it_writes(monkeypatch, tmp_path, settings, message):
    for name, value in {**settings, "FLASH_ATTN_BUILD_DIR": str(tmp_path / "folder")}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(BuildError, match=message):
        Build().make_library()
    assert not any(tmp_path.iterdir())


def test_a_ck_dir_needs_the_headers(monkeypatch, tmp_path):
    monkeypatch.setenv("CK_DIR", str(tmp_path))
    with pytest.raises(BuildError, match="ck_tile/core.hpp"):
        composable_kernel.include_dir()


def test_a_download_with_another_hash_is_discarded(monkeypatch, tmp_path):
    monkeypatch.setenv("FLASH_ATTN_CACHE_DIR", str(tmp_path))
    wheel = tmp_path / "wheels" / "headers-1" / "headers-1-py3-none-any.whl"
    wheel.parent.mkdir(parents=True)
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("include/header.h", "")
    with pytest.raises(BuildError, match="not the pinned"):
        PinnedWheel("headers", "1", "0" * 64).unpack({"include/": tmp_path / "unpacked"})
    assert not wheel.exists() and not (tmp_path / "unpacked").exists()


@pytest.mark.parametrize(
    ("pattern", "tuning", "tags"),
    [
        ("", "0", ["", "wide"]),
        ("", "1", ["", "wide", "wider"]),
        ("wide", "0", ["wide"]),
        ("wide", "1", ["wide", "wider"]),
    ],
)
def test_alternative_tiles_need_a_request(monkeypatch, pattern, tuning, tags):
    common = {"family": "sm80", "role": "forward", "dtype": "bf16", "head_dim": 64, "block_q": 64, "block_k": 64}
    manifest = [Instance("sm80", tag=tag, on_request=tag == "wider", **common) for tag in ("", "wide", "wider")]
    monkeypatch.setenv("FLASH_ATTN_KERNELS", pattern)
    monkeypatch.setenv("FLASH_ATTN_TUNING_KERNELS", tuning)
    chosen = choose_instances([*manifest, Instance("sm86", **common)], Targets(("sm80",)))
    assert [instance.tag for instance in chosen] == tags


def test_the_build_does_not_import_the_package_that_it_builds():
    modules = "tools.build_support.__main__, tools.build_support.wheel_check, tools.emulator.__main__"
    listing = "from flash_attn._kernels.manifest import all_instances; all_instances()"
    check = f"import sys, {modules}; {listing}; sys.exit('flash_attn' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)
