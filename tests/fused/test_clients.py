"""Cross-entropy as training frameworks call it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from tests.clients.test_distributed import torchrun
from tests.fused.common import normal


@pytest.mark.native
def test_tensor_parallel_cross_entropy_on_two_ranks():
    assert torchrun("tests/fused/two_ranks.py").count("all agree") == 2


@pytest.mark.parametrize("checkpointed", [False, True])
def test_log_probabilities_as_verl_takes_them(backend, checkpointed):
    """Under autocast, from a view of the head's output that is scaled in place, and with the gradient in place."""
    hidden, head = (normal(backend, *shape, dtype=torch.float32).requires_grad_() for shape in [(1, 12, 16), (501, 16)])
    tokens, advantages = torch.randint(501, (12,), device=backend.device), normal(backend, 12)

    def fused(logits, labels):
        return -cross_entropy_loss(logits.reshape(-1, 501), labels, inplace_backward=True)[0]

    def plain(logits, labels):
        return logits.float().log_softmax(1).gather(1, labels[:, None])[:, 0]

    def policy_loss(log_probabilities):
        with torch.autocast(backend.device, torch.bfloat16):
            logits = (hidden @ head.T).squeeze(0).div_(4.0)
            return (log_probabilities(logits, tokens.roll(-1)) * advantages).mean()

    loss = checkpoint(policy_loss, fused, use_reentrant=False) if checkpointed else policy_loss(fused)
    expected = policy_loss(plain)
    torch.testing.assert_close(loss, expected)
    gradients = [torch.autograd.grad(each, (hidden, head)) for each in (loss, expected)]
    torch.testing.assert_close(*gradients, rtol=2**-6, atol=1e-4)
