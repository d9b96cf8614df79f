"""Multi-head latent attention, with V as a view of K's first channels and in FlashAttention-3's form."""

import pytest
import torch

import flash_attn
from flash_attn import v3
from tests.support.compare import assert_attention, assert_identical
from tests.wide.latent import LatentServer, LatentStep, check

STEPS = {
    "one_token": {},
    "no_keys": {"cached": (0, 5, 0), "sink": True},
    "one_head": {"heads": 1},
    "heads_20": {"heads": 20, "page_size": 64, "cached": (330, 64)},
    "heads_128": {"heads": 128, "page_size": 64, "cached": (200, 1)},
    "heads_96_two_queries": {"heads": 96, "len_q": 2, "causal": True, "cached": (140,)},
    "heads_71": {"heads": 71, "cached": (70,)},
    "two_kv_heads": {"heads": 6, "heads_k": 2, "page_size": 32},
    "pages_of_1": {"page_size": 1},
    "pages_of_7": {"page_size": 7, "len_q": 3, "causal": True},
    "pages_of_16": {"page_size": 16, "cached": (400, 129)},
    "pages_of_200": {"page_size": 200, "cached": (470,)},
    "append": {"new": 2, "len_q": 2, "causal": True, "page_size": 16},
    "leftpad": {"leftpad": (21, 5), "page_size": 16, "cached": (260, 37)},
    "window": {"window": (70, 0), "len_q": 2, "cached": (400, 37), "page_size": 16},
    "prefill_chunk": {"len_q": 50, "heads": 5, "cached": (50, 190), "causal": True, "page_size": 16},
    "mixed_batch": {"len_q": (30, 1, 0, 2), "cached": (30, 200, 9, 65), "heads": 4, "causal": True, "page_size": 16},
    "split": {"cached": (700, 3), "num_splits": 5},
    "whole": {"cached": (400, 3), "num_splits": 1},
    "peaked": {"gain": 8.0, "cached": (400,)},
    "score_options": {"softcap": 2.0, "alibi": True, "sink": True, "len_q": 3, "heads": 5},
    "scale_negative": {"scale": -0.05, "len_q": 2, "causal": True},
    "no_rotary_channels": {"head_dim": 512},
    "narrower": {"head_dim": 288, "head_dim_v": 256, "page_size": 64},
    "fp8": {"kv_dtype": "e4m3", "descales": True, "page_size": 16, "new": 1, "cached": (300, 37)},
    "fp8_softcap": {"kv_dtype": "e4m3", "descales": True, "softcap": 9.0, "len_q": 2, "causal": True},
    "fp8_fnuz": {"kv_dtype": "e4m3fnuz", "descales": True, "len_q": 2, "causal": True},
    "qv_views": {"qv": "views", "page_size": 64, "len_q": 2, "causal": True},
    "qv_apart": {"qv": "apart", "softcap": 9.0},
    "qv_ragged": {"qv": "apart", "len_q": (20, 1), "heads": 4, "causal": True, "page_size": 5},
    "qv_narrower": {"qv": "apart", "head_dim": 320, "head_dim_v": 256},
    "qv_fp8": {"qv": "views", "kv_dtype": "e4m3", "descales": True},
}
IN_FP16_TOO = ("pages_of_16", "score_options", "fp8", "fp8_softcap", "fp8_fnuz")


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "bf16") for name in STEPS), *((name, "fp16") for name in IN_FP16_TOO)]
)
def test_step(backend, name, dtype):
    check(backend, LatentStep(dtype=dtype, **STEPS[name]))


def test_values_of_their_own(backend):
    backend.require(head_dim=576, head_dim_v=512, seqlen_q=1, seqused_k=True)
    check(backend, LatentStep(latent=False, page_size=16, new=1, cached=(200, 37)))


def test_qv_without_a_cache(backend):
    backend.require(head_dim=64, head_dim_v=512, qv=True, seqlen_q=70, causal=True)
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(2, 70, heads, 576, generator=generator).to(backend.device, torch.bfloat16) for heads in (3, 1))
    operands = q[..., 512:], k[..., 512:], k[..., :512]
    out, lse = v3.flash_attn_func(*operands, qv=q[..., :512], causal=True, return_attn_probs=True)
    assert_attention(out, lse, q, k, k[..., :512], causal=True)


def test_a_compiled_step_appends_and_attends(backend):
    eager, compiled = (LatentServer(backend, LatentStep(new=1, page_size=16)) for _ in range(2))

    def step(pool):
        caches = {"k_cache": pool[1:-1], "v_cache": pool[1:-1, ..., :512]}
        return flash_attn.flash_attn_with_kvcache(**compiled.arguments | caches)

    out = torch.compile(step, fullgraph=True, backend="aot_eager")(compiled.pools[0])
    assert_identical("out", out, eager.with_kvcache()[0])
    compiled.model_append()
    compiled.verify(out)
