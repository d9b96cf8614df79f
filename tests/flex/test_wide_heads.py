"""A score function is compiled into the kernels for wide heads too."""

import pytest
import torch

from tests.flex.common import DTYPE, assert_right, blocks_for, causal
from tests.flex.test_score_functions import Shaped


@pytest.mark.slow
def test_both_passes_and_the_captured_tensors_gradients(backend):
    for backward in (False, True):
        backend.require(head_dim=512, block_mask=True, bias_gradient=True, backward=backward)
    shapes = (1, 4, 70, 512), (1, 2, 133, 512), (1, 2, 133, 512)
    q, k, _ = inputs = [torch.randn(shape).to(backend.device, DTYPE).requires_grad_() for shape in shapes]
    score_mod = Shaped(backend)
    assert_right(inputs, list(score_mod.parameters()), score_mod=score_mod, block_mask=blocks_for(causal, q, k))
