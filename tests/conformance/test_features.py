"""Each feature alone and in company, and the edges of lengths, head sizes and layouts, in both passes."""

import pytest

from tests.support.case import Case
from tests.support.checks import check, each_pass
from tests.support.memory import LAYOUTS

RAGGED = {"len_q": (130, 1, 0, 47), "len_k": (101, 150, 9, 47)}

FEATURES = {
    "full": {},
    "causal": {"causal": True},
    "causal_more_queries": {"causal": True, "len_q": 330, "len_k": 45},
    "window_left": {"window": (4, 0)},
    "window_both": {"window": (70, 33), "len_q": 300, "len_k": 400, "heads": 1},
    "window_diagonal": {"window": (0, 0)},
    "window_right_open": {"window": (9, -1), "len_q": 210, "len_k": 60},
    "window_left_open": {"window": (-1, 5)},
    "window_past_keys": {"window": (50, 50), "len_q": 200, "len_k": 40},
    "window_huge": {"window": (2**40, 2**31 - 1)},
    "window_causal_wins": {"window": (20, 30), "causal": True},
    "chunk": {"chunk": 64, "len_q": 300, "len_k": 300, "heads": 1},
    "chunk_causal": {"chunk": 100, "causal": True, "len_q": 290, "len_k": 420, "heads_k": 1},
    "chunk_of_1": {"chunk": 1},
    "chunk_more_queries": {"chunk": 37, "len_q": 260, "len_k": 90},
    "chunk_window": {"chunk": 48, "window": (20, 7)},
    "chunk_huge": {"chunk": 2**40, "len_q": 210, "len_k": 150},
    "chunk_deterministic": {"chunk": 130, "deterministic": True, "len_q": 400, "len_k": 400, "heads": 1},
    "chunk_few_queries": {"chunk": 70, "len_q": 5, "len_k": 282, "heads_k": 1},
    "mqa": {"heads": 3, "heads_k": 1},
    "gqa": {"heads": 6, "heads_k": 2, "len_q": 50, "len_k": 90, "batch": 2},
    "mqa_few_keys": {"heads": 8, "heads_k": 1, "len_q": 260, "len_k": 30, "used_k": (21,)},
    "scale": {"scale": 0.31},
    "scale_zero": {"scale": 0.0, "causal": True},
    "scale_negative": {"scale": -0.1, "causal": True},
    "softcap": {"softcap": 1.0, "gain": 4.0},
    "softcap_wide": {"softcap": 50.0, "gain": 2.0},
    "alibi": {"alibi": "head"},
    "alibi_causal": {"alibi": "batch", "batch": 2, "causal": True, "len_q": 70},
    "dropout": {"dropout": 0.1, "batch": 2, "len_q": 70},
    "dropout_most": {"dropout": 0.9, "causal": True, "heads_k": 1},
    "sink": {"sink": True},
    "sink_no_keys": {"sink": True, "causal": True, "len_k": 20},
    "lse_gradient": {"dlse": True, "causal": True, "len_k": 120},
    "descales": {"descales": True, "batch": 2, "heads": 4, "heads_k": 2, "len_q": 40},
    "deterministic": {"deterministic": True, "causal": True, "len_q": 290, "len_k": 300, "heads_k": 1},
    "seqused_dense": {"used_k": (131, 0), "batch": 2, "causal": True, "len_q": 70},
    "seqused_q_dense": {"used_q": (131, 0, 5), "batch": 3, "causal": True, "heads_k": 1, "len_k": 140},
    "seqused_q_deterministic": {"used_q": (70, 150), "used_k": (150, 9), "batch": 2, "deterministic": True},
    "seqused_q_few_queries": {"used_q": (1, 4, 0), "batch": 3, "len_q": 4, "causal": True, "sink": True, "dlse": True},
    "ragged": RAGGED,
    "ragged_chunk": RAGGED | {"chunk": 40, "causal": True},
    "ragged_seqused_q": RAGGED | {"used_q": (66, 0, 0, 3), "causal": True, "margins": (2, 3)},
    "ragged_causal": RAGGED | {"causal": True},
    "ragged_margins": RAGGED | {"margins": (3, 140)},
    "ragged_seqused": RAGGED | {"used_k": (100, 3, 9, 0), "causal": True},
    "ragged_empty_keys": {"len_q": (20, 150, 4), "len_k": (0, 140, 0)},
    "ragged_many": {"len_q": tuple(range(23)), "len_k": tuple(range(22, -1, -1)), "heads": 1, "causal": True},
    "ragged_deterministic": RAGGED | {"deterministic": True, "window": (40, 10), "heads_k": 1, "margins": (2, 3)},
    "ragged_low_max_seqlen": {"len_q": (300, 20), "len_k": (290, 30), "max_seqlen": 16, "heads": 1},
    "ragged_high_max_seqlen": RAGGED | {"max_seqlen": 1 << 20},
    "ragged_dropout": RAGGED | {"dropout": 0.25},
    "pages_of_1": RAGGED | {"page_size": 1, "causal": True},
    "pages_chunk_seqused_q": RAGGED | {"page_size": 16, "chunk": 48, "used_q": (100, 1, 0, 9)},
    "pages_of_256": {"len_q": (140, 90), "len_k": (300, 256), "page_size": 256, "heads_k": 1},
}
EVERYTHING = {"softcap": 5.0, "alibi": "batch", "dropout": 0.2, "sink": True, "dlse": True, "heads": 4, "heads_k": 2}
FEATURES |= {
    "everything_dense": EVERYTHING | {"window": (60, 8), "batch": 2, "len_q": 70, "len_k": 140},
    "everything_shortened": EVERYTHING | RAGGED | {"chunk": 50, "used_q": (99, 1, 0, 20), "used_k": (90, 150, 2, 40)},
    "everything_ragged": EVERYTHING | RAGGED | {"causal": True, "used_k": (90, 150, 2, 40), "deterministic": True},
}
FEATURE_CASES = [
    (name, Case(dtype, head_dim, **changes))
    for dtype, head_dim in (("bf16", 128), ("fp16", 64))
    for name, changes in FEATURES.items()
]

HEAD_SIZES = [(size, 0) for size in (1, 8, 32, 40, 59, 72, 96, 111, 136, 160, 192, 224)]
HEAD_SIZES += [(64, 32), (32, 128), (128, 64), (160, 96), (256, 64), (72, 256), (59, 21)]
HEAD_SIZE_CASES = [
    ("size", Case(("bf16", "fp16")[number % 2], *size, len_q=70, len_k=140, causal=True, heads_k=1))
    for number, size in enumerate(HEAD_SIZES)
]

LENGTHS = [(1, 1), (2, 1), (1, 257), (257, 1), (15, 17), (63, 65), (64, 64), (129, 127), (128, 256), (255, 513)]
LENGTH_CASES = [
    (f"{len_q}x{len_k}{'_causal' * causal}", Case(len_q=len_q, len_k=len_k, heads=1, causal=causal))
    for len_q, len_k in LENGTHS
    for causal in (False, True)
]

MIXED_LAYOUTS = {"qk_head_major": ("head_major", "head_major", "contiguous"), "each_its_own": LAYOUTS}
LAYOUT_CASES = [
    (f"{name}_{kind}", Case(head_dim=64, heads=4, heads_k=2, layouts=layouts, **lengths))
    for name, layouts in ({layout: (layout,) for layout in LAYOUTS} | MIXED_LAYOUTS).items()
    for kind, lengths in (
        ("dense", {"len_q": 37, "len_k": 70, "batch": 2}),
        ("ragged", {"len_q": (30, 9), "len_k": (5, 70)}),
    )
]

LONG = {"len_q": 2049, "len_k": 2311, "heads": 12, "heads_k": 4}
LONG_RAGGED = {"len_q": (1900, 1, 513, 0, 777) * 2, "len_k": (2000, 900, 130, 4, 777) * 2, "heads": 8, "heads_k": 2}
LARGE = {
    "long": LONG,
    "long_window": LONG | {"window": (517, 100)},
    "long_deterministic": LONG | {"causal": True, "deterministic": True},
    "long_window_deterministic": LONG | {"window": (300, 260), "deterministic": True},
    "long_chunk": LONG | {"chunk": 700},
    "long_chunk_deterministic": LONG | {"chunk": 512, "causal": True, "deterministic": True},
    "long_seqused_q": LONG | {"batch": 2, "used_q": (700, 2000), "causal": True, "heads": 4},
    "long_ragged_seqused_q": LONG_RAGGED | {"used_q": (1000, 0, 513, 0, 5) * 2, "chunk": 300, "deterministic": True},
    "long_everything": LONG | EVERYTHING | {"causal": True},
    "long_ragged_deterministic": LONG_RAGGED | {"causal": True, "deterministic": True, "margins": (0, 300)},
    "long_ragged_low_max_seqlen": LONG_RAGGED | {"max_seqlen": 1},
    "long_mqa": LONG | {"heads_k": 1, "causal": True},
    "long_ragged_mqa": LONG_RAGGED | {"heads_k": 1, "window": (300, 20), "margins": (70, 5)},
    "many_heads": {"len_q": 1500, "len_k": 600, "batch": 3, "heads": 21, "causal": True},
    "long_keys": {"len_q": 130, "len_k": 40001},
    "long_queries": {"len_q": 40001, "len_k": 130},
    "many_short": {"len_q": 45, "len_k": 77, "batch": 150, "heads": 8},
    "many_without_keys": {"len_q": 1500, "len_k": 200, "batch": 6, "heads": 8, "causal": True},
}
LARGE_CASES = [(name, Case(head_dim=size, **changes)) for size in (64, 128, 256) for name, changes in LARGE.items()]


@pytest.mark.parametrize(("direction", "case"), each_pass(FEATURE_CASES))
def test_feature(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.small
@pytest.mark.parametrize(("direction", "case"), each_pass(HEAD_SIZE_CASES))
def test_head_size(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.small
@pytest.mark.parametrize(("direction", "case"), each_pass(LENGTH_CASES))
def test_lengths(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.small
@pytest.mark.parametrize(("direction", "case"), each_pass(LAYOUT_CASES))
def test_layout(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.gpu
@pytest.mark.parametrize(("direction", "case"), each_pass(LARGE_CASES))
def test_large(backend, direction, case):
    check(backend, direction, case)
