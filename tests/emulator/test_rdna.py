"""What only RDNA has: dual issue, half registers, WMMA's modifiers and rules, the split barrier, generic targets."""

from pathlib import Path

import pytest
import torch

from tools.emulator.amd import api
from tools.emulator.amd.library import Library

INPUT = torch.arange(128, dtype=torch.int32)
SOURCE = Path(__file__).parent / "kernels" / "rdna.hip"

on_gfx12 = pytest.mark.parametrize("arch", ["gfx1201"])


@pytest.fixture(params=["gfx1100", "gfx1201"])
def arch(request):
    return request.param


@pytest.fixture
def run(library, arch):
    def run(kernel, variant=0, values=INPUT):
        output = torch.zeros(128, dtype=torch.int32)
        library("rdna", arch).call(kernel, values, output, variant)
        return output.tolist()

    return run


def test_both_halves_of_a_dual_instruction_read_before_either_writes(run):
    assert run("dual_swap")[:64] == [lane ^ 32 for lane in range(64)]


def test_load_into_half_a_register_keeps_the_other_half(run):
    with api.recording() as profiles:
        assert run("load_halves", 64)[:32] == [lane | (lane + 32) << 16 for lane in range(32)]
    assert any("d16_hi" in line.text for line in profiles[0].listing)


@on_gfx12
def test_each_half_of_a_register_has_its_own_wait(run):
    assert run("store_half")[:32] == list(range(32))
    with pytest.raises(RuntimeError, match="missing wait: v10 .* 'global_load_d16_hi_b16"):
        run("store_half", 1)


@pytest.mark.parametrize(("signs", "product"), [(0, 255 * 255), (1, -255), (2, 1)])
def test_wmma_takes_bytes_as_signed_or_not_and_saturates(run, signs, product):
    addends = torch.tensor([5, 2**31 - 2, 1 - 2**31, -7], dtype=torch.int32).repeat(8)
    expected = (addends.long() + 16 * product).clamp(-(2**31), 2**31 - 1)
    assert run("byte_signs", signs, addends)[:32] == expected.tolist()


def test_wmma_negates_its_operands(run):
    assert run("negated_product")[:32] == [-32 - lane for lane in range(32)]


@pytest.mark.parametrize("arch", ["gfx1100"])
def test_gfx11_wmma_stops_when_the_half_waves_differ(run):
    with pytest.raises(RuntimeError, match="WMMA inputs differ: .* in lane 3, but .* in lane 19"):
        run("negated_product", 1)


def test_wmma_needs_every_lane(run):
    with pytest.raises(RuntimeError, match="every lane active\n.*v_wmma"):
        run("negated_product", 2)


@on_gfx12
def test_split_barrier_orders_what_is_before_the_signal_and_after_the_wait(run):
    assert run("split_barrier")[:64] == [lane ^ 32 for lane in range(64)]


@on_gfx12
@pytest.mark.parametrize(
    ("mistake", "message"),
    [(1, "LDS race"), (2, "LDS race"), (3, "a wait with no signal"), (4, "a second signal"), (5, "ends between")],
)
def test_misuse_of_the_split_barrier_is_caught(run, mistake, message):
    with pytest.raises(RuntimeError, match=message):
        run("split_barrier", mistake)


@pytest.mark.parametrize(("stride", "lost_cycles"), [(0, 0), (1, 0), (2, 4), (3, 0), (8, 28)])
def test_wide_reads_conflict_within_runs_of_eight_lanes(run, stride, lost_cycles):
    with api.recording() as profiles:
        run("wide_read", stride)
    assert sum(line.conflict_cycles for line in profiles[0].listing) == lost_cycles


@pytest.mark.parametrize(
    ("card", "expected"), [("gfx1100", [11, 0, 32, 48]), ("gfx1151", [11, 5, 32, 20]), ("gfx1201", [12, 0, 32, 32])]
)
def test_runtime_describes_the_card(library, monkeypatch, card, expected):
    numbers, name = torch.zeros(4, dtype=torch.int32), torch.zeros(256, dtype=torch.uint8)
    monkeypatch.setattr(library("rdna", "gfx1100"), "arch", card)
    library("rdna", "gfx1100").call("describe_card", numbers, name)
    assert (numbers.tolist(), bytes(name.tolist()).rstrip(b"\0").decode()) == (expected, card)


def test_generic_code_runs_on_its_own_generation_only():
    generic, output = Library("gfx11-generic", [SOURCE]), torch.zeros_like(INPUT)
    generic.arch = "gfx1201"
    with pytest.raises(RuntimeError, match="not compiled for gfx1201"):
        generic.call("dual_swap", INPUT, output, 0)
    generic.arch = "gfx1153"
    generic.call("dual_swap", INPUT, output, 0)
    assert output[:64].tolist() == [lane ^ 32 for lane in range(64)]


def test_waves_of_64_lanes_are_refused():
    wide = Library("gfx1100", [SOURCE.with_name("rules.hip")], ["-mwavefrontsize64"])
    with pytest.raises(RuntimeError, match="invalid launch: waves of 64 lanes"):
        wide.call("copy", INPUT, torch.zeros_like(INPUT), 0)
