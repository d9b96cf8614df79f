"""What clients import beside attention: padding, cross-entropy and normalisation."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from flash_attn import bert_padding
from flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.ops.triton.layer_norm import RMSNorm, layer_norm_fn, rms_norm_fn
from tests.api.common import with_gradients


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


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("smoothing", "scale", "z_scale"), [(0.0, 1.0, 0.0), (0.1, 0.7, 0.01)])
def test_cross_entropy(backend, smoothing, scale, z_scale, inplace):
    logits = torch.randn(40, 9000, device=backend.device, requires_grad=True)
    labels = torch.randint(9000, (40,), device=backend.device)
    labels[::7] = -100

    def truth(logits):
        z_losses = z_scale * (logits * scale).logsumexp(1).square() * (labels != -100)
        return F.cross_entropy(logits * scale, labels, label_smoothing=smoothing, reduction="none") + z_losses, z_losses

    def ours(logits):
        return cross_entropy_loss(logits.clone(), labels, None, smoothing, scale, z_scale, inplace_backward=inplace)

    torch.testing.assert_close(with_gradients(ours, logits), with_gradients(truth, logits))
    module = CrossEntropyLoss(-100, "mean", smoothing, scale, z_scale, return_z_loss=True)
    torch.testing.assert_close(module(logits, labels, logits.logsumexp(1)), [x.sum() / 34 for x in truth(logits)])


def test_cross_entropy_never_widens_all_the_logits():
    class LargestWideTensor(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
            result = op(*arguments, **keywords or {})
            if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
                self.elements = max(self.elements, result.numel())
            return result

    logits, labels = torch.randn(256, 8192).bfloat16().requires_grad_(), torch.randint(8192, (256,))
    with LargestWideTensor() as largest:
        cross_entropy_loss(logits, labels, label_smoothing=0.1)[0].sum().backward()
    assert 0 < largest.elements <= logits.numel() // 8
    (expected,) = torch.autograd.grad(
        F.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=0.1), logits
    )
    torch.testing.assert_close(logits.grad, expected)


def test_cross_entropy_refuses_a_label_that_is_no_class():
    with pytest.raises(RuntimeError, match="each label must be a class or ignore_index"):
        cross_entropy_loss(torch.randn(2, 5), torch.tensor([1, 5]))


@pytest.mark.parametrize("rms", [False, True])
def test_normalisation_with_every_option(rms):
    x, x1, residual = torch.randn(3, 2, 5, 32)
    weight, bias, weight1 = torch.randn(3, 32)
    rowscale = torch.rand(2, 5)
    out, out1, total, mask, mask1 = (rms_norm_fn if rms else layer_norm_fn)(
        x, weight, bias, residual, x1, weight1, None, 1e-3, 0.25, rowscale, True, zero_centered_weight=True,
        return_dropout_mask=True,
    )  # fmt: skip
    torch.testing.assert_close(total, (x * rowscale[..., None] * mask + x1 * mask1) / 0.75 + residual)
    centred = total if rms else total - total.mean(-1, keepdim=True)
    unit = centred / (centred.square().mean(-1, keepdim=True) + 1e-3).sqrt()
    torch.testing.assert_close((out, out1), (unit * (weight + 1) + bias, unit * (weight1 + 1)))
    assert 0.6 < mask.float().mean() < 0.9 and not torch.equal(mask, mask1)


def test_the_norm_module_keeps_its_residual_in_fp32():
    module, x = RMSNorm(32, dropout_p=0.5).eval(), torch.randn(4, 32).bfloat16()
    out, residual = module(x, prenorm=True, residual_in_fp32=True)
    torch.testing.assert_close((out, residual), (F.rms_norm(x, (32,), eps=1e-5), x.float()))
    assert list(module.state_dict()) == ["weight"]
