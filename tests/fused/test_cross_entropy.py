import pytest
import torch
import torch.nn.functional as F

from flash_attn.losses.cross_entropy import CrossEntropyLoss
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from tests.fused.common import DTYPES, assert_both_passes_match, assert_rounded_from, laid_out, normal

PLAIN, EVERYTHING = (0.0, 1.0, 0.0), (0.1, 0.7, 0.01)


def problem(backend, rows, classes, dtype=torch.bfloat16):
    labels = torch.randint(classes, (rows,), device=backend.device)
    labels[0], labels[1], labels[2::5] = 0, classes - 1, -100
    return normal(backend, rows, classes, dtype=dtype) * 3, labels


def truth(logits, labels, smoothing=0.0, scale=1.0, z_scale=0.0):
    labels = labels.cpu()
    z_losses = z_scale * (logits * scale).logsumexp(1).square() * (labels != -100)
    return F.cross_entropy(logits * scale, labels, label_smoothing=smoothing, reduction="none") + z_losses, z_losses


def check(logits, labels, scales=PLAIN, **options):
    def ours(x):
        return cross_entropy_loss(x, labels, options.pop("precomputed_lse", None), *scales, **options)[0]

    exact = logits.double().cpu()
    assert_both_passes_match(ours, lambda x: truth(x - x.detach() + exact, labels, *scales)[0], [logits])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scales", [PLAIN, EVERYTHING], ids=["plain", "everything"])
@pytest.mark.parametrize(("rows", "classes"), [(70, 2), (37, 64), (9, 331), (5, 2500), (3, 50257)])
def test_both_passes(backend, dtype, scales, rows, classes):
    check(*problem(backend, rows, classes, dtype), scales)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("layout", ["contiguous", "padded", "skewed", "offset", "transposed"])
def test_any_layout(backend, layout, dtype, inplace):
    logits, labels = problem(backend, 11, 77, dtype)
    logits = laid_out(logits, layout)
    check(logits, labels.repeat_interleave(2)[::2], EVERYTHING, inplace_backward=inplace)
    if logits._base is not None and layout != "transposed":
        assert logits._base.isfinite().sum() == logits.numel()


def test_the_gradient_overwrites_the_logits_and_autograd_knows(backend):
    logits, labels = problem(backend, 6, 40)
    logits = logits.requires_grad_().clone()
    loss, other_use = cross_entropy_loss(logits, labels, inplace_backward=True)[0].sum(), logits.square().sum()
    (gradient,) = torch.autograd.grad(loss, logits)
    assert gradient.data_ptr() == logits.data_ptr()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        other_use.backward()


def test_expanded_logits_and_slices_are_not_overwritten(backend):
    logits, labels = problem(backend, 6, 40)
    check(logits[:1].expand(6, 40), labels, inplace_backward=True)

    def in_slices(x):
        pairs = zip(x.chunk(2), labels.chunk(2), strict=True)
        return torch.cat([cross_entropy_loss(*pair, inplace_backward=True)[0] for pair in pairs])

    assert_both_passes_match(in_slices, lambda x: truth(x, labels)[0], [logits])


@pytest.mark.parametrize("scales", [PLAIN, (0.2, 1.0, 0.01), EVERYTHING], ids=str)
def test_a_precomputed_lse(backend, scales):
    logits, labels = problem(backend, 9, 300)
    check(logits, labels, scales, precomputed_lse=logits.float().logsumexp(1))
    given = torch.full((9,), 50.0, device=backend.device)
    assert cross_entropy_loss(logits, labels, given)[0][0] == 50 - logits[0, 0].float()


@pytest.mark.parametrize("masked", [-torch.inf, torch.finfo(torch.float32).min])
def test_masked_classes_huge_logits_and_garbage_in_ignored_rows(backend, masked):
    logits, labels = problem(backend, 4, 9000, torch.float32)
    logits[0, 1:], logits[1, :8500], logits[2], logits[3, 7] = masked, masked, torch.nan, 1e30
    labels[3] = 7
    logits.requires_grad_()
    losses, _ = cross_entropy_loss(logits, labels)
    losses.sum().backward()
    exact = logits.detach().double().cpu().nan_to_num(0, neginf=-1e300).requires_grad_()
    expected = truth(exact, labels)[0]
    assert_rounded_from(losses, expected)
    assert_rounded_from(logits.grad, *torch.autograd.grad(expected.sum(), exact))


def test_nan_in_a_counted_row_shows(backend):
    logits, labels = problem(backend, 3, 100)
    logits[0, 50] = torch.nan
    assert cross_entropy_loss(logits, labels)[0].isnan().tolist() == [True, False, False]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_the_module(backend, reduction):
    logits, labels = problem(backend, 10, 50)
    module = CrossEntropyLoss(-100, reduction, *EVERYTHING, return_z_loss=True)
    for actual, each in zip(
        module(logits, labels.int()), truth(logits.double().cpu(), labels, *EVERYTHING), strict=True
    ):
        assert_rounded_from(actual, {"mean": each.sum() / 8, "sum": each.sum(), "none": each}[reduction])


def test_ignore_index_may_be_a_class_and_rows_may_be_none(backend):
    logits, labels = normal(backend, 3, 5), torch.tensor([2, 1, 2], device=backend.device)
    assert (cross_entropy_loss(logits, labels, ignore_index=2)[0] == 0).tolist() == [True, False, True]
    check(logits[:0], labels[:0])


@pytest.mark.parametrize("label", [5, -1, 1 << 32])
def test_a_label_that_is_no_class(backend, label):
    logits, labels = normal(backend, 2, 5).requires_grad_(), torch.tensor([1, label], device=backend.device)
    if backend.is_gpu or backend.emulated:
        losses, _ = cross_entropy_loss(logits, labels)
        losses.sum().backward()
        assert losses.isnan().tolist() == logits.grad.isnan().all(1).tolist() == [False, True]
    else:
        with pytest.raises(RuntimeError, match=rf"labels\[1\] is {label}; each label must be a class or ignore_index"):
            cross_entropy_loss(logits, labels)


def test_bad_input_is_named(backend):
    logits, labels = problem(backend, 4, 6)
    for change, message in [
        ({"logits": logits[0]}, r"logits has shape \(6,\)"),
        ({"logits": logits[:, :0]}, r"logits has shape \(4, 0\)"),
        ({"logits": logits.long()}, "logits has dtype int64"),
        ({"labels": labels[1:]}, r"labels has shape \(3,\)"),
        ({"labels": labels.float()}, "labels has dtype"),
        ({"precomputed_lse": logits[0]}, r"precomputed_lse has shape \(6,\)"),
        ({"label_smoothing": 1.5}, "label_smoothing is 1.5"),
        ({"logit_scale": torch.nan}, "logit_scale is nan"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            cross_entropy_loss(**{"logits": logits, "labels": labels} | change)
