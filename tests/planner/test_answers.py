"""The planner's choices, the cards that it knows, and its reasons for refusing."""

import re

import pytest
import torch

from flash_attn import explain
from flash_attn._kernels.manifest import ARCHS, all_instances
from tests.planner import support_matrix

INSTANCES = {instance.name: instance for instance in all_instances()}


def chosen(arch, **query):
    return [INSTANCES[kernel.name] for kernel in explain(arch, **query).kernels]


@pytest.mark.parametrize(
    ("card", "table"),
    [
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("gfx90a:xnack+", "gfx90a"),
        ("sm87", "sm86"),
        ("sm89", "sm86"),
        ("sm120", "sm86"),
    ],
)
def test_cards_map_to_kernel_tables(card, table):
    assert {instance.arch for instance in chosen(card)} == {table}


@pytest.mark.parametrize("card", ["sm75", "sm70", "gfx908", "gfx1030", "gfx1170", "gfx1250", "tpu", "", "sm", "sm9x"])
def test_an_unsupported_card_is_named(card):
    answer = explain(card)
    assert not answer.kernels and card in answer.reason and "gfx942" in answer.reason


@pytest.mark.parametrize("arch", ["cpu", *ARCHS])
@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ({"head_dim": 513}, "513.*512"),
        ({"head_dim_v": 0}, "head size"),
        ({"heads": 6, "heads_k": 4}, "6.*4"),
        ({"dtype": torch.float64}, "float64"),
        ({"kv_dtype": torch.float16}, "float16"),
        ({"backward": True, "page_size": 16}, "backward"),
    ],
)
def test_refusals_give_their_reason(arch, query, reason):
    answer = explain(arch, **query)
    assert not answer.supported
    assert re.search(reason, answer.reason)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("backward", [False, True])
def test_a_plain_call_gets_the_smallest_plain_kernel(arch, backward):
    for size, bucket in ((8, 64), (64, 64), (128, 128), (256, 256)):
        (kernel,) = chosen(arch, head_dim=size, backward=backward)
        assert kernel.head_dim <= bucket and not kernel.on_request
        # RDNA has few instances, since an unused feature costs its kernels next to nothing.
        if kernel.family != "rdna":
            assert not kernel.paged and (not kernel.general or size == 256)
    (kernel,) = chosen(arch, head_dim=192, head_dim_v=128, backward=backward)
    assert (kernel.head_dim, kernel.head_dim_v) == (192, 128)


def test_the_support_matrix_is_current():
    assert support_matrix.PAGE.read_text() == support_matrix.render(), f"run `{support_matrix.COMMAND}`"
