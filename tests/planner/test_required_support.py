"""What each architecture must support. Other tests skip on the planner's word, so this one holds it to its promises."""

import itertools
import re

import pytest
import torch

from flash_attn import explain
from flash_attn._kernels.manifest import ARCHS
from tests.conformance.test_instances import aimed, kernels_of, reaches, shapes
from tests.low_precision import test_instances as quantised
from tests.low_precision.schemes import SCHEMES
from tests.support.backends import Backend
from tests.support.case import FP8_DTYPES

HALVES = (torch.float16, torch.bfloat16)
REQUIRED_DTYPES = {"cpu": (*HALVES, torch.float32), **dict.fromkeys(ARCHS, HALVES)}
REQUIRED_FP8_CACHES = {
    "cpu": (torch.float8_e4m3fn, torch.float8_e4m3fnuz),
    "gfx942": (torch.float8_e4m3fnuz,),
    "gfx950": (torch.float8_e4m3fn,),
    **dict.fromkeys(("gfx11", "gfx12", "sm89", "sm90"), (torch.float8_e4m3fn,)),
}
# Exactly these: an architecture must refuse the others.
REQUIRED_SCHEMES = {
    "cpu": SCHEMES,
    "gfx90a": (),
    "gfx942": ("fp8", "sage"),
    "gfx950": SCHEMES,
    "gfx11": ("sage",),
    "gfx12": ("fp8", "sage"),
    "sm80": (),
    "sm86": (),
    "sm89": ("fp8", "sage"),
    "sm90": ("fp8", "sage"),
}
TRAINS_IN_FP8 = ("cpu", "gfx942", "gfx950", "gfx12", "sm90")
MULTIPLIED_ENCODING = {
    "gfx942": torch.float8_e4m3fnuz,
    **dict.fromkeys(("gfx950", "gfx12", "sm89", "sm90"), torch.float8_e4m3fn),
}
HEAD_SIZES = [(size, size) for size in (1, 59, 64, 72, 128, 160, 192, 256)] + [(192, 128), (32, 256), (256, 8)]
SCORE_FEATURES = [{}, {"softcap": 30.0}, {"alibi": True}, {"softcap": 1.0, "alibi": True}]
SHAPES = [{}, {"causal": True, "heads_k": 2}, {"varlen": True, "window_size": (100, 0)}, {"seqlen_q": 1, "seqlen_k": 9}]
REQUIRED_CALLS = {
    "forward": [{}, {"dropout_p": 0.1}],
    "backward": [{"backward": True}, {"backward": True, "dropout_p": 0.1}],
    "deterministic": [{"backward": True, "deterministic": True, "dropout_p": p} for p in (0.0, 0.1)],
    "paged": [{"page_size": size} for size in (1, 16, 256)],
}


def assert_all_supported(arch, dtypes, calls):
    for dtype, sizes, *parts in itertools.product(dtypes, HEAD_SIZES, SCORE_FEATURES, SHAPES, calls):
        query = {"dtype": dtype, "head_dim": sizes[0], "head_dim_v": sizes[1]} | parts[0] | parts[1] | parts[2]
        assert explain(arch, **query).reason is None, query


def test_the_table_names_every_architecture():
    assert set(REQUIRED_SCHEMES) == {"cpu", *ARCHS}


@pytest.mark.parametrize("kind", REQUIRED_CALLS)
@pytest.mark.parametrize("arch", REQUIRED_DTYPES)
def test_required_calls(arch, kind):
    assert_all_supported(arch, REQUIRED_DTYPES[arch], REQUIRED_CALLS[kind])


@pytest.mark.parametrize("arch", REQUIRED_FP8_CACHES)
def test_required_fp8_caches(arch):
    calls = [{"kv_dtype": cache, "page_size": size} for cache in REQUIRED_FP8_CACHES[arch] for size in (None, 16)]
    assert_all_supported(arch, HALVES, calls)


@pytest.mark.parametrize(
    ("arch", "scheme"), [(arch, scheme) for arch, schemes in REQUIRED_SCHEMES.items() for scheme in schemes]
)
def test_required_schemes(arch, scheme):
    calls = [*REQUIRED_CALLS["forward"], {"page_size": 16}]
    calls += [{"page_size": 16, "kv_dtype": cache} for cache in FP8_DTYPES.values()]
    calls += (
        REQUIRED_CALLS["backward"] + REQUIRED_CALLS["deterministic"]
        if scheme == "fp8" and arch in TRAINS_IN_FP8
        else []
    )
    assert_all_supported(arch, (*HALVES, torch.float32), [call | {"quantization": scheme} for call in calls])
    answer = explain(arch, quantization=scheme)
    (kernel,) = answer.kernels
    assert ("quantised_forward" in kernel.name) == ("runs in 16 bits" not in str(answer)) == (arch != "gfx11")


@pytest.mark.parametrize("call", [{}, {"page_size": 16, "varlen": True}, {"page_size": 16, "seqlen_q": 1}])
@pytest.mark.parametrize(
    ("arch", "scheme"),
    [(arch, scheme) for arch, schemes in REQUIRED_SCHEMES.items() for scheme in SCHEMES if scheme not in schemes],
)
def test_missing_products_are_refused_with_the_nearest_alternative(arch, scheme, call):
    products = {"fp8": "FP8", "sage": "INT8", "sage_mxfp4": "MXFP4"}[scheme]
    nearest = "qk_format='int8'" if "sage" in REQUIRED_SCHEMES[arch] and arch != "gfx11" else "flash_attn_func"
    assert re.search(f"{arch}.*{products}.*{nearest}", explain(arch, quantization=scheme, **call).reason)


@pytest.mark.parametrize("arch", REQUIRED_SCHEMES)
def test_only_fp8_has_a_backward(arch):
    assert explain(arch, quantization="fp8", backward=True).supported == (arch in TRAINS_IN_FP8)
    for scheme in ("sage", "sage_mxfp4"):
        assert "no gradient" in explain(arch, quantization=scheme, backward=True).reason


@pytest.mark.parametrize("card", ["RX 7900 XTX", "gfx1151", "B200", "B300"])
def test_sage_runs_in_16_bits_where_8_save_nothing(card):
    answer = explain(card, quantization="sage", dtype=torch.float32)
    assert answer.kernels == explain(card).kernels and "16 bits" in answer.note


def test_a_card_with_only_an_fp8_forward_says_so():
    assert re.search(
        "sm120.*forward pass only.*flash_attn_func", explain("RTX 5090", quantization="fp8", backward=True).reason
    )


@pytest.mark.parametrize("encoding", FP8_DTYPES.values(), ids=FP8_DTYPES)
@pytest.mark.parametrize("arch", REQUIRED_SCHEMES)
def test_fp8_inputs_are_multiplied_or_widened(arch, encoding):
    assert_all_supported(arch, [encoding], [*REQUIRED_CALLS["forward"], {"page_size": 16}])
    (kernel,) = explain(arch, dtype=encoding).kernels
    assert ("quantised" in kernel.name) == (MULTIPLIED_ENCODING.get(arch) == encoding)
    assert "no gradient" in explain(arch, dtype=encoding, backward=True).reason


@pytest.mark.parametrize("arch", ARCHS)
def test_the_suites_reach_every_training_kernel(arch):
    backend = Backend(arch, "cuda")
    kernels = [*kernels_of(backend), *quantised.kernels_of(backend)]
    assert kernels
    for name, direction, *tile in kernels:
        cases = [aimed(arch, name, direction, case) for case in shapes(*tile).values()]
        assert sum(reaches(arch, name, direction, case) for case in cases) >= 5, name
