"""Blocks of the backward pass wait for each other. The sums are right whatever else holds the card."""

import pytest
import torch

import flash_attn
from tests.support.case import Case
from tests.support.compare import assert_identical

pytestmark = pytest.mark.gpu

MASKS = {
    "full": {},
    "causal": {"causal": True},
    "window": {"window_size": (700, 90)},
    "chunks": {"attention_chunk": 900},
}


def gradients(tensors, **options):
    *inputs, dout = tensors
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(flash_attn.flash_attn_func(*inputs, deterministic=True, **options), inputs, dout)


def draw(backend, head_dim):
    backend.require_case(Case(head_dim=head_dim, deterministic=True), backward=True)
    torch.manual_seed(0)
    return torch.randn(4, 2, 3000, 8, head_dim, device=backend.device, dtype=torch.bfloat16).unbind()


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_streams_that_compete_for_the_card_give_the_bits_of_one(backend, mask, head_dim):
    tensors = draw(backend, head_dim)
    alone = gradients(tensors, **mask)
    results = []
    for priority in (0, -1, 0, -1):
        stream = torch.cuda.Stream(priority=priority)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            results += [gradients(tensors, **mask) for _ in range(3)]
    torch.cuda.synchronize()
    for result in results:
        for name, actual, expected in zip(("dq", "dk", "dv"), result, alone, strict=True):
            assert_identical(name, actual, expected)
