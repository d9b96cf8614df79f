"""The ways in which attention libraries have broken for their users."""

import math

import pytest
import torch

from tests.support.case import Case
from tests.support.checks import GRADIENTS, PASSES, check, each_pass, run_backward, run_forward
from tests.support.compare import assert_identical, locate
from tests.support.inputs import Inputs

VARIANTS = {
    "fp16-d64": Case("fp16", 64),
    "bf16-d128": Case("bf16", 128),
    "bf16-d256": Case("bf16", 256),
    "fp16-d128-general": Case("fp16", 128, alibi="head"),
}
each_variant = pytest.mark.parametrize("base", VARIANTS.values(), ids=VARIANTS)
each_direction = pytest.mark.parametrize("direction", PASSES)


def run(backend, direction, inputs, forward=None, **overrides):
    """{name: result} of one pass. The backward starts from `forward`, by default the oracle's."""
    backend.require_case(inputs.case, direction == "backward")
    if direction == "forward":
        return dict(zip(("out", "lse"), run_forward(backend, inputs, **overrides), strict=True))
    forward = forward or inputs.expected(backward=False)[0]
    return dict(zip(GRADIENTS, run_backward(backend, inputs, forward.out, forward.lse, **overrides), strict=False))


def assert_finite(results):
    for name, values in results.items():
        assert values.isfinite().all(), f"{name}: {locate(~values.isfinite(), values, torch.zeros_like(values))}"


@pytest.mark.gpu
def test_backward_workspace_of_many_short_sequences(backend):
    check(backend, "backward", Case(batch=8300, len_q=1, len_k=1, heads=16))


@pytest.mark.native
@pytest.mark.parametrize("axis", ["batch", "row", "head"])
@each_direction
def test_strides_past_32_bits(backend, direction, axis):
    case = Case(head_dim=64, batch=2, len_q=9, len_k=9, deterministic=True)
    inputs = Inputs(case)
    forward = inputs.expected(backward=False)[0]
    expected = run(backend, direction, inputs, forward)

    # All tensors interleave in one buffer of 4 GiB, of which only the pages that they touch become real on a CPU.
    strides = {"batch": 9 * 2 * 512, "row": 2 * 512, "head": 512}
    strides[axis] += 2**31 // (8 if axis == "row" else 1)
    buffer = torch.empty(2**31 + 2**15, dtype=case.torch_dtype, device=backend.device)
    q, k, v, out, dout, *gradients = (
        buffer.as_strided(inputs.q.shape, (*strides.values(), 1), 64 * slot) for slot in range(8)
    )
    for target, values in zip((q, k, v, dout), (inputs.q, inputs.k, inputs.v, inputs.dout), strict=True):
        target.copy_(values)
    if direction == "forward":
        results = out, torch.ops.flash_attn._fwd_into(q, k, v, out)
    else:
        lse, results = forward.lse.to(backend.device, torch.float32).contiguous(), gradients
        torch.ops.flash_attn._bwd_into(dout, None, q, k, v, out.copy_(forward.out), lse, *results, deterministic=True)
    for name, actual in zip(expected, results, strict=True):
        assert_identical(name, actual, expected[name])


@pytest.mark.native
@pytest.mark.parametrize("many", ["batch", "ragged", "heads"])
@each_direction
def test_more_work_than_one_grid_axis_holds(backend, direction, many):
    """A few checked problems, repeated to 80,000 sequences or 65,536 heads, must repeat their results."""
    if backend.reference:
        pytest.skip("the reference has no grid, and takes minutes over so many sequences")
    length = 16 if backend.is_gpu else 3
    case = Case(head_dim=8, len_q=length, len_k=length, batch=5, heads=1)
    case = case.but(batch=1, heads=4) if many == "heads" else case
    few = check(backend, direction, case)[: 1 if direction == "forward" else 3]
    inputs = Inputs(case)
    forward = inputs.expected(backward=False)[0]

    def repeated(x):
        x = x.to(backend.device).repeat(*((1, 1, 16384, 1) if many == "heads" else (16000, 1, 1, 1)))
        return x.flatten(0, 1) if many == "ragged" else x

    options = {}
    if many == "ragged":
        bounds = torch.arange(80001, dtype=torch.int32, device=backend.device) * length
        options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "max_seqlen_q": length, "max_seqlen_k": length}
    q, k, v, dout, out = map(repeated, (inputs.q, inputs.k, inputs.v, inputs.dout, forward.out.bfloat16()))
    results = [torch.full_like(q, torch.nan) for _ in few]
    if direction == "forward":
        torch.ops.flash_attn._fwd_into(q, k, v, *results, **options)
    else:
        lse = repeated(forward.lse.float().transpose(1, 2)[..., None])[..., 0].transpose(-1, -2).contiguous()
        torch.ops.flash_attn._bwd_into(dout, None, q, k, v, out, lse, *results, **options)
    for actual, expected in zip(results, few, strict=True):
        # Another kernel may serve the larger call, so a result may differ by a rounding.
        torch.testing.assert_close(actual, repeated(expected), rtol=2**-6, atol=2**-6)


EMPTY = {
    "sequences": Case(head_dim=64, len_q=(0, 0, 1023), len_k=(0, 1, 2045), heads=1),
    "batch": Case(batch=0),
    "keys": Case(len_k=0),
    "keys_with_sink": Case(len_k=0, sink=True),
    "queries": Case(len_q=0),
    "ragged_batch": Case(len_q=(), len_k=()),
    "ragged_batch_with_margin": Case(len_q=(), len_k=(), margins=(0, 7)),
    "ragged_keys": Case(len_q=(3, 140), len_k=(0, 0)),
    "ragged_queries": Case(len_q=(0, 0), len_k=(3, 140)),
}


@pytest.mark.parametrize(("direction", "case"), each_pass(EMPTY))
def test_empty(backend, direction, case):
    check(backend, direction, case)


@pytest.mark.small
@each_variant
@each_direction
@pytest.mark.parametrize("garbage", [torch.nan, torch.inf])
def test_garbage_past_the_length_changes_no_bit(backend, direction, base, garbage):
    inputs = Inputs(base.but(len_q=(40, 3), len_k=(70, 150), used_k=(1, 13), margins=(0, 9), heads=1))
    results = []
    for filler in (0.0, garbage):
        inputs.k[~inputs.live_k] = inputs.v[~inputs.live_k] = filler
        results.append(run(backend, direction, inputs))
    for name, clean in results[0].items():
        assert_identical(name, results[1][name], clean)


@each_variant
@each_direction
def test_nan_stays_in_its_own_sequence(backend, direction, base):
    inputs = Inputs(base.but(len_q=(40, 30, 20), len_k=(50, 30, 20), heads=1))
    clean = run(backend, direction, inputs)
    for tensor in (inputs.q, inputs.dout):
        tensor[40:70] = torch.nan
    for tensor in (inputs.k, inputs.v):
        tensor[50:80] = torch.nan
    results = run(backend, direction, inputs)
    for name in results.keys() - {"lse"}:
        begin, end = (50, 80) if name in ("dk", "dv") else (40, 70)
        assert results[name][begin:end].isnan().all(), name
        results[name][begin:end] = clean[name][begin:end]
        assert_identical(name, results[name], clean[name])


@each_variant
@pytest.mark.parametrize("poisoned", ["q", "k", "v"])
def test_forward_propagates_a_live_nan(backend, base, poisoned):
    inputs = Inputs(base.but(len_q=70, len_k=200, heads=1))
    getattr(inputs, poisoned)[0, 33, 0, 5] = torch.nan
    out = run(backend, "forward", inputs)["out"].cpu()
    expected = inputs.expected(backward=False)[0].out
    assert_identical("NaN pattern", out.isnan(), expected.isnan())


@each_variant
@pytest.mark.parametrize(("query", "key"), [(32.0, -32.0), (1024.0, 1024.0), (-32768.0, 32768.0)])
@pytest.mark.parametrize("length", [2, 150])
def test_forward_of_equal_extreme_logits_is_the_mean(backend, base, query, key, length):
    inputs = Inputs(base.but(len_q=length, len_k=length, heads=1))
    inputs.q.fill_(query), inputs.k.fill_(key)
    if base.alibi:
        inputs.slopes.zero_()
    results = run(backend, "forward", inputs)
    assert_finite(results)
    mean = inputs.v.float().mean(1, keepdim=True).expand_as(inputs.v)
    torch.testing.assert_close(results["out"].float().cpu(), mean, rtol=2**-7, atol=2**-9)


@pytest.mark.parametrize("len_q", [2, 150])
@pytest.mark.parametrize("which", range(3), ids=list("qkv"))
def test_a_descale_of_zero_stands_for_a_tensor_of_zeros(backend, which, len_q):
    """A descale is usually taken from the tensor's largest magnitude."""

    def clear(inputs):
        inputs.descales[which, :, 0] = 0

    check(backend, "forward", Case(len_q=len_q, len_k=170, causal=True, descales=True), clear)


@pytest.mark.parametrize("len_q", [1, 40])
def test_forward_keeps_weights_that_are_subnormal_in_fp16(backend, len_q):
    """The first key outweighs each other one by e^11, and holds the only value of zero."""
    inputs = Inputs(Case("fp16", 64, len_q=len_q, len_k=1024, heads=1))
    inputs.q.fill_(1.0), inputs.k.fill_(-11 / 8), inputs.v.fill_(1.0)
    inputs.k[:, 0], inputs.v[:, 0] = 0.0, 0.0
    out = run(backend, "forward", inputs)["out"].float().cpu()
    rest = 1023 * math.exp(-11)
    torch.testing.assert_close(out, torch.full_like(out, rest / (1 + rest)), rtol=2**-7, atol=0)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("length", [2, 150])
def test_backward_of_equal_extreme_logits(backend, dtype, length):
    inputs = Inputs(Case(dtype, 64, len_q=length, len_k=length, heads=1))
    inputs.q.fill_(32), inputs.k.fill_(-32)
    results = run(backend, "backward", inputs)
    assert_finite(results)
    mean = inputs.dout.float().mean(1, keepdim=True).expand_as(inputs.v)
    torch.testing.assert_close(results["dv"].float().cpu(), mean, rtol=2**-6, atol=2**-8)


@each_direction
@pytest.mark.parametrize("general", [False, True], ids=["bf16-d128-plain", "bf16-d128-general"])
@pytest.mark.parametrize("gain", [30.0, 1e4, 1e12])
def test_huge_logits_stay_finite(backend, direction, general, gain):
    case = Case(len_q=70, len_k=141, heads=1, causal=True, gain=gain, alibi="head" * general)
    assert_finite(run(backend, direction, Inputs(case)))


@each_variant
@each_direction
@pytest.mark.parametrize("trend", [1.0, -1.0])
def test_maximum_that_moves_with_every_tile(backend, direction, base, trend):
    """Scores climb or fall by 40 along the keys, which exercises every rescaling of the running sums."""

    def tilt(inputs):
        inputs.q[..., 0] = trend * base.head_dim**0.5 * torch.linspace(0.1, 1, 40)[:, None]
        inputs.k[..., 0] = torch.linspace(-20, 20, 600)[:, None]

    check(backend, direction, base.but(len_q=40, len_k=600, heads=1), tilt)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("gain", [0.0, 1.0], ids=["equal_weights", "random_weights"])
def test_forward_rounds_without_bias(backend, dtype, gain):
    """Truncating the weights or the output would shift the mean by a quarter to a half of a unit in the last place."""
    inputs = Inputs(Case(dtype, 64, len_q=96, len_k=96, heads=4, causal=True, gain=gain))
    inputs.v.uniform_(1, 2, generator=torch.Generator().manual_seed(0))
    error = run(backend, "forward", inputs)["out"].cpu() - inputs.expected(backward=False)[0].out
    assert abs(error.mean()) < 0.05 * torch.finfo(inputs.v.dtype).eps


ONE_TOKEN = {
    "plain": {},
    "causal": {"causal": True},
    "window": {"window": (10, 0)},
    "softcap": {"softcap": 1.0},
    "alibi": {"alibi": "batch"},
    "dropout": {"dropout": 0.3},
    "sink": {"sink": True},
    "ragged": {"len_q": (1, 1), "len_k": (64, 23)},
}
ONE_TOKEN_CASES = [
    (name, Case(dtype, size, len_q=1, len_k=64, batch=2, heads=8, heads_k=2).but(**changes))
    for dtype, size in (("fp16", 64), ("bf16", 128), ("fp16", 256))
    for name, changes in ONE_TOKEN.items()
]


@pytest.mark.parametrize(("direction", "case"), each_pass(ONE_TOKEN_CASES))
def test_one_token_queries(backend, direction, case):
    check(backend, direction, case)


@each_variant
def test_backward_accepts_either_infinity_for_rows_without_keys(backend, base):
    inputs = Inputs(base.but(len_q=90, len_k=30, causal=True, heads=1))
    forward = inputs.expected(backward=False)[0]
    expected = run(backend, "backward", inputs, forward)
    forward.lse = forward.lse.nan_to_num(neginf=torch.inf)
    for name, actual in run(backend, "backward", inputs, forward).items():
        assert_identical(name, actual, expected[name])


@each_direction
@pytest.mark.parametrize("causal", [False, True])
def test_repeated_calls_give_identical_bits(backend, direction, causal):
    case = Case(batch=2, len_q=2048, len_k=2048, heads=16, heads_k=2, causal=causal, deterministic=True)
    case, runs = (case, 30) if backend.is_gpu else (case.but(batch=1, len_q=200, len_k=400, heads=2, heads_k=1), 2)
    inputs = Inputs(case, backend.device)
    forward = inputs.expected(backward=False)[0]
    first = run(backend, direction, inputs, forward)
    for _ in range(runs - 1):
        for name, again in run(backend, direction, inputs, forward).items():
            assert_identical(name, again, first[name])


@pytest.mark.parametrize("length", [1, 150])
def test_forward_bits_do_not_depend_on_the_batch(backend, length):
    others = 63 if backend.is_gpu else 5
    crowd = Inputs(Case(len_q=(length, *[2] * others), len_k=(700, *[9] * others), heads_k=1, causal=True))
    alone = Inputs(crowd.case.but(len_q=(length,), len_k=(700,)))
    alone.q, alone.k, alone.v = crowd.q[:length], crowd.k[:700], crowd.v[:700]
    results = [run(backend, "forward", inputs, num_splits=1) for inputs in (crowd, alone)]
    assert_identical("out", results[0]["out"][:length], results[1]["out"])
    assert_identical("lse", results[0]["lse"][:, :length], results[1]["lse"], ("head", "row"))


MALFORMED = {
    "decreasing": [0, 150, 20, 200],
    "negative": [0, -70, 90, 200],
    "past_the_end": [0, 90, 5000, 90000],
    "extremes": [2**31 - 1, -(2**31), 2**31 - 1, -(2**31)],
    "overlapping": [0, 200, 0, 200],
}


@pytest.mark.small
@pytest.mark.parametrize("bounds", MALFORMED.values(), ids=MALFORMED)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("direction", ["forward", "backward", "backward_deterministic"])
def test_malformed_boundaries_stay_inside_the_tensors(backend, direction, name, bounds, monkeypatch):
    """The call must end, and `run` fails if it writes outside a result. With FLASH_ATTN_CHECK it is refused."""
    direction, _, deterministic = direction.partition("_")
    case = Case(head_dim=64, len_q=(60, 70, 70), len_k=(60, 70, 70), heads=1, deterministic=bool(deterministic))
    inputs, malformed = Inputs(case), {name: torch.tensor(bounds, dtype=torch.int32, device=backend.device)}
    if not backend.reference:
        run(backend, direction, inputs, **malformed)
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    with pytest.raises((RuntimeError, ValueError), match=name):
        run(backend, direction, inputs, **malformed)


@each_direction
@pytest.mark.parametrize(("used", "bounded"), [((-5, 2**31 - 1), (0, 70)), ((61, 3), (60, 3))])
def test_seqused_out_of_range_is_bounded_or_named(backend, direction, used, bounded, monkeypatch):
    inputs = Inputs(Case(head_dim=64, len_q=(20, 30), len_k=(60, 70), used_k=bounded, heads=1))
    expected = run(backend, direction, inputs)
    seqused_k = torch.tensor(used, dtype=torch.int32, device=backend.device)
    for name, actual in run(backend, direction, inputs, seqused_k=seqused_k).items():
        assert_identical(name, actual, expected[name])
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    with pytest.raises((RuntimeError, ValueError), match="seqused_k"):
        run(backend, direction, inputs, seqused_k=seqused_k)


@each_direction
def test_check_passes_good_boundaries_and_names_a_low_max_seqlen(backend, direction, monkeypatch):
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    case = Case(head_dim=64, len_q=(20, 0, 30), len_k=(60, 7, 70), margins=(0, 4))
    check(backend, direction, case.but(used_k=(60, 0, 1)))
    for name in ("max_seqlen_q", "max_seqlen_k"):
        with pytest.raises((RuntimeError, ValueError), match=name):
            run(backend, direction, Inputs(case), **{name: 25})
