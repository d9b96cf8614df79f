"""The table of architectures, and the names of instances."""

from dataclasses import replace

import pytest

from flash_attn import explain
from flash_attn._kernels import generate
from flash_attn._kernels.architectures import ARCHITECTURES, find_architecture
from flash_attn._kernels.manifest import GENERAL, Feature, Instance

SPELLINGS = {
    "MI300X": "gfx942",
    "gfx90a:xnack+": "gfx90a",
    "RTX 4090": "sm89",
    "sm_90a": "sm90",
    "sm120f": "sm120",
    "RX 9070 XT": "gfx1201",
    "sm107": "sm86",
    **dict.fromkeys(
        ("sm75", "sm9", "sm090", "sm9000", "gfx908", "gfx1170", "gfx1250", "gfx110", "mi300", "a100 a800", "a", ":", "")
    ),
    **{name: each.name for each in ARCHITECTURES.values() for name in (each.name, *each.cards.split())},
}
FORWARD = Instance("sm86", "sm80", "forward", "bf16", 64, 64, 64)


def test_python_and_the_planner_read_a_cards_name_alike():
    for card, name in SPELLINGS.items():
        assert find_architecture(card) == ARCHITECTURES.get(name), card
        answer = explain(card)
        if name:
            assert answer.kernels[0].name.partition("_")[0] in ARCHITECTURES[name].lineage(), card
        else:
            assert f"no kernels for {card};" in answer.reason and "MI300X" in answer.reason


def test_an_architecture_falls_back_kernel_by_kernel():
    manifest = [FORWARD, replace(FORWARD, head_dim=128), replace(FORWARD, arch="sm89")]
    users = [int(row.split(", ")[2], 16) for row in generate.kernel_table(manifest).splitlines()[1:]]
    for arch, runs in {"sm80": [0, 0, 0], "sm86": [1, 1, 0], "sm89": [0, 1, 1], "sm120": [0, 1, 1]}.items():
        assert [bits >> 1 + list(ARCHITECTURES).index(arch) & 1 for bits in users] == runs


@pytest.mark.parametrize(
    ("features", "ending"),
    [
        (GENERAL | Feature.PAGES, "general_paged"),
        (Feature.SOFT_CAP | Feature.PAGES, "softcap_paged"),
        (Feature.DROPOUT | Feature.ALIBI, "alibi_dropout"),
    ],
)
def test_a_name_spells_the_features(features, ending):
    assert replace(FORWARD, features=features).name == f"sm86_forward_bf16_d64_{ending}"
