"""The other tests reach only the processor's best kernels, and are too small for several threads."""

import pytest
import torch

from tests.fused import test_activations, test_cross_entropy, test_merge, test_norm
from tests.support.backends import Backend

CPU = Backend("cpu", "cpu")


@pytest.fixture
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.mark.native
@pytest.mark.parametrize("instruction_set", ["portable", "avx2"])
def test_each_instruction_set_on_several_threads(instruction_set, three_threads, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_CPU_ISA", instruction_set)
    test_activations.test_swiglu_of_the_halves_of_one_tensor(CPU, torch.bfloat16, 12001)
    test_cross_entropy.test_both_passes(CPU, torch.float16, test_cross_entropy.EVERYTHING, 100, 1031)
    test_norm.test_both_passes(CPU, (301, 333), torch.bfloat16, rms=False)
    test_merge.test_both_passes(CPU, (2, 301, 3, 59), torch.float32)
