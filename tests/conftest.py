"""Markers, options and the `backend` fixture."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.launch_log import LaunchLog
from tests.support import backends

os.environ["FLASH_ATTN_TUNING_FILE"] = ""  # The tests expect the planner's own choices.

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
MARKERS = {
    "gpu": "needs a real GPU; as a mark on a test, it also leaves out the other back ends",
    "native": "too large for the emulator",
    "slow": "runs only with --slow",
    "small": "small enough to run under compute-sanitizer",
}

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=50, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--require-kernels", action="store_true", help="fail, not skip, where a kernel is not built")
    parser.addoption("--run-every-kernel", action="store_true", help="fail if an emulated kernel ran in no test")
    parser.addoption("--kernel", metavar="REGEX", help="skip the cases that use no kernel with a matching name")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    built = _emulated_kernels()
    # A filter that matches nothing would skip every test.
    backends.Backend.must_be_built = config.getoption("--require-kernels") or built == ()
    if config.getoption("--run-every-kernel") and not hasattr(config, "workerinput"):
        if not built:
            raise pytest.UsageError("--run-every-kernel needs tools/emulate, and a FLASH_ATTN_KERNELS that matches")
        config.pluginmanager.register(LaunchLog(built))
    backends.Backend.kernel_pattern = config.getoption("--kernel")
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))


def _emulated_kernels():
    """None outside an emulator, where the tests of the tools run without the library."""
    if not os.environ.get("FLASH_ATTN_EMULATED_ARCH"):
        return None
    from flash_attn._dispatch import library

    return library.build_info().kernels


def pytest_generate_tests(metafunc):
    """Runs a test that takes `backend` on each one present, unless the test names its own."""
    chosen = any("backend" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "backend" not in metafunc.fixturenames or chosen:
        return
    present = backends.present()
    if metafunc.definition.get_closest_marker("gpu"):
        present = present[-1:]
    metafunc.parametrize("backend", [pytest.param(each, id=each.name, marks=each.marks) for each in present])


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: pass --slow")
    if item.get_closest_marker("gpu") and not backends.present()[-1].is_gpu:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("native") and backends.present()[-1].emulated:
        pytest.skip("too large for the emulator")


@pytest.fixture(scope="session")
def pretrained():
    """(model, tokenizer), in fp32 on the CPU."""
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
        return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32), tokenizer
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"{PRETRAINED} cannot be downloaded: {error}")
