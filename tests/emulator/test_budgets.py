"""What the built AMD kernels must achieve, as far as it can be counted. Run it under tools/emulate."""

import functools
import itertools
import os
from pathlib import Path

import pytest

from flash_attn._kernels.manifest import all_instances
from tests.emulator.witnessed import layout_instructions, witnessed
from tools.build_support.targets import Targets, choose_instances, kernel_archs
from tools.emulator.amd import api, assembly, main_loop, workloads

ARCH = os.environ.get("FLASH_ATTN_EMULATED_ARCH")
pytestmark = pytest.mark.skipif(not ARCH, reason="needs tools/emulate")

BUILT = choose_instances(all_instances(), Targets(tuple(kernel_archs(ARCH)))) if ARCH else []
# The most instructions that a main loop may take for 32 x 32 scores, with the rescaling that normal inputs cause.
BUDGETS = {
    "gfx90a_forward_fp16_d64": 159,
    "gfx90a_forward_fp16_d64_general": 365,
    "gfx90a_forward_fp16_d64_paged": 156,
    "gfx90a_decode_fp16_d64_general_paged": 282,
    "gfx90a_forward_fp16_d64_masked": 380,
    "gfx90a_forward_fp16_d64_tilemask": 246,
    "gfx90a_decode_fp16_d64v512_general_latent_paged": 1355,
    "gfx90a_backward_fp16_d64": 431,
    "gfx90a_backward_fp16_d64_general": 735,
    "gfx90a_backward_dq_fp16_d64": 212,
    "gfx942_forward_bf16_d128": 182,
    "gfx942_forward_bf16_d128_general": 396,
    "gfx942_forward_bf16_d128_paged": 182,
    "gfx942_forward_bf16_d128_masked": 449,
    "gfx942_forward_bf16_d128_tilemask": 272,
    "gfx942_decode_bf16_d128_general_paged": 316,
    "gfx942_backward_bf16_d128": 436,
    "gfx942_backward_bf16_d128_general": 742,
    "gfx942_backward_bf16_d128_masked": 844,
    "gfx942_backward_bf16_d128_tilemask": 519,
    "gfx942_backward_dq_bf16_d128": 255,
    "gfx942_quantised_forward_fp8_d128": 135,
    "gfx942_quantised_forward_sage_d128": 133,
    "gfx942_quantised_backward_fp8_d128 dkv": 271,
    "gfx942_quantised_backward_fp8_d128 dq": 189,
    "gfx950_forward_bf16_d128": 148,
    "gfx950_forward_bf16_d128_general": 357,
    "gfx950_forward_bf16_d128_paged": 145,
    "gfx950_forward_bf16_d128_masked": 400,
    "gfx950_forward_bf16_d128_tilemask": 231,
    "gfx950_decode_bf16_d128_general_paged": 246,
    "gfx950_backward_bf16_d128": 307,
    "gfx950_backward_dq_bf16_d128": 210,
    "gfx950_quantised_forward_fp8_d128": 105,
    "gfx950_quantised_forward_sage_d128": 110,
    "gfx950_quantised_forward_sage_mxfp4_d128": 112,
    "gfx950_quantised_backward_fp8_d128 dkv": 176,
    "gfx950_quantised_backward_fp8_d128 dq": 128.5,
}


def built(keep):
    kernels = [kernel for instance in filter(keep, BUILT) for kernel in workloads.passes(instance)]
    return pytest.mark.parametrize("kernel", kernels, ids=lambda kernel: kernel.name.replace(" ", "-"))


def is_tuned_size(instance):
    return instance.head_dim == instance.head_dim_v in (64, 128, 256) or instance.subfamily == "wide"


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


@built(lambda instance: instance.role in ("forward", "quantized_forward") and instance.head_dim_v <= 128)
def test_forward_keeps_two_waves_per_simd(kernel):
    # CDNA's masked kernel for head size 192 needs 277 registers, and two waves would get 256 each.
    crowded = kernel.instance.family == "cdna" and kernel.name.endswith("d192v128_masked")
    assert loop_of(kernel).waves_per_simd >= (1 if crowded else 2)


@built(lambda instance: workloads.passes(instance)[0].name in BUDGETS)
def test_instruction_count(kernel):
    count = loop_of(kernel).instructions
    assert count <= BUDGETS[kernel.name]
    assert BUDGETS[kernel.name] <= 1.05 * count, "the loop has become shorter: lower its budget"


@built(lambda instance: instance.family == "cdna")
def test_descriptors_are_in_scalar_registers(kernel):
    """Otherwise the compiler puts a loop over the lanes round each load."""
    assert [line.text for line in loop_of(kernel).lines if line.text.startswith("v_cmp_eq_u64")] == []


@built(lambda instance: instance.family == "cdna" and instance.role in ("forward", "decode"))
def test_rows_are_stored_in_runs(kernel):
    """A tile window that has lost its vector length still works, one element at a time."""
    assert not any("store_short" in line.text for line in workloads.of_pass(kernel).run(512).listing)


@built(lambda instance: instance.aligned_pages and instance.kv_dtype == instance.dtype)
def test_pages_add_at_most_a_tenth(kernel):
    dense = [each for each in BUILT if each.name == kernel.name.removesuffix("_paged")]
    if not dense:
        pytest.skip("the dense kernel is not in this build")
    assert loop_of(kernel).instructions <= 1.1 * loop_of(*workloads.passes(*dense)).instructions


def test_every_budget_names_a_kernel():
    assert set(BUDGETS) <= {kernel.name for instance in all_instances() for kernel in workloads.passes(instance)}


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
