"""Caches whose rows a GPU cannot read in place. Only their live keys are copied."""

import pytest
import torch

from flash_attn import flash_attn_with_kvcache
from tests.serving.step import Server, Step, check
from tests.support import compare

STEP = Step(cached=(130, 0, 21), len_q=2, new=2, head_dim=100, causal=True, alibi=True, sink=True)
VARIANTS = {
    "contiguous": {},
    "indexed": {"indexed": True, "leftpad": (70, 0, 3)},
    "paged": {"page_size": 16, "leftpad": (70, 0, 3)},
    "odd": {"head_dim": 99, "page_size": 3, "head_major": True},
    "values_only": {"head_dim": 128, "head_dim_v": 102},
    "fp8": {"kv_dtype": "e4m3", "descales": True, "head_dim": 101},
    "ragged": {"len_q": (40, 0, 1), "new": 0, "page_size": 16},
}


@pytest.mark.small
@pytest.mark.parametrize("variant", VARIANTS)
def test_layouts(backend, variant):
    check(backend, STEP.but(**VARIANTS[variant]))


def test_channels_that_are_not_adjacent(backend):
    server = Server(backend, STEP.but(new=0, head_dim=128))
    server.verify(*server.with_kvcache(k_cache=server.arguments["k_cache"].repeat_interleave(2, -1)[..., ::2]))


def test_sequences_that_share_a_small_pool(backend):
    server = Server(backend, STEP.but(cached=(40, 40, 40), new=0, page_size=16))
    server.table[1:] = server.table[0]
    server.verify(*server.with_kvcache(block_table=server.table.repeat(1, 4).to(backend.device)))


@pytest.mark.gpu
@pytest.mark.parametrize("len_q", [1, 100])
def test_a_large_cache_is_never_copied_whole(backend, len_q):
    """Against the same values in a cache of head size 104, which is read in place."""
    backend.require(head_dim=100, seqlen_q=len_q, alibi=True)
    like = {"dtype": torch.bfloat16, "device": backend.device}
    padded = torch.empty(2, 8, 1 << 15, 12, 104, **like)  # 1.3 GB
    padded[:, :, :200].normal_()[..., 100:] = 0
    q, lengths = torch.randn(8, len_q, 24, 104, **like), torch.arange(8, device=backend.device).int() * 10 + 120
    by_head = torch.rand(2, 24, device=backend.device) / 8
    descales = 0.5 + torch.rand(3, 8, 12, device=backend.device)
    options = {"cache_seqlens": lengths, "softmax_scale": 0.1, "return_softmax_lse": True}
    options |= dict(zip(("alibi_slopes", "learnable_sink"), by_head, strict=True))
    options |= dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    expected, expected_lse = flash_attn_with_kvcache(q, *padded, **options)
    caches = padded[..., :100].contiguous()

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        out, lse = flash_attn_with_kvcache(q[..., :100], *caches, **options)
    assert torch.cuda.max_memory_allocated() - before < caches.nbytes / 3
    assert not [x for x in profile.events() if x.name == "aten::copy_" and 1 << 15 in x.input_shapes[0]]
    torch.testing.assert_close(out, expected[..., :100], atol=1e-2, rtol=1e-2)
    compare.report(compare.lse_fault(lse, expected_lse.double(), 0.0))
