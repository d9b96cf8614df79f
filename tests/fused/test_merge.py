import pytest
import torch

from flash_attn import merge_attention
from tests.fused.common import DTYPES, assert_both_passes_match, laid_out, normal


def ours(*parts):
    return merge_attention(parts[: len(parts) // 2], parts[len(parts) // 2 :])


def truth(*parts):
    outs, lses = torch.stack(parts[: len(parts) // 2]), torch.stack(parts[len(parts) // 2 :])
    return (outs * lses.softmax(0).mT[..., None]).sum(0), lses.logsumexp(0)


def problem(backend, shape, dtypes):
    lse_shape = (*shape[:-3], shape[-2], shape[-3])
    outs = [normal(backend, *shape, dtype=dtype) for dtype in dtypes]
    return outs, [normal(backend, *lse_shape, dtype=torch.float32) * 3 for _ in dtypes]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(2, 9, 3, 64), (17, 2, 128), (2, 5, 3, 59), (3, 2, 600), (70, 3, 1), (0, 2, 8)], ids=str
)
def test_both_passes(backend, shape, dtype):
    outs, lses = problem(backend, shape, [dtype] * 2)
    assert_both_passes_match(ours, truth, [*outs, *lses])


@pytest.mark.parametrize("parts", [1, 3, 16, 35])
def test_any_number_of_parts_of_any_dtypes(backend, parts):
    outs, lses = problem(backend, (2, 3, 2, 24), [DTYPES[(2 + part) % 3] for part in range(parts)])
    out, *_ = assert_both_passes_match(ours, truth, [*outs, *lses])
    assert out.dtype == torch.float32


@pytest.mark.parametrize("layout", ["padded", "skewed", "offset", "transposed"])
def test_any_layout(backend, layout):
    (first, second), lses = problem(backend, (2, 5, 3, 40), DTYPES[:1] * 2)
    heads_first = second.transpose(1, 2).contiguous().transpose(1, 2)
    assert_both_passes_match(ours, truth, [laid_out(first, layout), heads_first, laid_out(lses[0], layout), lses[1]])


def test_large_scores(backend):
    outs, lses = problem(backend, (4, 2, 16), DTYPES[2:] * 2)
    assert_both_passes_match(ours, truth, [*outs, *[lse + 1e6 for lse in lses]])


def test_parts_and_rows_without_keys(backend):
    (out, garbage), (lse, infinite) = problem(backend, (5, 2, 8), DTYPES[:1] * 2)
    lse[:, 0] = -torch.inf
    garbage.fill_(torch.nan), infinite.fill_(torch.inf)
    parts = [x.clone().requires_grad_() for x in (garbage, out, garbage, infinite, lse, -infinite)]
    merged, merged_lse = ours(*parts)
    torch.testing.assert_close((merged[1:], merged_lse), (out[1:], lse), rtol=0, atol=0)
    gradients = torch.autograd.grad((merged, merged_lse), parts, (out, lse.nan_to_num(neginf=1)))
    assert not merged[0].any() and not any(gradients[absent].any() for absent in (0, 2, 3, 5))
    torch.testing.assert_close((gradients[1], gradients[4]), (merged, lse.nan_to_num(neginf=0)))


def test_bad_input_is_named(backend):
    (out, _), (lse, _) = problem(backend, (5, 2, 8), DTYPES[:2])
    for outs, lses, message in [
        ([], [], "the same length, at least 1"),
        ([out], [lse, lse], "the same length"),
        ([out[0]], [lse], r"outs\[0\] has shape \(2, 8\)"),
        ([out, out[1:]], [lse, lse], r"outs\[1\] has shape \(4, 2, 8\)"),
        ([out, out.int()], [lse, lse], r"outs\[1\] has dtype int32"),
        ([out], [lse.T], r"lses\[0\] has shape \(5, 2\); it must be \(2, 5\)"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            merge_attention(outs, lses)
