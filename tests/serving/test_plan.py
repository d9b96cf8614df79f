"""Which calls get the decode kernel."""

import pytest
import torch

from flash_attn import explain
from flash_attn._kernels.manifest import ARCHS, all_instances

CACHE = {"batch": 8, "seqlen_k": 8192, "heads": 32, "heads_k": 8}


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("query", "roles"),
    [
        ({"seqlen_q": 1}, ["decode"]),
        ({"seqlen_q": 2, "page_size": 1, "varlen": True}, ["decode"]),
        ({"seqlen_q": 1, "kv_dtype": torch.float8_e4m3fnuz, "softcap": 1.0}, ["decode"]),
        ({"seqlen_q": 1, "dropout_p": 0.1}, ["forward"]),
        ({"seqlen_q": 512}, ["forward"]),
        ({"seqlen_q": 130, "batch": 1, "heads": 8, "attn_mask": True}, ["forward"]),  # It skips hidden tiles.
        ({"seqlen_q": 512, "varlen": True}, ["forward"]),
        ({"seqlen_q": 512, "page_size": 16, "varlen": True}, ["forward", "decode"]),
        ({"seqlen_q": 64, "batch": 1, "page_size": 16, "num_splits": 1}, ["forward"]),
    ],
    ids=str,
)
def test_roles(arch, query, roles):
    kernels = explain(arch, **CACHE | query).kernels
    if [kernel.built for kernel in kernels] == [True] and "decode" in roles and "decode" not in kernels[0].name:
        pytest.skip("this build's filter leaves out the decode kernel")
    assert [kernel.name.split("_")[1] for kernel in kernels] == roles


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    "query",
    [
        {"seqlen_q": 512, "num_splits": 4},
        {"seqlen_q": 64, "batch": 1, "heads": 4, "heads_k": 1, "page_size": 16},
        {"seqlen_q": 64, "batch": 1, "heads": 4, "heads_k": 1},
    ],
    ids=str,
)
def test_few_tiles_or_num_splits_get_a_kernel_that_splits_keys(arch, query):
    (kernel,) = explain(arch, **CACHE | query).kernels
    (instance,) = (instance for instance in all_instances() if instance.name == kernel.name)
    if kernel.built and "decode" not in explain(arch, **CACHE | query | {"seqlen_q": 1}).kernels[0].name:
        pytest.skip("this build's filter leaves out the decode kernel")
    assert instance.role == "decode" or instance.splits_keys


@pytest.mark.parametrize(("seqlen_q", "num_splits", "rows"), [(1, 0, 16), (4, 0, 16), (5, 0, 64), (1, 1, 64)])
def test_hopper_has_a_tile_for_few_rows(seqlen_q, num_splits, rows):
    """With num_splits=1 the tile must not depend on the batch's longest request."""
    (kernel,) = explain("sm90", **CACHE, head_dim=128, seqlen_q=seqlen_q, num_splits=num_splits).kernels
    assert kernel.name.endswith("_rows16") == (rows == 16)


@pytest.mark.parametrize("arch", ARCHS)
def test_sm_margin_is_honoured_or_refused(arch):
    assert explain(arch, batch=2048, seqlen_q=16, seqlen_k=16, sm_margin=8)
    for backward in (False, True):
        answer = explain(arch, **CACHE, seqlen_q=8192, backward=backward, sm_margin=8)
        assert answer.supported if arch == "sm90" else "sm_margin is 8" in answer.reason


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("size", ["batch", "seqlen_q", "seqlen_k", "heads"])
@pytest.mark.parametrize("varlen", [False, True])
def test_the_estimates_take_empty_and_huge_sizes(arch, size, varlen):
    for value in (0, 1 << 16):
        for cache in ({}, {"page_size": 16, "kv_dtype": torch.float8_e4m3fn}):
            for seqlen_q in (1, 512):
                assert explain(arch, **CACHE | {"seqlen_q": seqlen_q, size: value}, **cache, varlen=varlen)
