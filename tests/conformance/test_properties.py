"""Random shapes, layouts and flags. A failure prints its Case, which `check` replays."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.case import Case
from tests.support.checks import PASSES, check
from tests.support.masks import MASK_LAYOUTS
from tests.support.memory import LAYOUTS

lengths = st.integers(0, 140) | st.sampled_from([31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 257])
bounds = st.just(-1) | st.integers(0, 150)


@st.composite
def cases(draw, dtype, bucket, dense=False):
    sequences, heads_k = draw(st.integers(1, 3)), draw(st.integers(1, 2))
    ragged = not dense and draw(st.booleans())
    len_q, len_k = (draw(st.tuples(*[lengths] * sequences) if ragged else lengths) for _ in "qk")
    head_dim = draw(st.integers(bucket // 2 + 1, bucket))
    case = Case(
        dtype=dtype,
        head_dim=head_dim,
        head_dim_v=draw(st.just(0) | st.integers(8, bucket)),
        len_q=len_q,
        len_k=len_k,
        batch=min(sequences, 2),
        heads=heads_k * draw(st.integers(1, 3)),
        heads_k=heads_k,
        causal=draw(st.booleans()),
        window=(draw(bounds), draw(bounds)),
        chunk=draw(st.just(0) | st.integers(1, 150)),
        sink=draw(st.booleans()),
        deterministic=draw(st.booleans()),
        dlse=draw(st.booleans()),
        margins=(draw(st.integers(0, 3)), draw(st.integers(0, 70))) if ragged else (0, 0),
        layouts=tuple(draw(st.lists(st.sampled_from(LAYOUTS), min_size=1, max_size=4))),
    )
    if draw(st.booleans()):
        case = case.but(used_q=tuple(draw(st.integers(0, length)) for length in case.lengths_q))
    if draw(st.booleans()):
        case = case.but(used_k=tuple(draw(st.integers(0, length)) for length in case.lengths_k))
    if draw(st.booleans()):
        case = case.but(
            softcap=draw(st.sampled_from([0.0, 1.5, 30.0])),
            alibi=draw(st.sampled_from(["", "head", "batch"])),
            dropout=draw(st.sampled_from([0.0, 0.3])),
        )
    return case


@st.composite
def masked_cases(draw, dtype, bucket):
    kinds = [("random", ""), ("squares", ""), ("blocks", ""), ("", "own"), ("", "fp32"), ("blocks", "own")]
    mask, bias = draw(st.sampled_from(kinds))
    case = draw(cases(dtype, bucket, dense=True).filter(lambda case: case.len_q and case.len_k))
    # A bias that is the same for all of a row's keys has no gradient but rounding errors.
    axes = draw(st.sampled_from(["bhqk", "qk", "hqk", "bqk", "bk", "hk", *([] if bias else ["bq"])]))
    layout = draw(st.sampled_from(MASK_LAYOUTS))
    learned = bool(bias or case.alibi) and layout != "expanded" and draw(st.booleans())
    block = draw(st.sampled_from([(64, 64), (128, 128), (128, 64)]))
    return case.but(mask=mask, bias=bias, mask_axes=axes, mask_layout=layout, mask_block=block, learned=learned)


@pytest.mark.parametrize(("dtype", "bucket"), [("fp16", 64), ("bf16", 128), ("bf16", 256)], ids="{}".format)
@pytest.mark.parametrize("direction", PASSES)
@pytest.mark.parametrize("strategy", [cases, masked_cases], ids=["plain", "masked"])
def test_random_cases(backend, strategy, direction, dtype, bucket):
    # Without shrinking: on a GPU or under the emulator it would take minutes.
    @settings(max_examples=8 if backend.emulated else 25, phases=[Phase.generate])
    @given(strategy(dtype, bucket))
    def holds(case):
        check(backend, direction, case)

    holds()
