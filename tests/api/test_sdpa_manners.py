"""Under the switch, scaled_dot_product_attention still gets on with its callers and with the rest of PyTorch."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from tests.api.common import DTYPE, assert_same, dense, require, with_gradients
from tests.api.test_sdpa import active, restore, sdpa  # noqa: F401
from tests.support.memory import full_gpu

pytestmark = pytest.mark.native

aten = torch.ops.aten
GEMM = 2 * (2 * 4 * 40 * 56) * 64  # The FLOPs of one of attention's GEMMs, on dense()'s tensors.


def layouts(shape, device):
    """A tensor in every order of its outer dimensions, with strided channels, as a slice, and expanded."""
    noise = torch.randn(shape).to(device, DTYPE)
    for order in [*((*outer, 3) for outer in itertools.permutations(range(3))), (0, 1, 3, 2)]:
        yield noise.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])
    yield torch.stack([noise.transpose(1, 2)] * 3, 2)[:, :, 0].transpose(1, 2)
    yield noise[:1].expand(shape)


@pytest.mark.parametrize(
    ("size", "size_v", "keys", "options"),
    [
        (64, 64, 70, {}),
        (128, 64, 70, {}),
        (64, 128, 70, {}),
        (60, 60, 70, {}),
        (64, 64, 70, {"dropout_p": 0.1}),
        (64, 64, 90, {"is_causal": True}),
        (64, 64, 50, {"is_causal": True}),
    ],
)
def test_results_have_pytorchs_strides(backend, size, size_v, keys, options):
    backend.require(dtype=DTYPE, head_dim=size, head_dim_v=size_v, dropout_p=options.get("dropout_p", 0.0))
    k, v = (torch.randn(2, 3, keys, channels).to(backend.device, DTYPE) for channels in (size, size_v))
    queries = list(layouts((2, 3, 70, size), backend.device))
    if size != size_v and backend.is_gpu:
        queries.pop()  # PyTorch's own cuDNN call fails on an expanded q then.
    ours = [F.scaled_dot_product_attention(q, k, v, **options) for q in queries]
    restore()
    for q, actual in zip(queries, ours, strict=True):
        expected = F.scaled_dot_product_attention(q, k, v, **options)
        if "dropout_p" not in options:
            torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)
        # PyTorch's result may be a slice of a padded one. Without the gaps, ours allows every view that it does.
        assert actual.stride() == torch.empty_like(expected).stride(), q.stride()


def test_compiled_results_have_pytorchs_strides_too(backend):
    backend.require(dtype=DTYPE, head_dim=128, head_dim_v=64)
    inputs = [torch.randn(2, 2, 70, size).to(backend.device, DTYPE) for size in (128, 128, 64)]
    compiled = torch.compile(lambda *xs: F.scaled_dot_product_attention(*xs), fullgraph=True, backend="aot_eager")
    actual = compiled(*inputs)
    restore()
    assert actual.stride() == F.scaled_dot_product_attention(*inputs).stride()


def test_the_flop_counter_counts_both_passes(backend):
    require(backend)
    with FlopCounterMode(display=False) as counter:
        with_gradients(sdpa, *dense(backend))
    assert counter.get_total_flops() == 7 * GEMM


def block(*tensors):
    return F.dropout(sdpa(*tensors, dropout_p=0.2), 0.5).sin()


@pytest.mark.parametrize(
    ("saved", "gemms"),
    [
        (aten._scaled_dot_product_flash_attention, 5),
        (aten._scaled_dot_product_cudnn_attention, 5),
        (aten._scaled_dot_product_efficient_attention, 5),
        (aten._scaled_dot_product_flash_attention_for_cpu, 5),
        (torch.ops.flash_attn.fwd, 5),
        (aten.mm, 7),
    ],
)
def test_a_checkpointing_policy_that_names_atens_op_saves_attention(backend, saved, gemms):
    require(backend, dropout_p=0.2)
    inputs, contexts = dense(backend), functools.partial(create_selective_checkpoint_contexts, [saved.default])
    torch.manual_seed(1)
    expected = torch.autograd.grad(block(*inputs).sum(), inputs)
    torch.manual_seed(1)
    loss = checkpoint(block, *inputs, use_reentrant=False, context_fn=contexts).sum()
    with FlopCounterMode(display=False) as counter:
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)
    assert counter.get_total_flops() == gemms * GEMM


def test_such_a_policy_holds_under_compilation(backend):
    require(backend)
    saved = [aten._scaled_dot_product_flash_attention.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(*tensors):
        return checkpoint(lambda *xs: sdpa(*xs).sin(), *tensors, use_reentrant=False, context_fn=contexts).sum()

    loss = step(*dense(backend))
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    assert counter.get_total_flops() == 5 * GEMM


def test_a_backward_pass_outlives_the_switch(backend):
    require(backend, dropout_p=0.2)
    inputs = dense(backend)
    loss = block(*inputs).sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    restore()
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)


def test_inference_mode_autocast_and_batched_gradients(backend):
    require(backend)
    inputs = dense(backend)
    out = sdpa(*inputs)
    with torch.inference_mode(), torch.autocast(backend.device, DTYPE):
        assert_same([sdpa(*(x.float() for x in inputs))], [out.detach()])
    cotangents = torch.randn(2, *out.shape).to(out)
    (batched,) = torch.autograd.grad(out, inputs[0], cotangents, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close(batched[1], torch.autograd.grad(out, inputs[0], cotangents[1])[0])


def test_a_second_derivative_raises(backend):
    require(backend)
    inputs = dense(backend)
    (dq,) = torch.autograd.grad(sdpa(*inputs).sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="not implemented|no double backward"):
        dq.sum().backward()


@pytest.mark.gpu
def test_a_lack_of_memory_raises_pytorchs_error_in_either_pass(backend):
    # Larger than the gaps that earlier tests left in the allocator's segments.
    torch.cuda.empty_cache()
    batch = 4096 + (torch.cuda.memory_reserved() - torch.cuda.memory_allocated()) // (16 * 32 * 64 * 2)
    x = torch.zeros(batch, 16, 32, 64, dtype=DTYPE, device=backend.device, requires_grad=True)
    out = F.scaled_dot_product_attention(x, x, x)
    with full_gpu(x):
        with pytest.raises(torch.OutOfMemoryError):
            F.scaled_dot_product_attention(x, x, x)
        with pytest.raises(torch.OutOfMemoryError):
            torch.autograd.grad(out, x, out)
