import pytest
import torch

from tests.flex.common import CACHE


@pytest.fixture(autouse=True)
def seeded_with_a_cache_of_its_own(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setenv("FLASH_ATTN_CACHE_DIR", str(CACHE))
    yield
    torch.compiler.reset()
