"""The emulator stops a kernel that breaks a rule, and runs its twin that keeps it."""

import contextlib
import re

import pytest
import torch

from tools.emulator.amd import api, assembly

POISON = 0x7FFF7FFF
INPUT = torch.arange(128, dtype=torch.int32)

on_cdna = pytest.mark.parametrize("arch", ["gfx942"])


@pytest.fixture(params=["gfx942", "gfx1100", "gfx1201"])
def arch(request):
    return request.param


@pytest.fixture
def rules(library, arch):
    return library("rules", arch)


@pytest.fixture
def run(rules):
    def run(kernel, mistake=0):
        output = torch.zeros(128, dtype=torch.int32)
        rules.call(kernel, INPUT, output, mistake)
        return output

    return run


@pytest.mark.parametrize(
    ("kernel", "expected"),
    [
        ("exchange", INPUT + 2),
        ("interleave", INPUT.view(2, 64).T.flatten()),
        ("histogram", torch.full((128,), 32)),
        ("unwaited_write", INPUT ^ 64),
        ("two_loads", INPUT[:64] + INPUT[64:] + 1),
        ("copy", INPUT),
        ("wrapped_offset", INPUT[:64]),
        ("resource", INPUT[:64] * (INPUT[:64] < 32)),
        ("pair", torch.full((128,), 7)),
        ("unknown", INPUT),
        ("read_lds", torch.full((64,), POISON)),
        ("read_register", torch.full((64,), POISON)),
    ],
)
def test_correct_kernel_runs(run, kernel, expected):
    assert run(kernel)[: len(expected)].tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("kernel", "mistake", "message"),
    [
        ("exchange", 1, "LDS race"),
        ("exchange", 2, "LDS race: lane 0 (writes .* reads|reads .* writes)"),
        ("histogram", 1, "LDS race"),
        *(("pair", thread, "LDS race") for thread in (64, 256, 512, 1023)),
        ("unwaited_write", 1, "LDS race: lane 0 reads .* writes with 'ds_(write|store)_b32"),
        ("two_loads", 1, r"missing wait: v\d+ is still being loaded .* (vmcnt\(1\)|s_wait_loadcnt 1)"),
        ("scalar_loads", 1, r"missing wait: s\d+ is still being loaded .* (lgkmcnt\(0\)|s_wait_kmcnt 0)"),
        ("copy", 1, "out of bounds: lane {last} writes 4 bytes .* offset 512 "),
        ("copy", 2, "out of bounds: lane 0 writes 4 bytes .* offset -4 "),
        ("copy", 3, "out of bounds: lane {last} reads 4 bytes .* offset 512 "),
        ("read_lds", 1, "out of bounds: lane {last} reads 4 bytes at LDS address 256"),
        ("resource", 1, "the buffer resource .* last word should be"),
        ("unknown", 1, "unknown instruction v_cubeid_f32"),
        ("unknown", 2, "unknown modifier 'clamp'"),
    ],
)
def test_mistake_is_caught_and_located(run, arch, kernel, mistake, message):
    with pytest.raises(RuntimeError, match=message.format(last=63 if arch == "gfx942" else 31)) as caught:
        run(kernel, mistake)
    place = rf"at 0x[0-9a-f]+: \w+ .*\n  in wave \d+ of block \(0, 0, 0\)(.|\n)* {arch} kernel .*{kernel}_kernel"
    assert re.search(place, str(caught.value))


@pytest.mark.parametrize(
    ("kernel", "wrong_on", "message"),
    [
        ("store_hazard", {"gfx942"}, "hazard: this overwrites the data of the wide store"),
        ("load_and_store", {"gfx1100", "gfx1201"}, "missing wait"),
        ("load_twice", {"gfx1201"}, "missing wait"),
    ],
)
def test_rule_of_some_generations(run, arch, kernel, wrong_on, message):
    with pytest.raises(RuntimeError, match=message) if arch in wrong_on else contextlib.nullcontext():
        run(kernel, 1)


@on_cdna
def test_load_to_lds_needs_its_wait(run):
    assert run("load_to_lds")[:64].tolist() == (63 - INPUT[:64]).tolist()
    with pytest.raises(RuntimeError, match="missing wait: lane 0 reads LDS address 252, .* 'global_load_lds_dword"):
        run("load_to_lds", 1)


@pytest.mark.parametrize(
    ("dropped", "message"), [("s_barrier", "LDS race"), ("s_waitcnt", "missing wait|LDS race")], ids=["barrier", "wait"]
)
def test_damage_to_a_real_kernel_is_caught(monkeypatch, tmp_path, dropped, message):
    """Turns one kind of instruction in the main loop of AMD's forward into s_nop."""
    q, k, v = (torch.randn(1, 256, 1, 128).bfloat16() for _ in range(3))
    listing = assembly.forward("gfx942", q, k, v)[-1].listing
    code = bytearray(assembly.code_path("gfx942", causal=False).read_bytes())
    # The kernel's first instruction is its only `s_and_b32 s1, s1, 0xffff`, which locates it in the file.
    shift = code.index(bytes.fromhex("01ff0186ffff0000")) - listing[0].address
    for line in listing:
        if line.text.startswith(dropped) and line.executions > 8:
            code[line.address + shift : line.address + shift + 4] = bytes.fromhex("000080bf")
    (tmp_path / "damaged.co").write_bytes(code)
    monkeypatch.setattr(assembly, "code_path", lambda *_: tmp_path / "damaged.co")
    with pytest.raises(RuntimeError, match=message):
        assembly.forward("gfx942", q, k, v)


def test_store_to_a_read_only_buffer_is_caught(rules, arch):
    (code,) = api.code_objects(rules.path, arch)
    (name,) = (kernel.name for kernel in api.kernels(code) if "copy_kernel" in kernel.name)
    output = torch.zeros_like(INPUT)
    arguments = b"".join(tensor.data_ptr().to_bytes(8, "little") for tensor in (INPUT, output)) + bytes(4)
    with pytest.raises(RuntimeError, match="writes 4 bytes .* read-only"):
        api.run(code, name, (1,), (128,), arguments, reads=(INPUT, output))
    assert not output.any()


@pytest.mark.parametrize(("stride", "lost_cycles"), [(0, 0), (1, 0), (2, 2), (3, 0), (32, 62)])
def test_bank_conflicts_are_counted(run, stride, lost_cycles):
    with api.recording() as profiles:
        run("strided_read", stride)
    assert sum(line.conflict_cycles for line in profiles[0].listing) == lost_cycles


def test_blocks_run_in_a_shuffled_order(rules):
    orders = [torch.zeros(41, dtype=torch.int32) for _ in range(2)]
    for order in orders:
        rules.call("arrival", order, 40)
    first, second = (order[1:].tolist() for order in orders)
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second and first != sorted(first)


def test_each_block_gets_its_position(rules):
    output = torch.full((4, 3, 2), -1, dtype=torch.int32)
    rules.call("position", output, 2, 3, 4)
    assert output.tolist() == [[[100 * z + 10 * y + x for x in range(2)] for y in range(3)] for z in range(4)]


def test_launch_shape_reaches_the_kernel(rules):
    output = torch.zeros(3, dtype=torch.int32)
    rules.call("shape", output, 5, 24, 7, 64 << 10)
    assert output.tolist() == [5, 24, 6]


@pytest.mark.parametrize("launch", [(0, 64, 1, 4), (65537, 1, 1, 4), (1, 257, 1, 4), (1, 64, 1, (64 << 10) + 4)])
def test_launch_past_the_limits_is_refused(rules, launch):
    with pytest.raises(RuntimeError, match="invalid launch"):
        rules.call("shape", torch.zeros(3, dtype=torch.int32), *launch)


@on_cdna
def test_memset_is_bounded(rules):
    values = torch.ones(4, dtype=torch.int32)
    with pytest.raises(RuntimeError, match="out of bounds"):
        rules.call("clear", values, 17)
    rules.call("clear", values, 12)
    assert values.tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize(("keep", "message"), [(0, "not an ELF file"), (40, "truncated"), (3000, "truncated")])
def test_broken_code_object_is_refused(keep, message):
    with pytest.raises(RuntimeError, match=message):
        api.kernels(assembly.code_path("gfx942", causal=False).read_bytes()[:keep])
