"""Version counters, out-of-memory errors, selective checkpointing, the FLOP counter and CUDA contexts."""

import functools
import threading

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import flash_attn
import flash_attn_2_cuda
from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache, v3
from tests.api.common import DTYPE, HEAD_DIM, assert_same, dense, indices, noise, ragged, require, with_gradients
from tests.support.memory import full_gpu

ops = torch.ops.flash_attn
SCORES = 0.0, 0.1, False, -1, -1, 0.0  # Upstream's run of arguments from dropout_p to softcap.


def writers(backend):
    """name: (the tensor that a call overwrites, the call)"""
    q, k, v = dense(backend, 1, grad=False)
    out, lse = ops.fwd(q, k, v)
    new, cu, table = k[:, :1].clone(), indices(backend, [0, 1]), indices(backend, [[0]])
    paging = cu, 1, cu[1:], 1, None, False, None, table, 0.0, None, None, None
    dq, rest = torch.zeros_like(q), (*SCORES, False, None, None)
    return {
        "k_cache": (k, lambda: flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=3)),
        "v_cache": (v, lambda: v3.flash_attn_with_kvcache(q, k, v, new, new, cache_seqlens=3)),
        "unified_out": (out, lambda: flash_attn.unified_attention(q[0], k, v, out[0], *paging)),
        "extension_out": (out, lambda: flash_attn_2_cuda.fwd(q, k, v, out, None, *SCORES, False, None)),
        "extension_dq": (dq, lambda: flash_attn_2_cuda.bwd(out, q, k, v, out, lse, dq, None, None, None, *rest)),
        "op_dq": (dq, lambda: ops._flash_attn_backward(out, q, k, v, out, lse, dq, None, None, *SCORES, None, False)),
        "v3_out": (out, lambda: v3._fwd(q, k, v, out=out)),
    }


@pytest.mark.parametrize(
    "name", ["k_cache", "v_cache", "unified_out", "extension_out", "extension_dq", "op_dq", "v3_out"]
)
def test_autograd_learns_of_every_write(backend, name):
    require(backend, seqlen_q=1)
    written, write = writers(backend)[name]
    loss = (written * torch.ones_like(written, requires_grad=True)).sum()
    write()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_reading_a_cache_or_failing_to_append_is_no_write(backend):
    require(backend, backward=False, seqlen_q=1)
    q, k, v = dense(backend, 1, grad=False)
    flash_attn_with_kvcache(q, k, v, cache_seqlens=3)
    with pytest.raises(RuntimeError, match="k has shape"):
        flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=3)
    assert k._version == v._version == 0
    with torch.inference_mode():
        caches = k.clone(), v.clone()
        flash_attn_with_kvcache(q, *caches, k[:, :1], v[:, :1], cache_seqlens=3)
    assert_same([caches[0][:, 3]], [k[:, 0]])


@pytest.mark.native
def test_running_out_of_memory_raises_torchs_own_error(backend):
    require(backend)
    x = noise(backend, 1, 1, 1, grad=False)
    huge, lse = x.expand(1 << 20, 1 << 22, 1, -1), x.float()[..., 0].expand(1 << 20, 1, 1 << 22)
    short = huge[:, :1]
    calls = [
        lambda: flash_attn_func(huge, short, short),
        lambda: flash_attn_func(huge.detach().requires_grad_(), short, short),
        lambda: ops.fwd(huge, short, short),
        lambda: flash_attn_with_kvcache(huge, short, short),
        torch.inference_mode()(lambda: ops.fwd(huge, short, short)),
        lambda: torch.compile(flash_attn_func, backend="aot_eager", fullgraph=True)(huge, short, short),
        lambda: torch.compile(flash_attn_with_kvcache, backend="aot_eager", fullgraph=True)(huge, short, short),
    ]
    if backend.is_gpu:  # Torch's own allocations, here the gradients, raise that error only on a GPU.
        calls.append(lambda: ops.bwd(huge, huge, short, short, huge, lse))
    for call in calls:
        with pytest.raises(torch.OutOfMemoryError, match="out of memory") as caught:
            call()
        assert "frame #" not in str(caught.value)


@pytest.mark.gpu
def test_a_backward_pass_whose_workspace_does_not_fit_raises_it_too(backend):
    require(backend)
    q, k, v = (noise(backend, 1, length, 16) for length in (1 << 17, 128, 128))
    out = flash_attn_func(q, k, v)
    # There is room for dq, but not for its fp32 accumulator.
    with full_gpu(q, spare=1), pytest.raises(torch.OutOfMemoryError, match="flash_attn: CUDA out of memory"):
        out.backward(out.detach())


class ForwardCounter(TorchDispatchMode):
    """Lies below a checkpoint's own modes, and so sees only the calls that run."""

    passes = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        self.passes += op is ops.fwd.default
        return op(*arguments, **keywords or {})


@pytest.mark.native
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("saved", "varlen", "passes"),
    [
        ("_flash_attn_forward", False, 1),
        ("_flash_attn_varlen_forward", True, 1),
        ("fwd", False, 1),
        ("_flash_attn_varlen_forward", False, 2),
    ],
)
def test_a_checkpointing_policy_saves_attention_under_any_of_its_names(backend, saved, varlen, passes, compiled):
    require(backend, varlen=varlen, deterministic=True)
    *inputs, cu = ragged(backend) if varlen else (*dense(backend), None)
    wanted = getattr(ops, saved).default

    def policy(context, op, *arguments, **keywords):
        return CheckpointPolicy.MUST_SAVE if op == wanted else CheckpointPolicy.PREFER_RECOMPUTE

    def layer(q, k, v):
        attend, batch = (flash_attn_varlen_func, (cu, cu, 40, 40)) if varlen else (flash_attn_func, ())
        return attend(q * 2, k, v, *batch, deterministic=True).sin()

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def checkpointed(*tensors):
        return checkpoint(layer, *tensors, use_reentrant=False, context_fn=contexts)

    torch.compiler.reset()
    step = torch.compile(checkpointed, fullgraph=True, backend="aot_eager") if compiled else checkpointed
    assert_same(with_gradients(step, *inputs), with_gradients(layer, *inputs))
    with ForwardCounter() as counter:
        with_gradients(step, *inputs)
    assert counter.passes == passes


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        out = function(*inputs)
        if out.requires_grad:
            out.sum().backward()
    return counter.get_total_flops()


def test_flops_are_counted_as_for_pytorchs_attention(backend):
    require(backend)
    require(backend, varlen=True)
    inputs = dense(backend)
    forward = 2 * 2 * 4 * 40 * 56 * 2 * HEAD_DIM
    with sdpa_kernel(SDPBackend.MATH):
        sdpa = functools.partial(F.scaled_dot_product_attention, enable_gqa=True)
        assert flops(sdpa, *[x.detach().transpose(1, 2) for x in inputs]) == forward
    assert flops(flash_attn_func, *inputs) == flops(lambda *x: ops.fwd(*x, causal=True)[0], *inputs) == 3.5 * forward
    assert flops(lambda *x: ops._flash_attn_forward(*x, *SCORES, None, False)[0].detach(), *inputs) == forward

    *tokens, cu = ragged(backend, (17, 0, 40), grad=False)
    per_score = 2 * 4 * 2 * HEAD_DIM
    assert flops(flash_attn_varlen_func, *tokens, cu, cu, 40, 40) == per_score * (17 * 17 + 40 * 40)
    with FakeTensorMode() as mode:
        fakes = [mode.from_tensor(x) for x in (*tokens, cu, cu)]
        assert flops(flash_attn_varlen_func, *fakes, 40, 40) == per_score * 3 * 40 * 40

    require(backend, backward=False, seqlen_q=1)
    q, k, v = dense(backend, 1, grad=False)
    appended = k[:, :1], v[:, :1], None, None, indices(backend, [3, 20])
    assert flops(flash_attn_with_kvcache, q, k, v, *appended) == per_score * (4 + 21)


def test_a_checkpoint_may_be_recomputed_under_a_mode_that_its_forward_pass_lacked(backend):
    require(backend, deterministic=True)
    inputs, attend = dense(backend), functools.partial(flash_attn_func, deterministic=True)
    loss = checkpoint(lambda *tensors: attend(*tensors).sin(), *inputs, use_reentrant=False).sum()
    with FlopCounterMode(display=False):
        actual = torch.autograd.grad(loss, inputs)
    assert_same(actual, torch.autograd.grad(attend(*inputs).sin().sum(), inputs))


@pytest.mark.gpu
def test_a_new_thread_needs_no_context_of_its_own(backend):
    require(backend, backward=False)
    inputs, results = dense(backend, 200, 200, grad=False), []
    expected = flash_attn_func(*inputs)
    flash_attn_func(*inputs)  # Leaves blocks in the allocator, so that the thread's first use of CUDA is the launch.
    thread = threading.Thread(target=lambda: results.append(flash_attn_func(*inputs)))
    thread.start()
    thread.join()
    assert_same(results, [expected])


@pytest.mark.gpu
def test_a_green_context_stays_current(backend):
    require(backend, deterministic=True)
    green_contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not green_contexts.SUPPORTED:
        pytest.skip("this torch has no green contexts")
    inputs = dense(backend, 2000, 2000)
    slow = torch.zeros(4096, 4096, dtype=DTYPE, device=backend.device)

    def attend(q, k, v):
        late_q = q + (slow @ slow @ slow)[0, 0]
        return flash_attn_func(late_q, k, v, causal=True, deterministic=True)

    expected = with_gradients(attend, *inputs)
    torch.cuda.synchronize()
    context = green_contexts.GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    try:
        # Autograd's own thread has the primary context, whose default stream does not wait for this one's.
        with torch.autograd.set_multithreading_enabled(False):
            actual = with_gradients(attend, *inputs)
        torch.cuda.synchronize()
    finally:
        context.pop_context()
    assert_same(actual, expected)
