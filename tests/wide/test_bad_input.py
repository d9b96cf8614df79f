"""Bad input to wide heads, MLA and top-k attention is named, and changes nothing."""

import pytest
import torch

from flash_attn import flash_attn_fp8_func, flash_attn_func, flash_attn_with_kvcache, v3
from tests.support.compare import report
from tests.wide.latent import LatentServer, LatentStep


def tensors(backend, *sizes, grad=False):
    return [
        torch.ones(1, 3, 1, size, dtype=torch.bfloat16, device=backend.device, requires_grad=grad) for size in sizes
    ]


@pytest.mark.parametrize(
    ("function", "sizes", "message"),
    [
        (flash_attn_func, (520, 520, 520), "v has head size 520.*512"),
        (flash_attn_func, (584, 584, 512), "q has head size 584.*512.*576"),
        (flash_attn_with_kvcache, (576, 576, 576), "v_cache has head size 576.*512"),
        (flash_attn_fp8_func, (512, 512, 512), "512.*quantization.*256"),
    ],
)
def test_a_head_size_past_the_limit_names_it(backend, function, sizes, message):
    if backend.reference and function is flash_attn_fp8_func:
        pytest.skip("the reference does not quantize")
    with pytest.raises(RuntimeError, match=message):
        function(*tensors(backend, *sizes))


@pytest.mark.parametrize(
    ("sizes", "change", "message"),
    [
        ((64, 64, 512, 256), torch.clone, "qv has shape"),
        ((64, 64, 512, 512), torch.Tensor.half, "qv has dtype"),
        ((128, 128, 512, 512), torch.clone, "q and qv.*576"),
    ],
)
def test_a_bad_qv_is_named(backend, sizes, change, message):
    *operands, qv = tensors(backend, *sizes)
    with pytest.raises(RuntimeError, match=message):
        v3.flash_attn_func(*operands, qv=change(qv))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lists: {"gather_kv_indices": lists.long()}, "gather_kv_indices has dtype"),
        (lambda lists: {"gather_kv_indices": lists[:1]}, "gather_kv_indices has shape"),
        (lambda lists: {"gather_kv_indices": lists[0, 0, 0]}, "gather_kv_indices has shape"),
        (lambda lists: {"alibi_slopes": torch.ones(16, device=lists.device)}, "alibi_slopes and gather_kv_indices"),
    ],
)
def test_bad_lists_leave_the_cache_alone(backend, change, message):
    server = LatentServer(backend, LatentStep(top=8, new=1))
    with pytest.raises(RuntimeError, match=message):
        server.with_kvcache(**change(server.arguments["gather_kv_indices"]))
    report(*server.cache_faults())


def test_separate_values_must_be_appended_too(backend):
    server = LatentServer(backend, LatentStep(new=1))
    with pytest.raises(RuntimeError, match="k and v must be given together"):
        server.with_kvcache(v_cache=server.arguments["v_cache"].clone())


@pytest.mark.parametrize("top", [0, 8])
def test_a_gradient_through_a_latent_cache_raises(backend, top):
    server = LatentServer(backend, LatentStep(top=top))
    out, _ = server.with_kvcache(q=server.arguments["q"].requires_grad_())
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()


def test_a_gradient_through_qv_or_576_channels_raises(backend):
    backend.require(head_dim=64, head_dim_v=512, qv=True, seqlen_q=3)
    backend.require(head_dim=576, head_dim_v=512, seqlen_q=3)
    (qv,) = tensors(backend, 512, grad=True)
    with pytest.raises(RuntimeError, match="qv is for inference"):
        v3.flash_attn_func(*tensors(backend, 64, 64, 512), qv=qv).sum().backward()
    with pytest.raises(RuntimeError, match=r"576 is for inference.*512"):
        flash_attn_func(*tensors(backend, 576, 576, 512, grad=True)).sum().backward()
