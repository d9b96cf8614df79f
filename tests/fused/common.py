"""Inputs of awkward layouts, and the comparison with float64."""

import torch

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FP32_NOISE = 1e-5


def normal(backend, *shape, dtype=torch.bfloat16):
    return torch.randn(*shape).to(backend.device, dtype)


def laid_out(tensor, layout):
    """The same values, with NaN all around them."""
    if layout == "contiguous":
        return tensor
    if layout == "transposed":
        return tensor.mT.contiguous().mT
    before, after = {"padded": (0, 8), "skewed": (3, 2), "offset": (0, 0)}[layout]
    *leading, width = tensor.shape
    count = tensor.numel() // width * (before + width + after)
    memory = tensor.new_full((count + 16,), torch.nan)[5 if layout == "offset" else 8 :][:count]
    return memory.view(*leading, -1)[..., before : before + width].copy_(tensor)


def assert_rounded_from(actual, expected):
    """Each element is the float64 one, rounded to its dtype, give or take fp32's noise at the tensor's scale."""
    assert actual.shape == expected.shape
    expected, facts = expected.detach().cpu(), torch.finfo(actual.dtype)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    atol = FP32_NOISE * scale + facts.smallest_normal * facts.eps
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=facts.eps / 2, atol=atol)


def both_passes(function, inputs, douts=None):
    """The results and then the inputs' gradients, and the gradients that the results were given."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    outs = function(*leaves)
    outs = [outs] if isinstance(outs, torch.Tensor) else list(outs)
    douts = [torch.randn_like(out) for out in outs] if douts is None else douts
    gradients = torch.autograd.grad(outs, leaves, [dout.to(out) for dout, out in zip(douts, outs, strict=True)])
    return [*outs, *gradients], douts


def assert_both_passes_match(ours, truth, inputs):
    actual, douts = both_passes(ours, inputs)
    expected, _ = both_passes(truth, [x.double().cpu() for x in inputs], douts)
    for pair in zip(actual, expected, strict=True):
        assert_rounded_from(*pair)
    return actual
