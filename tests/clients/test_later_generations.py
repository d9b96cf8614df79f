"""The flash-attn-3 distribution, and flash-attn-4 beside this package. Clients look for both as they are imported."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.native

ROOT = Path(__file__).parents[2]


def run_python(*arguments, site):
    path = os.pathsep.join(filter(None, (str(site), str(ROOT), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True)
    print(result.stdout)
    assert result.returncode == 0, result.stderr[-4000:]


def test_clients_of_flash_attention_3_run_these_kernels(tmp_path):
    source, site = shutil.copytree(ROOT / "flash-attn-3", tmp_path / "source"), tmp_path / "site"
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source, site=site)
    run_python("-m", "pytest", "-q", Path(__file__).with_name("with_flash_attn_3.py"), site=site)


def test_flash_attn_4_is_found_in_another_folder(tmp_path):
    """Its wheel holds only flash_attn/cute."""
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    (tmp_path / "flash_attn" / "cute" / "__init__.py").write_text("generation = 4\n")
    check = "import flash_attn.cute; assert flash_attn.cute.generation == 4 and flash_attn.flash_attn_func"
    run_python("-c", check, site=tmp_path)
