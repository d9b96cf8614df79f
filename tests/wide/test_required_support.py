"""The other tests here skip on the planner's word, so this one holds it to its promises."""

import itertools

import pytest
import torch

from flash_attn import explain
from tests.support.case import FP8_DTYPES

ARCHS = ("cpu", "sm80", "sm86", "sm90", "gfx90a", "gfx942", "gfx950", "gfx11", "gfx12")
HALVES = (torch.float16, torch.bfloat16)
SCORES = [{}, {"softcap": 30.0, "alibi": True}, {"attn_mask": True}]
CACHES = [{"page_size": 1, "seqlen_q": 1}, {"page_size": 64, "varlen": True}, {"seqused_k": True, "seqlen_q": 700}]


def assert_supported(arch, *choices):
    for dtype, *parts in itertools.product(HALVES, *choices):
        query = {"dtype": dtype} | {name: value for part in parts for name, value in part.items()}
        assert explain(arch, **query).reason is None, query


@pytest.mark.parametrize("arch", ARCHS)
def test_wide_heads_train(arch):
    sizes = [{"head_dim": size, "head_dim_v": size_v} for size, size_v in ((257, 257), (512, 512), (8, 512), (512, 8))]
    passes = [{}, {"backward": True}, {"backward": True, "deterministic": True}]
    assert_supported(arch, sizes, passes, [*SCORES, {"dropout_p": 0.1, "varlen": True}, {"block_mask": True}])


@pytest.mark.parametrize("arch", ARCHS)
def test_wide_and_latent_caches(arch):
    forms = [{"head_dim": 512}, {"head_dim": 576, "head_dim_v": 512}, {"head_dim": 64, "head_dim_v": 512, "qv": True}]
    stored = [{}, *({"kv_dtype": dtype} for dtype in FP8_DTYPES.values())]
    assert_supported(arch, forms, stored, CACHES, [*SCORES, {"gather_kv_indices": True}])


@pytest.mark.parametrize("arch", ARCHS[1:])
def test_ordinary_heads_never_get_a_wide_kernel(arch):
    for query, backward in itertools.product([*SCORES, *CACHES], (False, True)):
        assert not any("512" in kernel.name for kernel in explain(arch, **query, backward=backward).kernels)
