"""Ragged queries over a paged cache: unified_attention, and block_table in flash_attn_varlen_func."""

import pytest
import torch

import flash_attn
from tests.serving.step import Server, Step, check
from tests.support.compare import assert_identical

# A prefill, single tokens, a chunk, speculative tokens, an idle request, and one either side of the kernels' boundary.
MIXED = Step(cached=(70, 300, 1, 140, 33, 50, 16, 90), len_q=(70, 1, 1, 30, 4, 0, 16, 17), page_size=16, causal=True)
DECODE = MIXED.but(cached=(300, 1, 33, 50), len_q=(1, 1, 4, 0))

FEATURES = {
    "causal": {},
    "full": {"causal": False},
    "pages_of_one": {"page_size": 1},
    "window_sinks": {"window": (31, 0), "sink": True, "page_size": 24},
    "chunk": {"chunk": 48},
    "softcap_alibi": {"softcap": 5.0, "alibi": True},
    "e4m3": {"kv_dtype": "e4m3", "descales": True},
    "e4m3fnuz": {"kv_dtype": "e4m3fnuz", "descales": True, "sink": True},
    "narrow_values": {"head_dim_v": 64},
}


@pytest.mark.small
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("step", [MIXED, DECODE], ids=["mixed", "decode"])
def test_feature(backend, step, feature):
    check(backend, step.but(**FEATURES[feature]))


def test_a_short_chunk_of_a_long_request(backend):
    check(backend, MIXED.but(cached=(1500, 20), len_q=(40, 1), heads=2, heads_k=1))


@pytest.mark.parametrize("hint", [1, 5000])
def test_max_seqlen_is_only_a_hint(backend, hint):
    server = Server(backend, MIXED)
    server.verify(server.unified(max_seqlen_q=hint, max_seqlen_k=hint))


@pytest.mark.parametrize("step", [MIXED, DECODE], ids=["mixed", "decode"])
def test_padding_rows_come_back_as_zeros(backend, step):
    server = Server(backend, step)
    q = server.arguments["q"]
    padded = torch.cat([q, torch.full_like(q[:5], torch.nan)])
    out = server.unified(q=padded, out=torch.full_like(padded, torch.nan))
    server.verify(out[: len(q)])
    assert_identical("padding", out[len(q) :], torch.zeros_like(out[len(q) :]))


@pytest.mark.parametrize("step", [MIXED, DECODE], ids=["mixed", "decode"])
def test_varlen_func_reads_pages(backend, step):
    server = Server(backend, step)
    given = server.arguments
    out, lse, _ = flash_attn.flash_attn_varlen_func(
        *(given[name] for name in ("q", "k_cache", "v_cache")),
        server.boundaries(step.len_q),
        server.boundaries(step.cached),
        max(step.len_q),
        max(step.cached),
        causal=True,
        return_attn_probs=True,
        block_table=given["block_table"],
    )
    server.verify(out, lse)


def unsplit(server, first, last):
    """The requests from `first` to before `last`, in a call of their own with num_splits=1."""
    given, lengths = server.arguments, server.step.len_q
    q = given["q"][sum(lengths[:first]) : sum(lengths[:last])]
    out = torch.empty_like(q)
    torch.ops.flash_attn._fwd_into(
        *(q, given["k_cache"], given["v_cache"], out),
        causal=True,
        cu_seqlens_q=server.boundaries(lengths[first:last]),
        max_seqlen_q=max(lengths[first:last]),
        seqused_k=given["cache_seqlens"][first:last],
        block_table=given["block_table"][first:last],
        num_splits=1,
    )
    return out.split(lengths[first:last])


def test_one_split_gives_a_request_the_same_bits_in_a_mixed_batch(backend):
    server = Server(backend, MIXED)
    together = unsplit(server, 0, MIXED.batch)
    server.verify(torch.cat(together))
    for request in (0, 1, 4, 6, 7):
        assert_identical(f"request {request}", unsplit(server, request, request + 1)[0], together[request])
