"""gather_kv_indices: each query attends to its own list of keys."""

import pytest
import torch

from tests.support.compare import assert_identical
from tests.wide.latent import LatentServer, LatentStep, check

ORDINARY = {"latent": False, "head_dim": 128, "head_dim_v": 128, "heads": 4, "heads_k": 2}
STEPS = {
    "decode": {"top": 100},
    "one_key": {"top": 1, "cached": (150, 37, 9, 0)},
    "long_lists": {"top": 700, "cached": (900,), "heads": 2},
    "two_queries_paged": {"top": 70, "len_q": 2, "page_size": 16, "new": 2, "causal": True},
    "heads_128": {"top": 90, "heads": 128, "page_size": 64},
    "prefill": {"top": 20, "len_q": 24, "cached": (24,), "causal": True, "heads": 3},
    "mixed_batch": {"top": 33, "len_q": (9, 1, 0, 2), "cached": (9, 200, 9, 65), "causal": True, "page_size": 7},
    "fp8": {"top": 80, "len_q": 2, "kv_dtype": "e4m3", "descales": True, "page_size": 16},
    "ordinary_heads": ORDINARY | {"top": 50, "len_q": 3, "window": (60, 0), "softcap": 5.0, "sink": True},
    "head_major": ORDINARY | {"top": 50, "head_major": True, "indexed": True, "leftpad": (21, 5)},
    "unaligned": ORDINARY | {"top": 20, "head_dim": 36, "head_dim_v": 20, "page_size": 16},
}


@pytest.mark.parametrize("name", STEPS)
def test_step(backend, name):
    check(backend, LatentStep(**STEPS[name]))


def test_caches_that_are_laid_out_differently(backend):
    server = LatentServer(backend, LatentStep(**ORDINARY, top=40, page_size=16))
    values = server.arguments["v_cache"].transpose(1, 2).contiguous().transpose(1, 2)
    server.verify(*server.with_kvcache(v_cache=values))


@pytest.mark.parametrize("top", [0, 4])
def test_indices_are_bounded_on_the_device(backend, top):
    server = LatentServer(backend, LatentStep(top=4, page_size=16))
    wild = torch.tensor([-(2**31), -1, 150, 2**31 - 1], dtype=torch.int32, device=backend.device)
    out, lse = server.with_kvcache(gather_kv_indices=wild[:top].expand(2, 1, top))
    assert_identical("out", out, torch.zeros_like(out))
    assert_identical("lse", lse, torch.full_like(lse, -torch.inf))
