"""Dropout, scores, the end of the softmax and the 16-bit conversions."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.case import DTYPES
from tests.support.philox import WORD, keep_mask, philox

words = st.integers(-(2**63), 2**63 - 1)


def test_philox_gives_the_published_answers():
    """The ten-round vectors of the generator's authors (Random123) anchor the tests' own implementation."""
    assert philox((0, 0, 0, 0), (0, 0), rounds=10) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert philox((WORD,) * 4, (WORD,) * 2, rounds=10) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


def core_mask(core, rng_state, dropout_p, sequence, head, len_q, len_k):
    kept = core.keep_mask(rng_state, round(dropout_p * 2**32), sequence, head, len_q, len_k)
    return torch.tensor(kept).view(len_q, len_k)


@given(st.tuples(words, words), st.floats(0, 0.99), st.integers(0, 2**20), st.integers(0, 2))
def test_dropout_mask(core, rng_state, dropout_p, sequence, head):
    expected = keep_mask(rng_state, dropout_p, sequence, 3, 21, 35)[head]
    assert torch.equal(core_mask(core, rng_state, dropout_p, sequence, head, 21, 35), expected)


@pytest.mark.parametrize("dropout_p", [0.003, 0.1, 0.5])
def test_dropout_draws_are_unbiased_and_uncorrelated(core, dropout_p):
    def standardised(rng_state=(1, 2), sequence=0, head=0):
        kept = core_mask(core, rng_state, dropout_p, sequence, head, 256, 256).double()
        return (kept - (1 - dropout_p)) / math.sqrt(dropout_p * (1 - dropout_p))

    draws = standardised()
    others = [draws.roll(shift, axis) for shift in (1, 2, 8, 9, 16) for axis in (0, 1)]
    others += [standardised(head=256), standardised(sequence=1), standardised((2, 2)), standardised((1, 3))]
    assert abs(draws.mean()) < 4 / 256
    assert max(abs((draws * other).mean()) for other in others) < 6 / 256


@given(
    st.floats(-2, 2),
    st.sampled_from([1, 0.5, -0.25]),
    st.sampled_from([0, 1, 50]),
    st.none() | st.floats(0, 1),
    st.floats(-99, 99),
    st.integers(-999, 999),
)
def test_variant(core, scale, descale, softcap, slope, product, distance):
    scaled = scale * descale * product
    squashed = math.tanh(scaled / softcap) if softcap else 0
    expected = (softcap * squashed if softcap else scaled) - (slope or 0) * abs(distance)
    score, derivative = core.score(scale, descale, softcap, slope, product, distance)
    assert score * math.log(2) == pytest.approx(expected, abs=3e-4)
    assert derivative == pytest.approx(1 - squashed**2, abs=1e-6)


def test_a_plain_kernel_gives_nan_for_a_negative_descale(core):
    assert core.plain_score(2, 0.25, 0, None, 3, 0)[0] * math.log(2) == pytest.approx(1.5)
    assert math.isnan(core.plain_score(2, -0.25, 0, None, 3, 0)[0])


@given(st.just(-math.inf) | st.floats(-200, 200), st.floats(-200, 200), st.floats(1, 1e6))
def test_end_of_a_row(core, sink, offset, total):
    keys = offset * math.log(2) + math.log(total)
    lse = max(keys, sink) + math.log1p(math.exp(-abs(keys - sink)))
    expected = math.exp(offset * math.log(2) - lse), lse
    out_scale, found_lse = core.finish_row(sink, offset, total)
    assert out_scale == pytest.approx(expected[0], rel=1e-4, abs=1e-30)
    assert found_lse == pytest.approx(expected[1], abs=1e-4)


def test_rows_without_keys(core):
    assert core.finish_row(-math.inf, -math.inf, 0) == (0, -math.inf)
    assert core.finish_row(1.5, -math.inf, 0) == (0, 1.5)
    assert core.weight(3, math.inf) == core.weight(3, -math.inf) == core.weight(-math.inf, -math.inf) == 0


def converted(function, source, dtype):
    target = torch.empty_like(source, dtype=dtype)
    function(source.data_ptr(), target.data_ptr(), source.numel())
    return target


def assert_same_numbers(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


@pytest.mark.parametrize("name", ["fp16", "bf16"])
def test_conversions_on_every_value_and_around_every_tie(core, name):
    dtype = DTYPES[name]
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same_numbers(converted(getattr(core, f"widen_{name}"), every, torch.float32), every.float())

    ties = every[:-1].float() / 2 + every[1:].float() / 2
    ties = torch.cat([ties, torch.tensor([65520.0, -65520.0, torch.finfo(torch.float32).max, 1e-45])])
    near = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    values = torch.cat([every.float(), *near])
    assert_same_numbers(converted(getattr(core, f"narrow_{name}"), values, dtype), values.to(dtype))
