"""An emulated suite cannot pass by running nothing. A made-up library and log stand in for an emulated build."""

import os
import subprocess
import sys

from tools.build_support.common import ROOT

LIBRARY = """
import dataclasses, os
from flash_attn._dispatch import library

info = dataclasses.replace(library.build_info(), kernels=tuple(os.environ["BUILT"].split()))
library.build_info = lambda: info
"""
TESTS = """
import os, pytest

@pytest.mark.parametrize("name", ["forward_general", "backward"])
def test_launch(name):
    with open(os.environ["FLASH_ATTN_EMULATOR_LOG"], "a") as log:
        print(f"_ZN2fa6kernelINS_9instances{len(name)}{name}EEEv", file=log)

def test_attention(backend):
    backend.require()
"""


def session(folder, built, *options):
    (folder / "made_up_library.py").write_text(LIBRARY)
    (folder / "test_made_up.py").write_text(TESTS)
    settings = {"BUILT": built, "FLASH_ATTN_EMULATED_ARCH": "gfx90a", "PYTHONPATH": f"{ROOT}{os.pathsep}{folder}"}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | settings
    command = [sys.executable, "-m", "pytest", "-p", "made_up_library", "-p", "tests.conftest", *options]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_a_kernel_that_no_worker_launched_fails_the_session(tmp_path):
    status, output = session(tmp_path, "forward forward_general backward", "--run-every-kernel", "--numprocesses=2")
    failures = [line for line in output.splitlines() if "FAILED" in line]
    assert (status, failures) == (1, ["FAILED: forward is built, but ran in no test"]), output


def test_a_filter_that_matches_nothing_fails_the_tests_that_need_a_kernel(tmp_path):
    status, output = session(tmp_path, "", "-k", "attention")
    assert status == 1 and "is not in this build" in output, output
