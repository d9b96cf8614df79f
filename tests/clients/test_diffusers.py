"""diffusers' flash back ends against its native one."""

import copy

import pytest
import torch

from tests.api.common import require

diffusers = pytest.importorskip("diffusers")


def assert_errs_no_more_than_natively(backend, name, backward=True):
    require(backend, backward)
    model = diffusers.FluxTransformer2DModel(
        in_channels=8,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=64,
        num_attention_heads=2,
        joint_attention_dim=16,
        pooled_projection_dim=16,
        axes_dims_rope=(16, 24, 24),
    ).to(backend.device)
    narrow = copy.deepcopy(model).bfloat16()
    image, text, pooled, ids = torch.randn(2, 36, 8), torch.randn(2, 7, 16), torch.randn(2, 16), torch.rand(43, 3)

    def run(model, attention):
        model.set_attention_backend(attention)
        inputs = image, text, pooled, torch.tensor([0.5, 0.25]), ids[7:], ids[:7]
        out = model(*(x.to(backend.device, model.dtype) for x in inputs)).sample.float()
        if not backward:
            return (out,)
        projections = [weight for name, weight in model.named_parameters() if ".attn.to_" in name]
        gradients = torch.autograd.grad(out.square().sum(), projections)
        return out, torch.cat([gradient.flatten().float() for gradient in gradients])

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = run(narrow, name)
    ran = {event.name for event in profile.events()}
    assert "flash_attn::fwd" in ran and ("flash_attn::_bwd_into" in ran) == backward
    for ours, plain, exact in zip(results, run(narrow, "native"), run(model, "native"), strict=True):
        assert (ours - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.native
@pytest.mark.parametrize("name", ["flash", "flash_varlen"])
def test_a_flux_transformer_errs_no_more_than_natively(backend, name):
    assert_errs_no_more_than_natively(backend, name)
