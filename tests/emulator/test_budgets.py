"""What the built AMD kernels must achieve, as far as it can be counted. Run it under tools/emulate."""

import functools
import itertools
import os
from pathlib import Path

import pytest

from flash_attn._kernels.manifest import all_instances
from tests.emulator.witnessed import layout_instructions, witnessed
from tools.build_support.targets import Targets, choose_instances
from tools.emulator.amd import api, assembly, main_loop, workloads

ARCH = os.environ.get("FLASH_ATTN_EMULATED_ARCH")
pytestmark = pytest.mark.skipif(not ARCH, reason="needs tools/emulate")

BUILT = choose_instances(all_instances(), Targets((ARCH,))) if ARCH else []
FORWARD_INSTRUCTIONS = {"gfx942": 260, "gfx950": 150}  # per 32 x 32 scores, bf16, head size 128
QUANTIZED_INSTRUCTIONS = {"gfx942": 140, "gfx950": 115}  # the same in a plain forward below 16 bits


def built(keep):
    kernels = [kernel for instance in filter(keep, BUILT) for kernel in workloads.passes(instance)]
    return pytest.mark.parametrize("kernel", kernels, ids=lambda kernel: kernel.name.replace(" ", "-"))


def is_tuned_size(instance):
    return instance.head_dim == instance.head_dim_v in (64, 128, 256)


def is_headline(instance, role):
    return instance.name == f"{ARCH}_{role}_bf16_d128"


@functools.cache
def loop_of(kernel, causal=False):
    return main_loop.measure(workloads.of_pass(kernel, causal), ARCH)


def test_no_kernel_uses_scratch():
    codes = api.code_objects(Path(os.environ["FLASH_ATTN_LIBRARY"]), ARCH)
    kernels = [kernel for code in codes for kernel in api.kernels(code)]
    assert len(kernels) >= len(BUILT)
    assert {kernel.name: kernel.scratch_bytes for kernel in kernels if kernel.scratch_bytes} == {}


@built(lambda instance: True)
def test_layout_instructions_have_witnesses(kernel):
    assert layout_instructions(workloads.of_pass(kernel).run(512).listing) <= witnessed(ARCH)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@built(is_tuned_size)
def test_main_loop_has_no_bank_conflicts(kernel, causal):
    assert [line.text for line in loop_of(kernel, causal).lines if line.conflict_cycles] == []


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@built(is_tuned_size)
def test_loads_are_a_tile_ahead_of_their_waits(kernel, causal):
    assert loop_of(kernel, causal).lead_rows >= kernel.tile


@built(lambda instance: instance.role in ("forward", "quantized_forward") and instance.head_dim <= 128)
def test_forward_keeps_two_waves_per_simd(kernel):
    assert loop_of(kernel).waves_per_simd >= 2


@built(lambda instance: is_headline(instance, "forward") and ARCH in FORWARD_INSTRUCTIONS)
def test_forward_instruction_count(kernel):
    assert loop_of(kernel).instructions <= FORWARD_INSTRUCTIONS[ARCH]


@built(lambda instance: instance.role == "quantized_forward" and instance.head_dim == 128 and not instance.general)
def test_quantized_forward_seldom_rescales(kernel):
    assert loop_of(kernel).instructions <= QUANTIZED_INSTRUCTIONS[ARCH]


@built(lambda instance: instance.role == "quantized_forward" and ARCH == "gfx950")
def test_scaled_mfmas_stay_in_their_places(kernel):
    """The compiler may move them past a branch, into a clump with no vector work between them."""
    assert not any(a.category == b.category == "mfma" for a, b in itertools.pairwise(loop_of(kernel).lines))


@built(lambda instance: is_headline(instance, "forward") and ARCH in assembly.ARCHS)
def test_forward_overlaps_like_the_assembly(kernel):
    ours, theirs = loop_of(kernel), main_loop.measure(workloads.assembly_forward(ARCH), ARCH)
    assert ours.overlap.longest_idle <= theirs.overlap.longest_idle
    assert ours.lead_rows >= theirs.lead_rows


@built(lambda instance: is_headline(instance, "backward"))
def test_backward_takes_fewer_instructions_than_stock(kernel, request):
    if ARCH != "gfx942" and not request.config.getoption("--slow"):
        pytest.skip("the stock kernel takes minutes to compile: pass --slow")
    assert loop_of(kernel).instructions < main_loop.measure(workloads.stock_backward(ARCH), ARCH).instructions
