"""The instruction counts of the built Radeon kernels. test_budgets.py has the rules for every AMD kernel."""

import pytest

from flash_attn._kernels.manifest import all_instances
from tests.emulator.test_budgets import ARCH, BUILT, built, is_tuned_size, loop_of
from tools.emulator.amd import main_loop, stock, workloads

pytestmark = pytest.mark.skipif(not ARCH, reason="needs tools/emulate")

# The most instructions that a main loop may take for 32 x 32 scores, with the rescaling that normal inputs cause.
BUDGETS = {
    "gfx11_forward_fp16_d64_general": 435,
    "gfx11_forward_fp16_d64_masked": 812,
    "gfx11_forward_fp16_d64_general_paged": 450,
    "gfx11_decode_fp16_d64_general_paged": 502,
    "gfx11_backward_fp16_d64_general dkv": 822,
    "gfx11_backward_fp16_d64_general dq": 631,
    "gfx11_backward_fp16_d64_masked dkv": 1422,
    "gfx11_backward_fp16_d64_masked dq": 969,
    "gfx11_forward_bf16_d128_general": 677,
    "gfx11_backward_bf16_d128 dkv": 2046,
    "gfx11_backward_bf16_d128 dq": 913,
    "gfx12_forward_bf16_d128_general": 445,
    "gfx12_forward_bf16_d128_masked": 922,
    "gfx12_forward_bf16_d128_general_paged": 482,
    "gfx12_forward_bf16_e4m3_d128_general_paged": 559,
    "gfx12_decode_bf16_d128_general_paged": 1247,
    "gfx12_backward_bf16_d128 dkv": 917,
    "gfx12_backward_bf16_d128 dq": 669,
    "gfx12_backward_bf16_d128_general dkv": 2817,
    "gfx12_backward_bf16_d128_general dq": 1187,
    "gfx12_backward_bf16_d128_masked dkv": 3067,
    "gfx12_backward_bf16_d128_masked dq": 1146,
    "gfx12_decode_bf16_d64v512_general_latent_paged": 3961,
    "gfx12_quantised_forward_fp8_d128": 365,
    "gfx12_quantised_forward_sage_d128": 363,
    "gfx12_quantised_backward_fp8_d128 dkv": 820,
    "gfx12_quantised_backward_fp8_d128 dq": 535,
}
# Composable Kernel's stock kernels on gfx1201, which take minutes to compile.
STOCK = {"forward": 732, "backward": 3204}


def count(name):
    """Of all the instance's kernels together."""
    (instance,) = (each for each in BUILT if each.name == name)
    return sum(loop_of(kernel).instructions for kernel in workloads.passes(instance))


def built_names(*names):
    return pytest.mark.parametrize("name", [each.name for each in BUILT if each.name in names])


@built(lambda instance: workloads.passes(instance)[0].name in BUDGETS)
def test_instruction_count(kernel):
    instructions = loop_of(kernel).instructions
    assert instructions <= BUDGETS[kernel.name]
    assert BUDGETS[kernel.name] <= 1.05 * instructions, "the loop has become shorter: lower its budget"


@built(lambda instance: instance.family == "rdna" and not is_tuned_size(instance))
def test_other_head_sizes_have_no_bank_conflicts(kernel):
    assert loop_of(kernel).conflict_cycles == 0


def test_every_budget_names_a_kernel():
    assert set(BUDGETS) <= {kernel.name for instance in all_instances() for kernel in workloads.passes(instance)}


@built_names("gfx12_forward_bf16_d128_general", "gfx12_backward_bf16_d128")
def test_fewer_instructions_than_stock(name):
    assert count(name) < STOCK[name.split("_")[1]]


@pytest.mark.slow
@pytest.mark.parametrize("role", STOCK if ARCH in stock.FAMILIES and ARCH.startswith("gfx12") else ())
def test_the_stock_counts_are_current(role):
    workload = workloads.stock_forward(ARCH) if role == "forward" else workloads.stock_backward(ARCH)
    assert main_loop.measure(workload, ARCH).instructions == pytest.approx(STOCK[role], rel=0.05)


@built_names("gfx11_forward_fp16_d64_general", "gfx11_forward_bf16_d128_general", "gfx12_forward_bf16_d128_general")
def test_pages_add_at_most_a_tenth(name):
    assert count(f"{name}_paged") <= 1.1 * count(name)
