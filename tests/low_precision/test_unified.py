"""unified_attention with `quantization`: prefill and decode in one call, over a paged cache."""

import pytest
import torch

from tests.low_precision.calls import unified, unified_arguments
from tests.low_precision.lattice import Lattice, check_exact, forward_faults
from tests.low_precision.schemes import (
    LIMITS,
    SCHEMES,
    SLOW_IF_EMULATED,
    each_scheme,
    in_16_bits,
    noise_fault,
    relative_error,
)
from tests.support.case import Case
from tests.support.compare import assert_accurate, assert_identical, report
from tests.support.inputs import Inputs

# A prefill, a single token, a chunk, an idle request, and one either side of the longest request that stays in 16 bits.
MIXED = Case(len_q=(70, 1, 30, 0, 16, 17), len_k=(70, 200, 270, 50, 16, 90), heads_k=1, page_size=16, causal=True)
FEATURES = {
    "causal": {},
    "window_sinks": {"window": (31, 0), "sink": True, "page_size": 24},
    "full": {"causal": False},
    "chunk": {"chunk": 48},
    "freed_first_page": {"len_q": (17,), "len_k": (64,), "window": (15, 0)},
    "pages_of_one": {"page_size": 1},
    "softcap_alibi": {"softcap": 5.0, "alibi": "head"},
    "e4m3_cache": {"kv_dtype": "e4m3", "descales": True},
    "e4m3fnuz_cache": {"kv_dtype": "e4m3fnuz", "descales": True, "window": (100, 0)},
    "narrow_values": {"head_dim_v": 64},
    "padding_rows": {"margins": (0, 5)},
    "decode_only": {"len_q": (1, 1, 4, 0, 16, 1)},
    "generous_max_seqlen": {"max_seqlen": 1 << 20},
}
FEATURE_CASES = [
    pytest.param(
        MIXED.but(quantization=scheme, **changes),
        id=f"{scheme}-{name}",
        marks=[] if scheme == "fp8" or name == "window_sinks" else SLOW_IF_EMULATED,
    )
    for scheme in SCHEMES
    for name, changes in FEATURES.items()
]


@pytest.mark.small
@pytest.mark.parametrize("case", FEATURE_CASES)
def test_feature(backend, case):
    """Every slot that no query sees holds NaN."""
    inputs = Lattice(case)
    exact = inputs.evaluate(None, backward=False)
    inputs.spoil_unseen_keys()
    report(*forward_faults(inputs, exact, unified(unified_arguments(backend, inputs))), context=repr(case))


@each_scheme
def test_prefill_is_quantized_and_decode_is_not(backend, scheme):
    inputs, limit = Inputs(MIXED.but(quantization=scheme)), LIMITS[scheme]["normal"]
    out = unified(unified_arguments(backend, inputs)).cpu()
    exact, plain = (results.out for results in inputs.expected(backward=False))
    lengths = torch.tensor(MIXED.len_q)
    decode = (lengths <= 16).repeat_interleave(lengths)
    assert_accurate("decode", out[decode], exact[decode], plain[decode])
    report(noise_fault("prefill", out[~decode], exact[~decode], limit))
    assert (relative_error(out[~decode], exact[~decode]) < limit / 4) == in_16_bits(backend, inputs.case)


@each_scheme
def test_table_entries_outside_the_window_are_not_followed(backend, scheme):
    arguments = unified_arguments(backend, Inputs(MIXED.but(window=(31, 0), quantization=scheme)))
    expected = unified(arguments)
    for row, len_q, len_k in zip(arguments["block_table"], MIXED.len_q, MIXED.len_k, strict=True):
        row[: max(len_k - len_q - 31, 0) // MIXED.page_size] = -1
        row[-(-len_k // MIXED.page_size) :] = 2**30
    assert_identical("out", unified(arguments), expected)


def only(arguments, requests, inputs):
    """The changes that leave these requests, in this order and perhaps repeated, over the same cache."""
    queries = [arguments["q"].split(inputs.case.len_q)[request] for request in requests]
    q, lengths = torch.cat(queries), torch.tensor([0, *map(len, queries)], device=queries[0].device)
    return {name: arguments[name][requests] for name in ("seqused_k", "block_table")} | {
        "q": q,
        "out": torch.full_like(q, torch.nan),
        "cu_seqlens_q": lengths.cumsum(0).int(),
    }


@each_scheme
def test_no_request_changes_the_bits_of_another(backend, scheme):
    inputs = Inputs(MIXED.but(quantization=scheme))
    inputs.q[:70] *= 100
    inputs.k[:70] += 1000
    inputs.v[3] = torch.nan
    arguments = unified_arguments(backend, inputs)
    together = unified(arguments).split(MIXED.len_q)
    for request in (1, 2, 5):
        alone = unified(arguments, **only(arguments, [request], inputs), max_seqlen_k=MIXED.len_k[request])
        assert_identical(f"request {request}", alone, together[request])


@pytest.mark.parametrize("scheme", ["fp8", *(pytest.param(name, marks=SLOW_IF_EMULATED) for name in SCHEMES[1:])])
def test_requests_that_outgrow_the_workspace_are_served_in_rounds(backend, scheme):
    """They share pages. A round takes 65,536 keys here: the sixth request hangs over its end, and two come after."""
    case = Case(len_q=(20, 1, 33), len_k=(16300, 9, 130), heads=1, page_size=16, window=(200, 0), quantization=scheme)
    inputs, requests = Inputs(case), [0, 0, 1, 2, 0, 0, 2, 0]
    arguments = unified_arguments(backend, inputs)
    once = unified(arguments)
    report(noise_fault("out", once, inputs.evaluate(None, backward=False).out, LIMITS[scheme]["normal"]))
    repeated = unified(arguments, **only(arguments, requests, inputs))
    assert_identical("out", repeated, torch.cat([once.split(case.len_q)[request] for request in requests]))


UNDERSTATED = Case(len_q=(20, 150, 3, 20), len_k=(60, 1000, 700, 513), heads_k=1, page_size=16, causal=True)
UNDERSTATED_PATHS = {scheme: {"quantization": scheme} for scheme in SCHEMES} | {
    "e4m3_inputs": {"q_dtype": "e4m3", "kv_dtype": "e4m3", "descales": True},
    "e4m3fnuz_inputs": {"q_dtype": "e4m3fnuz", "kv_dtype": "e4m3fnuz", "descales": True},
    "fp32": {"quantization": "fp8", "dtype": "fp32"},
    "dropout": {"quantization": "fp8", "dropout": 0.5},
}


@pytest.mark.parametrize("hint", [1, 500])
@pytest.mark.parametrize("changes", UNDERSTATED_PATHS.values(), ids=UNDERSTATED_PATHS)
def test_max_seqlen_k_is_only_a_hint(backend, changes, hint):
    check_exact(backend, "forward", UNDERSTATED.but(**changes), max_seqlen_k=hint)
