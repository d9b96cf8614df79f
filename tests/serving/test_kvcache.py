"""flash_attn_with_kvcache: each feature alone and in company."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving.step import Server, Step, check
from tests.support.compare import assert_identical

EVERYTHING = {
    "cached": (300, 41, 0),
    "len_q": 3,
    "new": 3,
    "leftpad": (70, 0, 0),
    "rotary_dim": 32,
    "window": (190, 1),
    "softcap": 20.0,
    "alibi": True,
    "sink": True,
    "descales": True,
}

FEATURES = {
    "one_token": {},
    "no_keys": {"cached": (0, 5, 0)},
    "no_keys_sink": {"cached": (0, 0), "sink": True},
    "full_cache": {"cached": (128, 64), "capacity": 128},
    "speculative": {"len_q": 4, "heads": 8, "causal": True},
    "more_queries_than_keys": {"len_q": 9, "cached": (4, 9), "causal": True},
    "rows_20": {"len_q": 4, "heads": 5, "heads_k": 1, "causal": True},
    "rows_40": {"len_q": 8, "heads": 5, "heads_k": 1, "causal": True},
    "rows_91": {"len_q": 13, "heads": 7, "heads_k": 1, "causal": True},
    "group_71": {"heads": 71, "heads_k": 1, "cached": (200,)},
    "mha": {"heads": 3, "heads_k": 3},
    "prefill": {"len_q": 70, "new": 70, "cached": (0, 33), "causal": True, "rotary_dim": 128, "heads": 2},
    "prefill_split": {"len_q": 70, "cached": (70, 330), "window": (100, 0), "num_splits": 3},
    "append": {"new": 1},
    "append_more_than_queries": {"new": 5, "len_q": 2, "causal": True},
    "append_to_the_brim": {"new": 2, "len_q": 2, "cached": (62, 0), "capacity": 64},
    "append_head_major": {"new": 2, "head_major": True, "page_size": 16},
    "rotary_interleaved": {"new": 3, "len_q": 3, "rotary_dim": 128, "causal": True},
    "rotary_halves": {"new": 3, "len_q": 3, "rotary_dim": 128, "interleaved": False, "causal": True},
    "rotary_partial": {"new": 1, "rotary_dim": 48, "interleaved": False},
    "rotary_narrow": {"new": 1, "rotary_dim": 6, "interleaved": False},
    "rotary_queries_stay": {"new": 3, "len_q": 3, "rotary_dim": 64},
    "rotary_windowed": {"new": 3, "len_q": 3, "rotary_dim": 64, "window": (-1, 1)},
    "indexed": {"indexed": True, "new": 1, "cached": (9, 140, 70)},
    "leftpad": {"leftpad": (67, 37), "new": 1, "rotary_dim": 32},
    "leftpad_paged": {"leftpad": (21, 5), "page_size": 16, "new": 1},
    "window": {"window": (70, 0), "len_q": 2, "cached": (400, 37)},
    "window_diagonal": {"window": (0, 0), "len_q": 5},
    "chunk": {"chunk": 64, "cached": (400, 37, 128, 129)},
    "chunk_straddled": {"chunk": 50, "len_q": 5, "new": 5, "cached": (297, 48), "rotary_dim": 32, "leftpad": (1, 0)},
    "chunk_prefill": {"chunk": 32, "len_q": 70, "cached": (70, 330), "causal": True, "page_size": 16},
    "softcap": {"softcap": 1.0, "gain": 4.0},
    "alibi": {"alibi": True, "len_q": 3},
    "sink": {"sink": True},
    "scale_zero": {"scale": 0.0},
    "scale_negative": {"scale": -0.2, "len_q": 2, "causal": True},
    "peaked": {"gain": 8.0, "cached": (400,)},
    "descales_16_bit": {"descales": True, "new": 1},
    "one_long_among_short": {"cached": (3, 1100, 1, 20, 0, 64, 65), "heads": 2, "heads_k": 1},
    "many_sequences": {"cached": tuple(i * 7 % 23 for i in range(290)), "heads": 1, "heads_k": 1, "head_dim": 64},
    "many_lengths": {"cached": tuple(i * 89 % 330 * (i % 3 > 0) for i in range(40)), "page_size": 16, "heads_k": 1},
    "everything_paged": EVERYTHING | {"page_size": 7},
    "everything_indexed": EVERYTHING | {"indexed": True, "interleaved": False},
}


@pytest.mark.small
@pytest.mark.parametrize("feature", FEATURES)
def test_feature(backend, feature):
    check(backend, Step(**FEATURES[feature]))


@pytest.mark.parametrize("page_size", [1, 3, 16, 48, 256])
@pytest.mark.parametrize("len_q", [1, 40])
def test_pages_of_any_size(backend, page_size, len_q):
    check(backend, Step(cached=(270, 13), len_q=len_q, new=len_q, page_size=page_size, causal=True, heads=2, heads_k=1))


@pytest.mark.small
@pytest.mark.parametrize("kv_dtype", ["", "e4m3", "e4m3fnuz"])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_every_dtype_and_bucket(backend, dtype, head_dim, kv_dtype):
    step = Step(**EVERYTHING, page_size=5, dtype=dtype, kv_dtype=kv_dtype, head_dim=head_dim, heads=6, heads_k=1)
    check(backend, step)


@pytest.mark.parametrize("kv_dtype", ["", "e4m3"])
@pytest.mark.parametrize("sizes", [(8, 8), (59, 59), (80, 80), (104, 128), (128, 48), (192, 128)], ids=str)
def test_head_sizes(backend, sizes, kv_dtype):
    step = Step(head_dim=sizes[0], head_dim_v=sizes[1], kv_dtype=kv_dtype, new=2, rotary_dim=8, num_splits=2)
    check(backend, step)


def test_fp32(backend):
    check(backend, Step(**EVERYTHING, page_size=4, dtype="fp32"))


@pytest.mark.parametrize("num_splits", [0, 1, 2, 5, 128])
@pytest.mark.parametrize("cached", [(700,), (700, 0, 130, 1)], ids=len)
def test_any_number_of_splits(backend, num_splits, cached):
    check(backend, Step(cached=cached, len_q=2, causal=True, sink=True, heads=3, heads_k=1, num_splits=num_splits))


@pytest.mark.native
@pytest.mark.parametrize("kv_dtype", ["", "e4m3"])
@pytest.mark.parametrize("len_q", [1, 16])
def test_keys_spread_over_the_whole_device(backend, len_q, kv_dtype):
    check(backend, Step((20_000, 9, 700), len_q, heads=3, heads_k=1, kv_dtype=kv_dtype, causal=True))


@pytest.mark.parametrize("gain", [1e-30, 1e-6, 1e6, 1e30])
def test_bf16_queries_keep_their_range_over_an_fp8_cache(backend, gain):
    check(backend, Step(kv_dtype="e4m3", gain=gain, scale=0.1 / gain))


@pytest.mark.parametrize("kv_dtype", ["e4m3", "e4m3fnuz"])
def test_every_fp8_code_is_read_as_its_value(backend, kv_dtype):
    server = Server(backend, Step(cached=(1,), heads=2, heads_k=2, kv_dtype=kv_dtype))
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)
    server.arguments["v_cache"].view(torch.uint8)[0, 0] = codes
    out, _ = server.with_kvcache()
    expected = codes.view(server.stored).float()
    torch.testing.assert_close(out[0, 0].cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kv_dtype", ["e4m3", "e4m3fnuz"])
def test_an_append_rounds_to_nearest_and_saturates(backend, kv_dtype):
    server = Server(backend, Step(cached=(0,), new=16, heads_k=4, kv_dtype=kv_dtype))
    # Every bf16 value of either sign from 2^-16 to 2^16, ties included, and the specials.
    bits = torch.arange(111 << 7, 143 << 7, dtype=torch.int16).view(torch.bfloat16)
    values = torch.cat([bits, -bits]).view(1, 16, 4, 128)
    values[0, 0, 0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
    server.with_kvcache(v=values.to(backend.device))
    largest = torch.finfo(server.stored).max
    expected = values.float().clamp(-largest, largest).to(server.stored).float()
    stored = server.arguments["v_cache"][:1, :16].cpu().float()
    torch.testing.assert_close(stored, expected, rtol=0, atol=0, equal_nan=True)


def test_fp8_tokens_are_appended_as_they_are(backend):
    server = Server(backend, Step(cached=(5,), new=1, kv_dtype="e4m3", descales=True))
    k, v = (server.arguments[name].to(server.stored) for name in "kv")
    server.with_kvcache(k=k, v=v)
    for name, rows in (("k_cache", k), ("v_cache", v)):
        assert_identical(name, server.arguments[name][:1, 5:6].float(), rows.float())


def test_lengths_may_be_an_int_or_absent(backend):
    server = Server(backend, Step(cached=(40, 40), capacity=40))
    server.verify(*server.with_kvcache(cache_seqlens=None))
    server = Server(backend, Step(cached=(40, 40), new=2, page_size=8))
    results = server.with_kvcache(cache_seqlens=40)
    server.model_append()
    server.verify(*results)


def test_inputs_may_be_strided_and_stay_unchanged(backend):
    server = Server(backend, Step(len_q=2, new=2, rotary_dim=64, page_size=16, causal=True))
    names = ("q", "k", "v", "rotary_cos", "rotary_sin", "cache_seqlens", "block_table")
    strided = {name: server.arguments[name].repeat_interleave(2, -1)[..., ::2] for name in names}
    results = server.with_kvcache(**strided)
    server.model_append()
    server.verify(*results)
    for name in names:
        assert torch.equal(strided[name], server.arguments[name]), name


@st.composite
def steps(draw):
    cached = tuple(draw(st.lists(st.integers(0, 260), min_size=1, max_size=3)))
    len_q, page_size = draw(st.integers(1, 20)), draw(st.sampled_from([0, 0, 1, 6, 32]))
    new, heads_k = draw(st.sampled_from([0, len_q])), draw(st.integers(1, 2))
    return Step(
        cached=cached,
        len_q=len_q,
        new=new,
        heads=heads_k * draw(st.integers(1, 5)),
        heads_k=heads_k,
        head_dim=draw(st.sampled_from([96, 128])),
        kv_dtype=draw(st.sampled_from(["", "e4m3"])),
        page_size=page_size,
        indexed=not page_size and draw(st.booleans()),
        leftpad=tuple(draw(st.integers(0, length)) for length in cached) if draw(st.booleans()) else None,
        rotary_dim=draw(st.sampled_from([0, 16, 20])) if new else 0,
        interleaved=draw(st.booleans()),
        window=(draw(st.sampled_from([-1, 0, 63, 64, 100])), draw(st.sampled_from([-1, 0, 3]))),
        chunk=draw(st.sampled_from([0, 0, 7, 64])),
        sink=draw(st.booleans()),
        num_splits=draw(st.sampled_from([0, 1, 2, 7])),
    )


@settings(max_examples=25)
@given(step=steps())
def test_random_steps(backend, step):
    check(backend, step)
