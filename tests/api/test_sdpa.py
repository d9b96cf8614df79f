"""scaled_dot_product_attention under torch.nn.attention.activate_flash_attention_impl("flash_attn")."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, sdpa_kernel

from flash_attn import flash_attn_func
from flash_attn._integrations import sdpa as switch
from tests.api.common import (
    DTYPE,
    assert_matches_oracle,
    assert_same,
    cotangent,
    dense,
    ragged,
    require,
    with_gradients,
)

pytestmark = pytest.mark.native

BACKWARD_OPS = {"flash_attn::_sdpa_bwd", "flash_attn::_bwd_into"}  # The reference back end runs the second.


def restore():
    if hasattr(torch.nn.attention, "restore_flash_attention_impl"):
        torch.nn.attention.restore_flash_attention_impl(_raise_warn=False)
    elif switch._active:  # torch 2.10
        switch._active.remove()
        torch.nn.attention._registry._FLASH_ATTENTION_ACTIVE = None


@pytest.fixture(autouse=True)
def active():
    activate_flash_attention_impl("flash_attn")
    yield
    restore()
    torch.compiler.reset()


@contextlib.contextmanager
def recording():
    """Gives a set that, afterwards, holds the names of the ops and GPU kernels that ran."""
    names = set()
    with torch.profiler.profile() as profile:
        yield names
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    names.update(event.name for event in profile.events())


def sdpa(q, k, v, **options):
    """On (batch, length, heads, size) tensors."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options).transpose(1, 2)


@pytest.mark.parametrize(("len_q", "len_k"), [(40, 40), (40, 56), (56, 40)])
def test_is_causal_aligns_at_the_top_left(backend, len_q, len_k):
    require(backend)
    inputs = dense(backend, len_q, len_k)

    def truth(q, k, v, rounding=None):
        top_left = torch.ones(len_q, len_k, dtype=torch.bool, device=q.device).tril()
        q, k, v = (x.to(rounding or x.dtype).repeat_interleave(4 // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
        return ((q @ k.mT * 0.1).masked_fill(~top_left, -torch.inf).softmax(-1) @ v).transpose(1, 2).double()

    with recording() as ran:
        actual = with_gradients(lambda *xs: sdpa(*xs, is_causal=True, scale=0.1), *inputs)
    assert "flash_attn::fwd" in ran and ran & BACKWARD_OPS
    assert_matches_oracle(actual, inputs, truth)


def test_dropout_is_this_packages(backend):
    require(backend, dropout_p=0.3)
    inputs = dense(backend)
    torch.manual_seed(1)
    actual = with_gradients(lambda *xs: sdpa(*xs, dropout_p=0.3), *inputs)
    torch.manual_seed(1)
    keep = flash_attn_func(*inputs, 0.3, return_attn_probs=True)[2][:, :, :40, :56] >= 0
    assert_matches_oracle(actual, inputs, keep=keep, dropout_p=0.3)


def test_other_calls_stay_with_pytorch_and_restoring_undoes_everything(backend):
    inputs = dense(backend)
    wide = [x.double() for x in inputs]
    with recording() as ran:
        in_float64 = with_gradients(sdpa, *wide)
        with sdpa_kernel(SDPBackend.MATH):
            sdpa(*inputs)
        order = switch._active._order
        restore()
        with_gradients(sdpa, *inputs)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            sdpa(*inputs)
    assert not [name for name in ran if name.startswith("flash_attn::")]
    assert torch._C._get_sdp_priority_order() == order
    assert_same(in_float64[:1], [sdpa(*wide)])


def test_multihead_attention_runs_these_kernels(backend):
    require(backend)
    layer = torch.nn.MultiheadAttention(256, 4, batch_first=True).to(backend.device, DTYPE)
    x = torch.randn(2, 96, 256).to(backend.device, DTYPE).requires_grad_()

    def step():
        return with_gradients(lambda x: layer(x, x, x, need_weights=False), x)

    with recording() as ran:
        actual = step()
    assert "flash_attn::fwd" in ran and ran & BACKWARD_OPS
    if backend.is_gpu and not backend.reference:
        kernels = [name for name in ran if "fa::" in name]
        assert any("forward" in name for name in kernels) and any("backward" in name for name in kernels), ran
    restore()
    torch.testing.assert_close(actual, step(), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_models_run_these_kernels(backend, mode):
    require(backend)
    training = mode is torch.enable_grad

    def attend(*tensors):
        return sdpa(*tensors, is_causal=True)

    def step():
        torch.compiler.reset()
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
        return compiled, with_gradients(compiled, *inputs) if training else [compiled(*inputs)]

    with mode():
        inputs = dense(backend, 40, 40, grad=training)
        restore()
        step()  # What tracing remembers of PyTorch's kernel must not outlast the activation.
        activate_flash_attention_impl("flash_attn")
        compiled, actual = step()
        with recording() as ran:
            with_gradients(compiled, *inputs) if training else compiled(*inputs)
        assert ran & {"flash_attn::fwd", "flash_attn::_fwd_into"}
        assert not training or "flash_attn::_bwd_into" in ran
        assert_same(actual[:1], [attend(*inputs)])


@pytest.mark.gpu
def test_atens_flash_op_is_replaced_too(backend):
    require(backend, dropout_p=0.3)
    inputs = dense(backend)

    def attend(*tensors):
        head_major = (x.transpose(1, 2) for x in tensors)
        return torch.ops.aten._scaled_dot_product_flash_attention(*head_major, 0.3, True)[0].transpose(1, 2)

    torch.manual_seed(1)
    actual = with_gradients(attend, *inputs)
    torch.manual_seed(1)
    keep = flash_attn_func(*inputs, 0.3, causal=True, return_attn_probs=True)[2][:, :, :40, :56] >= 0
    assert_matches_oracle(actual, inputs, causal=True, keep=keep, dropout_p=0.3)
    head_major = [x.transpose(1, 2) for x in inputs]
    assert torch._fused_sdp_choice(*head_major, enable_gqa=True) == int(SDPBackend.FLASH_ATTENTION)


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_the_seed_survives_either_of_atens_encodings(backend, monkeypatch, hip):
    require(backend, dropout_p=0.3, varlen=True)
    monkeypatch.setattr(torch.version, "hip", hip)
    *inputs, cu = ragged(backend, lengths=(40,))
    settings, keywords = (cu, cu, 40, 40, 0.3, False), {"scale": 0.1, "window_size_left": 9}
    with torch.no_grad():
        torch.manual_seed(1)
        out, lse, *state, _ = switch.aten.flash_attention_forward(*inputs, *settings, False, **keywords)
        gradients = switch.aten.flash_attention_backward(
            cotangent(out), *inputs, out, lse, *settings, *state, **keywords
        )
    inputs = [x[None] for x in inputs]
    torch.manual_seed(1)
    keep = flash_attn_func(*inputs, 0.3, return_attn_probs=True)[2][:, :, :40, :40] >= 0
    actual = [x[None] for x in (out, *gradients)]
    assert_matches_oracle(actual, inputs, scale=0.1, window=(9, -1), keep=keep, dropout_p=0.3)
