"""FLASH_ATTN_BACKEND=reference, which is chosen at import and so needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flash_attn import flash_attn_func
from flash_attn._reference import backend as reference_backend


@pytest.mark.native
def test_it_passes_the_kernels_own_tests():
    files = "tests/conformance/test_features.py", "tests/serving/test_kvcache.py", "tests/api/test_rotary.py"
    own = f"{__file__}::test_only_the_reference_computes_in_pytorch"
    command = (
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        "not native and not gpu",
        *files,
        own,
    )
    environment = os.environ | {"FLASH_ATTN_BACKEND": "reference"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:]


def test_only_the_reference_computes_in_pytorch(backend):
    backend.require(dtype=torch.bfloat16, head_dim=64)
    q = torch.ones(1, 32, 1, 64, dtype=torch.bfloat16, device=backend.device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        flash_attn_func(q, q, q)
    assert ("aten::softmax" in {event.name for event in profile.events()}) == backend.reference


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("TRUE", True), ("Yes", True), ("0", False)])
def test_the_triton_back_ends_variable_is_an_alias(monkeypatch, value, expected):
    monkeypatch.delenv("FLASH_ATTN_BACKEND", raising=False)
    monkeypatch.setenv("FLASH_ATTENTION_TRITON_AMD_REF", value)
    assert reference_backend.requested() == expected
