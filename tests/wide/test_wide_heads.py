"""Head sizes past 256, with each feature."""

import pytest

from tests.serving import step
from tests.support.case import Case
from tests.support.checks import check, each_pass

BASE = Case(head_dim=512, len_q=100, len_k=170, heads=1)
CASES = {
    "dense": {"len_q": 128, "len_k": 256},
    "fp16": {"dtype": "fp16", "batch": 2},
    "causal_gqa": {"causal": True, "heads": 4, "heads_k": 2},
    "more_queries_than_keys": {"causal": True, "len_q": 200, "len_k": 50},
    "ragged": {"len_q": (70, 0, 1, 30), "len_k": (140, 5, 33, 0), "margins": (3, 5), "causal": True, "heads": 2},
    "used_rows": {"batch": 2, "used_q": (30, 100), "used_k": (170, 65)},
    "window": {"window": (70, 3), "len_k": 330},
    "chunk": {"chunk": 48},
    "sink": {"sink": True, "dlse": True, "heads": 2},
    "softcap": {"softcap": 2.0, "gain": 2.0},
    "alibi": {"alibi": "batch", "heads": 2, "heads_k": 1},
    "dropout": {"dropout": 0.2, "heads": 2, "heads_k": 1},
    "scale_negative": {"scale": -0.05, "causal": True},
    "peaked": {"gain": 3.0, "len_k": 400},
    "deterministic": {"deterministic": True},
    "boolean_mask": {"mask": "squares", "len_q": 139, "len_k": 273, "heads": 2, "heads_k": 1},
    "blocks_and_bias": {"mask": "blocks", "mask_block": (64, 64), "bias": "own", "learned": True, "causal": True},
    "few_masked_queries": {"mask": "random", "len_q": 3, "heads": 4, "heads_k": 1},
    "size_257": {"head_dim": 257},
    "size_320": {"head_dim": 320, "layouts": ("gaps",)},
    "narrow_values": {"head_dim_v": 64},
    "narrow_keys": {"head_dim": 64, "head_dim_v": 512},
    "pages": {"len_q": (70, 2), "len_k": (200, 90), "page_size": 16, "causal": True, "descales": True},
}
STEPS = {
    "one_token": {},
    "speculative": {"len_q": 4, "heads": 16, "causal": True, "page_size": 16, "cached": (300, 37)},
    "append_rotary": {"new": 2, "len_q": 2, "rotary_dim": 128, "causal": True, "indexed": True},
    "prefill": {"len_q": 70, "new": 70, "cached": (0, 33), "causal": True, "heads": 2, "page_size": 7},
    "mixed_batch": {"len_q": (40, 1, 0, 2), "cached": (40, 200, 9, 65), "causal": True, "page_size": 16},
    "score_options": {"softcap": 5.0, "alibi": True, "sink": True, "len_q": 3, "window": (100, 0), "dtype": "fp16"},
    "split": {"cached": (700, 3), "num_splits": 5},
    **{
        f"{dtype}_{kv_dtype}": {"dtype": dtype, "kv_dtype": kv_dtype, "descales": True, "new": 1, "page_size": 16}
        for dtype in ("fp16", "bf16")
        for kv_dtype in ("e4m3", "e4m3fnuz")
    },
}


@pytest.mark.parametrize(("direction", "case"), each_pass({name: BASE.but(**x) for name, x in CASES.items()}))
def test_feature(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.parametrize("name", STEPS)
def test_cache(backend, name):
    step.check(backend, step.Step(head_dim=512, **STEPS[name]))
