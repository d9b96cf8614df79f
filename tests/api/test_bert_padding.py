"""Padding and unpadding, as clients import them."""

import torch

from flash_attn import bert_padding


def test_unpadding_and_padding_are_inverses():
    x = torch.randn(2, 4, 3, requires_grad=True)
    mask, unused = torch.tensor([[0, 1, 1, 0], [1, 0, 0, 0]]), torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]])
    tokens, indices, cu_seqlens, longest, used = bert_padding.unpad_input(x, mask, unused)
    assert (indices.tolist(), cu_seqlens.tolist(), longest, used.tolist()) == ([1, 2, 3, 4], [0, 3, 4], 3, [2, 1])
    assert cu_seqlens.dtype == used.dtype == torch.int32 and type(longest) is int
    assert torch.equal(bert_padding.IndexFirstAxis.apply(x.flatten(0, 1), indices), tokens)
    padded = bert_padding.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * (mask + unused)[..., None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)
    assert bert_padding.rearrange(x, "b s d -> (b s) d").shape == (8, 3)


def test_unpadding_concatenated_sequences():
    lengths = torch.tensor([[2, 1, 0, 0], [4, 0, 0, 0]])
    tokens, _, cu_seqlens, longest = bert_padding.unpad_input_for_concatenated_sequences(
        torch.arange(8).view(2, 4), lengths
    )
    assert (tokens.tolist(), cu_seqlens.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4)
