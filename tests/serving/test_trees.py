"""Masks over a cache: trees of draft tokens as qq_bias or attn_mask, and padding."""

import itertools

import pytest
import torch

from flash_attn import flash_attn_with_kvcache, unified_attention
from tests.api.common import DTYPE, HEAD_DIM, indices, noise
from tests.support.compare import assert_attention

HEADS, HEADS_K, PAGE = 4, 2, 16
SHAPE = {"dtype": DTYPE, "head_dim": HEAD_DIM, "heads": HEADS, "heads_k": HEADS_K, "seqused_k": True}


def tree(size):
    """Each token sees itself and its ancestors in a binary tree."""
    visible = torch.eye(size, dtype=torch.bool)
    for token in range(1, size):
        visible[token] |= visible[(token - 1) // 2]
    return visible


def as_bias(visible, dtype):
    return torch.randn(visible.shape).masked_fill(~visible, -torch.inf).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, DTYPE])
@pytest.mark.parametrize("queries", [(7, 1, 12), (12, 40, 0)], ids=["decode", "with_prefill"])
def test_qq_bias_covers_each_requests_own_tokens(backend, dtype, queries):
    lengths, pages = (300, 45, 12), 19
    backend.require(**SHAPE, seqlen_q=max(queries), seqlen_k=300, varlen=True, page_size=PAGE, qq_bias=True)
    q, bounds = noise(backend, sum(queries), HEADS, grad=False), [0, *itertools.accumulate(queries)]
    k, v = noise(backend, 2, 3 * pages, PAGE, HEADS_K, grad=False)
    table = torch.randperm(3 * pages).view(3, pages).to(backend.device, torch.int32)
    bias = as_bias(tree(12), dtype).to(backend.device)
    out = unified_attention(
        q, k, v, torch.empty_like(q), indices(backend, bounds), max(queries), indices(backend, lengths), 300, None,
        True, (-1, -1), table, 0.0, None, None, None, qq_bias=bias,
    )  # fmt: skip
    for number, (len_q, len_k) in enumerate(zip(queries, lengths, strict=True)):
        rows, side = slice(*bounds[number : number + 2]), min(len_q, 12)
        whole = bias.new_zeros(len_q, len_k)
        whole[:side, len_k - len_q :][:, :side] = bias[:side, :side]
        keys = [x[table[number]].flatten(0, 1)[None, :len_k] for x in (k, v)]
        assert_attention(out[None, rows], None, q[None, rows], *keys, causal=True, bias=whole)


@pytest.mark.parametrize("dtype", [torch.bool, DTYPE, torch.float32])
@pytest.mark.parametrize(
    ("queries", "kind"),
    [
        (7, "plain"),
        (16, "pages"),
        (7, "padded"),
        (7, "by_head"),
        (40, "by_head"),
        (40, "padded"),
        (70, "padded"),
        (70, "pages"),
    ],
)
def test_a_mask_over_a_cache_counts_its_positions(backend, dtype, queries, kind):
    capacity, lengths, padding = (
        39 * PAGE if kind == "pages" else 611,
        (590, 130),
        (37, 5) if kind == "padded" else (0, 0),
    )
    page_size = PAGE if kind == "pages" else None
    backend.require(
        **SHAPE,
        batch=2,
        seqlen_q=queries,
        seqlen_k=capacity,
        page_size=page_size,
        attn_mask=dtype,
        leftpad_k=kind == "padded",
    )
    q, (k, v) = noise(backend, 2, queries, HEADS, grad=False), noise(backend, 2, 2, capacity, HEADS_K, grad=False)
    visible = torch.ones(2, HEADS if kind == "by_head" else 1, queries, capacity, dtype=torch.bool)
    for number, length in enumerate(lengths):
        visible[number, :, :, length - queries : length] = tree(queries)
    visible[0, -1, 3, 250] = visible[1, :, :, :9] = False
    mask = visible if dtype == torch.bool else torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, -torch.inf)
    caches, options = (k, v), {"cache_leftpad": indices(backend, padding)} if kind == "padded" else {}
    if page_size:
        caches = [x.view(-1, PAGE, HEADS_K, HEAD_DIM) for x in caches]
        options["block_table"] = indices(backend, range(2 * 39)).view(2, 39)
    out, lse = flash_attn_with_kvcache(
        q, *caches, cache_seqlens=indices(backend, lengths), attn_mask=mask.to(backend.device), **options,
        return_softmax_lse=True,
    )  # fmt: skip
    for number, keys in enumerate(map(slice, padding, lengths)):
        own = slice(number, number + 1)
        shown = visible[own, :, :, keys].to(backend.device)
        assert_attention(out[own], lse[own], q[own], k[own, keys], v[own, keys], mask=shown)
