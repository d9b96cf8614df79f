"""Values that defeat a quantizer: zeros, NaN, large means, and magnitudes far apart."""

import pytest
import torch

from tests.conformance.test_hard_cases import MALFORMED, assert_finite
from tests.low_precision.lattice import BLOCK, Lattice, check_exact, exactness_fault
from tests.low_precision.schemes import (
    LIMITS,
    SCHEMES,
    check_noisy,
    each_scheme,
    in_16_bits,
    run_passes,
    slow_if_emulated,
)
from tests.support.case import Case
from tests.support.checks import run_forward
from tests.support.compare import assert_identical, report
from tests.support.inputs import RNG_STATE, Inputs
from tests.support.philox import keep_mask

ONE_HEAD = Case(len_q=150, len_k=150, heads=1)
FP8 = ONE_HEAD.but(quantization="fp8")
each_kernel = pytest.mark.parametrize(
    ("direction", "scheme"), [*(("forward", scheme) for scheme in SCHEMES), ("backward", "fp8")]
)


@each_kernel
@pytest.mark.parametrize("names", ["q", "k", "v dout", "q k v dout"])
def test_zero_tensors(backend, direction, scheme, names):
    def clear(inputs):
        for name in names.split():
            getattr(inputs, name).zero_()

    check_exact(backend, direction, ONE_HEAD.but(len_q=70, len_k=70, quantization=scheme), clear)


@each_kernel
@pytest.mark.parametrize("block", [0, 1])
def test_zero_blocks(backend, direction, scheme, block):
    """Rows of q and k that equal their mean are zeros once it is taken away."""

    def clear(inputs):
        rows = slice(block * BLOCK, (block + 1) * BLOCK)
        for x in (inputs.q, inputs.k):
            x[:, rows] = x.double().mean(1, keepdim=True)
        inputs.v[:, rows] = inputs.dout[:, rows] = 0

    check_exact(backend, direction, ONE_HEAD.but(quantization=scheme), clear)


@each_scheme
def test_powers_of_two_change_only_exponents(backend, scheme):
    """Each head has its own magnitudes. A block of zeros in dout, as under a masked loss, must not set the range."""
    inputs = Inputs(Case(len_q=140, len_k=140, causal=True, quantization=scheme))
    inputs.dout[:, BLOCK : 2 * BLOCK] = 0
    plain = run_passes(backend, inputs)
    q, v, dout = (2.0 ** torch.tensor(exponents)[:, None] for exponents in ((14, -9), (-20, 25), (-60, 60)))
    for x, factor in ((inputs.q, q), (inputs.k, 1 / q), (inputs.v, v), (inputs.dout, dout)):
        x *= factor
    factors = {"out": v, "lse": 1, "dq": dout * v / q, "dk": dout * v * q, "dv": dout}
    for name, actual in run_passes(backend, inputs).items():
        assert_identical(name, actual.cpu() / factors[name], plain[name].float())


@each_scheme
def test_v_near_the_largest_float_does_not_overflow(backend, scheme):
    inputs = Inputs(ONE_HEAD.but(quantization=scheme))
    plain = run_passes(backend, inputs, backward=False)["out"]
    inputs.v *= 2.0**120
    assert_identical("out", run_passes(backend, inputs, backward=False)["out"] / 2.0**120, plain)


@each_scheme
def test_each_channel_of_v_has_its_own_range(backend, scheme):
    inputs = Inputs(ONE_HEAD.but(quantization=scheme))
    plain = run_passes(backend, inputs, backward=False)["out"]
    factors = 2.0 ** (torch.arange(128) * 7 % 61 - 30)
    inputs.v *= factors
    assert_identical("out", run_passes(backend, inputs, backward=False)["out"].cpu() / factors, plain.float())


@each_scheme
def test_a_huge_block_costs_the_others_no_precision(backend, scheme):
    inputs = Lattice(ONE_HEAD.but(causal=True, quantization=scheme))
    for x in (inputs.q, inputs.k):
        x -= x.double().mean(1, keepdim=True)
        x[:, 2 * BLOCK :] *= 2**16
    out, exact = run_passes(backend, inputs, backward=False)["out"], inputs.evaluate(None, backward=False).out
    report(exactness_fault("out", out[:, : 2 * BLOCK], exact[:, : 2 * BLOCK]))


@pytest.mark.parametrize("step", [-7, 2, 7])
def test_dout_that_changes_size_with_every_block(backend, step):
    """The range of P and dS has to follow it, and the sums so far with it."""

    def tilt(inputs):
        inputs.dout *= 2.0 ** (step * (torch.arange(330) // BLOCK - 2.0))[:, None, None]

    check_exact(backend, "backward", FP8.but(len_q=330, len_k=100), tilt)


@pytest.mark.parametrize(("len_q", "len_k"), [(2200, 20), (20, 2200)])
def test_no_part_of_a_long_sum_is_lost(backend, len_q, len_k):
    """The largest terms come first or last, by the back end, and many small ones must count beside them."""

    def tilt(inputs):
        inputs.dout[:, : 2 * BLOCK] *= 32

    check_exact(backend, "backward", FP8.but(len_q=len_q, len_k=len_k), tilt)


@each_kernel
@pytest.mark.parametrize("trend", [1, -1])
def test_maximum_that_moves_with_every_block(backend, direction, scheme, trend):
    def tilt(inputs):
        inputs.k -= inputs.k.double().mean(1, keepdim=True)
        sizes = 2.0 ** (torch.arange(6 * BLOCK) // BLOCK // 2)
        inputs.k *= (sizes if trend > 0 else sizes.flip(0))[:, None, None]

    check_exact(backend, direction, ONE_HEAD.but(len_q=40, len_k=6 * BLOCK, quantization=scheme), tilt)


def add_mean(name, size):
    def prepare(inputs):
        x = getattr(inputs, name)
        x += size * torch.randn(x.shape[-2:], generator=torch.Generator().manual_seed(2))

    return prepare


@each_kernel
def test_a_large_mean_on_k_costs_nothing(backend, direction, scheme):
    check_noisy(backend, direction, Case(quantization=scheme), add_mean("k", 20))


@each_scheme
def test_a_sink_competes_with_the_uncentered_scores(backend, scheme):
    check_noisy(backend, "forward", Case(sink=True, quantization=scheme), add_mean("k", 6))


def test_a_large_mean_on_q_costs_mxfp4_nothing(backend):
    check_noisy(backend, "forward", Case(heads=4, heads_k=2, quantization="sage_mxfp4"), add_mean("q", 4))


@each_scheme
def test_single_weights_and_the_dropout_mask(backend, scheme):
    """With identity matrices for v and dout, out holds the forward pass's weights and dv the backward's."""
    case = Case(len_q=128, len_k=128, batch=2, heads=1, dropout=0.3, quantization=scheme)
    inputs = Inputs(case)
    inputs.v[:] = inputs.dout[:] = torch.eye(128)[:, None]
    results, exact = run_passes(backend, inputs), inputs.evaluate(None, backward=False).out[:, :, 0]
    keep = torch.cat([keep_mask(RNG_STATE, case.dropout, sequence, 1, 128, 128) for sequence in range(2)])
    for name in results.keys() & {"out", "dv"}:
        weights = results[name][:, :, 0].cpu()
        weights = weights.mT if name == "dv" else weights
        assert_identical(f"the mask in {name}", weights != 0, keep)
        assert (weights / exact)[keep].log().abs().max() < 5 * LIMITS[scheme]["normal"], name


@each_scheme
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("poisoned", ["q", "k", "v", "dout"])
def test_a_live_nan_reaches_its_own_sequence_alone(backend, scheme, poisoned, poison):
    inputs = Inputs(ONE_HEAD.but(len_q=(20, 70, 20), len_k=(20, 70, 20), quantization=scheme))
    if poison == torch.inf and in_16_bits(backend, inputs.case):
        pytest.skip("only a quantizer turns an infinity into NaN")
    clean = run_passes(backend, inputs)
    getattr(inputs, poisoned)[53, 0, 5] = torch.nan
    exact = inputs.evaluate(None, backward=True)
    getattr(inputs, poisoned)[53, 0, 5] = poison
    results = run_passes(backend, inputs)
    for name in results.keys() - {"lse"}:
        actual, wanted = results[name].cpu(), getattr(exact, name).isnan()
        assert_identical(f"NaN in {name}", actual.isnan() & wanted, wanted)
        actual[20:90] = clean[name][20:90]
        assert_identical(name, actual, clean[name])


@pytest.mark.small
@each_scheme
def test_keys_that_no_query_sees_change_no_bit(backend, scheme):
    case = Case(len_q=(40, 3), len_k=(200, 150), used_k=(190, 13), margins=(0, 9), window=(20, 0), heads=1)
    inputs = Inputs(case.but(quantization=scheme))
    unseen = ~inputs.live_k
    # In 16 bits, the keys before a window may share a tile with those in it.
    unseen[: 190 - 40 - 20] |= not in_16_bits(backend, inputs.case)
    results = []
    for filler in (0.0, torch.nan, 3e38):
        inputs.k[unseen] = inputs.v[unseen] = filler
        results.append(run_passes(backend, inputs))
    for name, clean in results[0].items():
        for other in results[1:]:
            assert_identical(name, other[name], clean)


@each_scheme
def test_bits_do_not_depend_on_the_batch(backend, scheme):
    crowd = Inputs(Case(len_q=(3, 0, 150), len_k=(140, 9, 200), heads_k=1, causal=True, quantization=scheme))
    alone = Inputs(crowd.case.but(len_q=(150,), len_k=(200,)))
    alone.q, alone.dout, alone.k, alone.v = crowd.q[3:], crowd.dout[3:], crowd.k[149:], crowd.v[149:]
    together = run_passes(backend, crowd)
    for name, actual in run_passes(backend, alone).items():
        assert_identical(name, actual, together[name][:, 3:] if name == "lse" else together[name][-len(actual) :])


@pytest.mark.parametrize("causal", [False, True])
def test_key_tiles_add_to_dq_in_order(backend, causal):
    """With so many heads, Hopper also staggers them."""
    if backend.arch != "sm90":
        pytest.skip("only sm90 sums dq in memory")
    len_q, len_k, heads = (2600, 1300, 29) if backend.is_gpu else (800, 390, 5)
    case = FP8.but(len_q=len_q, len_k=len_k, heads=heads, causal=causal)
    check_exact(backend, "backward", case)
    if backend.is_gpu:
        inputs = Inputs(case, backend.device)
        first = run_passes(backend, inputs)["dq"]
        for _ in range(18):
            assert_identical("dq", run_passes(backend, inputs)["dq"], first)


@each_scheme
@pytest.mark.parametrize(("query", "key"), [(32.0, -32.0), (-32768.0, 32768.0)])
def test_equal_extreme_logits_give_the_mean(backend, scheme, query, key):
    def fill(inputs):
        inputs.q.fill_(query), inputs.k.fill_(key)

    check_exact(backend, "forward", ONE_HEAD.but(len_q=40, quantization=scheme), fill)


each_variant = pytest.mark.parametrize("alibi", ["", "head"], ids=["plain", "general"])


@each_variant
@pytest.mark.parametrize(("query", "key"), [(30000.0, 29000.0), (1e9, 3e8)])
def test_gradients_stay_finite_where_the_lse_and_the_shift_cancel(backend, alibi, query, key):
    inputs = Inputs(FP8.but(len_q=70, len_k=141, alibi=alibi))
    inputs.q.fill_(query), inputs.k.fill_(key)
    assert_finite(run_passes(backend, inputs))


@each_scheme
@each_variant
@pytest.mark.parametrize("gain", [30.0, 1e4, 1e12])
def test_huge_logits_stay_finite(backend, scheme, alibi, gain):
    case = Case(len_q=70, len_k=141, heads=1, causal=True, gain=gain, alibi=alibi, quantization=scheme)
    assert_finite(run_passes(backend, Inputs(case)))


@slow_if_emulated
@pytest.mark.parametrize(("len_q", "len_k"), [(32, 20000), (20000, 32)])
def test_gradients_of_long_rows_and_columns(backend, len_q, len_k):
    """Probabilities near 1 / 20,000 lie far below E4M3's range."""
    check_noisy(backend, "backward", FP8.but(len_q=len_q, len_k=len_k, gain=0.5))


@pytest.mark.small
@pytest.mark.parametrize("bounds", MALFORMED.values(), ids=MALFORMED)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_malformed_boundaries_stay_inside_the_tensors(backend, name, bounds, monkeypatch):
    """The calls must end, and they fail if they write outside a result. With FLASH_ATTN_CHECK they are refused."""
    inputs = Inputs(FP8.but(len_q=(60, 70, 70), len_k=(60, 70, 70)))
    malformed = {name: torch.tensor(bounds, dtype=torch.int32, device=backend.device)}
    run_passes(backend, inputs, **malformed)
    monkeypatch.setenv("FLASH_ATTN_CHECK", "1")
    with pytest.raises(RuntimeError, match=name):
        run_forward(backend, inputs, **malformed)
