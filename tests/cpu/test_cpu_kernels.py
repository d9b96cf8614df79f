"""Each instruction set of the CPU back end, and the ways in which it divides work among threads."""

import pytest
import torch

import flash_attn
from tests.cpu.common import CPU, needs_the_kernels, same_bits
from tests.support.case import Case
from tests.support.checks import check, each_pass, run_backward, run_forward
from tests.support.inputs import Inputs

pytestmark = needs_the_kernels

# Odd sizes leave a remainder at every level: words, vectors, patches, panels, tiles and blocks of keys.
SHAPES = {
    "tiles": Case(head_dim=37, head_dim_v=83, len_q=91, len_k=203, heads=3, heads_k=1, causal=True, sink=True),
    "tall": Case(head_dim=8, batch=1, len_q=1100, len_k=70, heads=1, window=(500, 700)),
    "deep": Case(head_dim=152, head_dim_v=40, batch=1, len_q=20, len_k=300, heads=1),
    "widest": Case(head_dim=256, len_q=33, len_k=101, heads=1, dlse=True),
    "scores": Case(head_dim=24, len_q=45, len_k=150, heads_k=1, window=(41, 6), softcap=2.0, alibi="head", dropout=0.3),
    "ragged": Case(head_dim=1, len_q=(0, 70, 3, 1), len_k=(5, 31, 120, 0), used_k=(5, 30, 99, 0), margins=(1, 2)),
    "decode": Case(head_dim=72, len_q=1, len_k=301, heads=6, heads_k=2, window=(250, 0), softcap=3.0, alibi="head"),
    "one_row": Case(head_dim=48, head_dim_v=208, len_q=1, len_k=301, heads=2, heads_k=2, window=(250, 0), sink=True),
    "one_paged_row": Case(head_dim=64, len_q=(1, 1), len_k=(205, 3), heads=1, page_size=7),
    "squares": Case(head_dim=16, len_q=150, len_k=700, heads=1, mask="squares"),
    "biased": Case(
        head_dim=16, len_q=45, len_k=150, heads_k=1, mask="blocks", bias="own", mask_axes="qk", learned=True
    ),
    "biased_decode": Case(head_dim=16, len_q=1, len_k=301, bias="fp32", mask_layout="gaps"),
    "paged": Case(head_dim=16, len_q=(1, 40), len_k=(205, 111), causal=True, page_size=7, descales=True),
}
IN_EACH_DTYPE = [(name, case.but(dtype=dtype)) for name, case in SHAPES.items() for dtype in ("fp32", "bf16", "fp16")]
ONE_LONG_HEAD = Case(dtype="fp32", head_dim=32, len_q=330, len_k=400, heads=1, causal=True)
ONE_LONG_REQUEST = Case(dtype="fp32", head_dim=32, len_q=(1, 20, 1), len_k=(3000, 900, 2), heads_k=1, sink=True)


def test_the_variable_chooses_the_instruction_set(instruction_set):
    assert flash_attn.explain("cpu", head_dim=64).kernels[0].name == f"cpu_forward_{instruction_set}"


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_CPU_ISA", "sse9")
    q = torch.ones(1, 1, 1, 8)
    with pytest.raises((RuntimeError, ValueError), match=r"FLASH_ATTN_CPU_ISA is 'sse9'.*avx2"):
        flash_attn.flash_attn_func(q, q, q)


@pytest.mark.parametrize(("direction", "case"), each_pass(IN_EACH_DTYPE))
def test_each_instruction_set(instruction_set, direction, case):
    check(CPU, direction, case)


@pytest.mark.parametrize("head_dim", range(30, 256, 32))
def test_each_depth_of_the_bf16_forward(instruction_set, head_dim):
    """AMX has a loop for each number of 32 channels, and it runs on from one panel into the next."""
    check(CPU, "forward", Case("bf16", head_dim, batch=1, len_q=70, len_k=290, heads=1, causal=True))


def fp16_gradients_and_fp32s(inputs):
    out, lse = run_forward(CPU, inputs)
    tensors = (inputs.dout, inputs.q, inputs.k, inputs.v, out)
    results = []
    for dtype in (torch.float16, torch.float32):
        dout, *operands = (tensor.to(dtype) for tensor in tensors)
        gradients = [torch.empty_like(tensor) for tensor in operands[:3]]
        torch.ops.flash_attn._bwd_into(dout, None, *operands, lse, *gradients, **inputs.op_options("cpu"))
        results.append(gradients)
    return zip(*results, strict=True)


@pytest.mark.parametrize("sharpness", [1, 30])
def test_fp16_gradients_are_fp32s_rounded_once(instruction_set, sharpness):
    inputs = Inputs(Case("fp16", 72, batch=1, len_q=100, len_k=130, heads=1))
    inputs.q *= sharpness
    for half, single in fp16_gradients_and_fp32s(inputs):
        assert (half - single).norm() <= 1.01 * (single.half() - single).norm()


@pytest.mark.parametrize("bits", [-1, 0x7C00], ids=["nan", "infinity"])
def test_an_overflow_in_fp16_reaches_the_same_gradients_as_in_fp32(instruction_set, bits):
    inputs = Inputs(Case("fp16", 16, batch=1, len_q=20, len_k=20, heads=1))
    inputs.dout.view(torch.int16)[0, 3, 0, 5] = bits
    for half, single in fp16_gradients_and_fp32s(inputs):
        assert not half.isfinite().all()
        assert torch.equal(half.isfinite(), single.isfinite())


@pytest.mark.parametrize("growth", [0.02, 0.3, 4.0])
def test_a_maximum_that_grows_by_less_or_more_than_a_stale_one_allows(instruction_set, growth):
    def prepare(inputs):
        inputs.q[:, ::2, :, 0] = 4
        inputs.k[..., 0] = growth * torch.arange(400)[:, None]

    check(CPU, "forward", Case("bf16", 16, batch=1, len_q=70, len_k=400, heads=1), prepare)


@pytest.mark.parametrize("poisoned", ["lse", "dlse"])
def test_a_nan_with_every_bit_set_reaches_the_gradients(instruction_set, poisoned):
    inputs = Inputs(Case("bf16", 16, batch=1, len_q=20, len_k=20, heads=1, dlse=True))
    out, lse = run_forward(CPU, inputs)
    (lse if poisoned == "lse" else inputs.dlse).view(torch.int32)[0, 0, 3] = -1
    dq, dk, *_ = run_backward(CPU, inputs, out, lse)
    assert dq.isnan().all(-1).flatten().nonzero().tolist() == [[3]]
    assert dk.isnan().all()


def test_calls_alternate_with_torchs_own_bf16_products(instruction_set):
    """Both shape AMX's registers, on the same threads."""
    q = torch.randn(1, 200, 2, 40, generator=torch.Generator().manual_seed(0)).bfloat16()
    ours = flash_attn.flash_attn_func(q, q, q)
    theirs = torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3)
    assert torch.equal(flash_attn.flash_attn_func(q, q, q), ours)
    assert torch.equal(torch.nn.functional.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3), theirs)


@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float16, torch.bfloat16])
def test_every_stored_value_is_read_exactly(instruction_set, stored):
    """With a single key, the output is V."""
    integer = torch.int8 if stored.itemsize == 1 else torch.int16
    codes = torch.arange(torch.iinfo(integer).min, torch.iinfo(integer).max + 1).to(integer)
    v = codes.view(stored).view(-1, 1, 1, 256)
    q = torch.zeros(v.shape, dtype=torch.float16 if stored.itemsize == 1 else stored)
    out = flash_attn.flash_attn_with_kvcache(q, q.to(stored), v)
    torch.testing.assert_close(out, v.to(q.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("threads", [1, 3, 8])
@pytest.mark.parametrize(("direction", "case"), each_pass({"head": ONE_LONG_HEAD, "request": ONE_LONG_REQUEST}))
def test_work_divided_among_threads(set_threads, threads, direction, case):
    set_threads(threads)
    check(CPU, direction, case)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("case", [ONE_LONG_HEAD.but(window=(101, 0)), ONE_LONG_REQUEST], ids=["head", "request"])
def test_one_split_gives_the_same_bits_on_any_number_of_threads(instruction_set, set_threads, case, dtype):
    inputs = Inputs(case.but(dtype=dtype))
    set_threads(1)
    alone = run_forward(CPU, inputs, num_splits=1)
    set_threads(5)
    assert same_bits(run_forward(CPU, inputs, num_splits=1), alone)


def test_a_divided_backward_pass_repeats_its_bits(set_threads):
    set_threads(4)
    inputs = Inputs(ONE_LONG_HEAD)
    out, lse = run_forward(CPU, inputs)
    first = run_backward(CPU, inputs, out, lse)
    assert all(same_bits(run_backward(CPU, inputs, out, lse), first) for _ in range(5))
