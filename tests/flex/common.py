"""flex_attention by its definition, on whole matrices of scores."""

from pathlib import Path

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.overrides import TorchFunctionMode

from flash_attn import flex_attention
from tests.support import compare

CACHE = Path(__file__).parents[2] / "build" / "test_cache"
DTYPE = torch.bfloat16


def head_dim_for(backend, masked=True, scored=False):
    """The smallest that this build can run."""
    from flash_attn import explain

    query = {
        "dtype": DTYPE,
        "bias_gradient": scored,
        **({"block_mask": True, "partial_blocks": True} if masked else {}),
    }
    for head_dim in (64, 128):
        plans = [explain(backend.arch, head_dim=head_dim, backward=backward, **query) for backward in (False, True)]
        if all(plan and (scored or all(kernel.built for kernel in plan.kernels)) for plan in plans):
            return head_dim
    return backend.require(backward=True, **query) and backend.require(**query) and 128


def inputs_for(backend, len_q=200, len_k=200, batch=2, heads=4, heads_k=2, dtype=DTYPE, size=None, **needs):
    size = size or head_dim_for(backend, **needs)
    shapes = (batch, heads, len_q, size), (batch, heads_k, len_k, size), (batch, heads_k, len_k, size)
    return [torch.randn(shape).to(backend.device, dtype).requires_grad_() for shape in shapes]


def blocks_for(mask_mod, q, k, by_batch=False, by_head=False, size=128):
    batch, heads = q.shape[0] if by_batch else None, q.shape[1] if by_head else None
    return create_block_mask(mask_mod, batch, heads, q.shape[2], k.shape[2], q.device, size)


def causal(batch, head, query, key):
    return query >= key


class IndexByTensors(TorchFunctionMode):
    """Python's indexing would read each scalar index as a number, which vmap cannot give."""

    def __torch_function__(self, function, types, arguments=(), named=None):
        if function is torch.Tensor.__getitem__:
            indices = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
            if all(isinstance(index, torch.Tensor) for index in indices):
                return torch.ops.aten.index(arguments[0], indices)
        if function is torch.nn.functional.logsigmoid:  # torch 2.11 cannot vmap it on a GPU.
            return -torch.nn.functional.softplus(-arguments[0])
        return function(*arguments, **(named or {}))


def everywhere(function, shape, device, *scores):
    """The function at each (batch, head, query, key)."""
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*(0 for _ in scores), *(0 if each == axis else None for each in range(4))))
    with IndexByTensors():
        return function(*scores, *(torch.arange(size, device=device, dtype=torch.int32) for size in shape))


def visible_under(block_mask, shape):
    """As PyTorch's kernels have it: the mask_mod counts only in partial blocks."""
    device = block_mask.kv_indices.device

    def listed(counts, indices):
        blocks = torch.arange(-(-shape[3] // block_mask.BLOCK_SIZE[1]), device=device)
        live = torch.arange(indices.shape[-1], device=device) < counts[..., None]
        found = ((indices[..., None] == blocks) & live[..., None]).any(-2)
        for axis, size in zip((-2, -1), block_mask.BLOCK_SIZE, strict=True):
            found = found.repeat_interleave(size, axis)
        return found[..., : shape[2], : shape[3]]

    visible = listed(block_mask.kv_num_blocks, block_mask.kv_indices) & everywhere(block_mask.mask_mod, shape, device)
    if block_mask.full_kv_indices is not None:
        visible = visible | listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    return visible


def scores_by_definition(q, k, score_mod=None, block_mask=None, scale=None):
    scores = (q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT).to(torch.promote_types(q.dtype, torch.float32))
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = everywhere(score_mod, scores.shape, q.device, scores).to(scores.dtype)
    return scores if block_mask is None else scores.masked_fill(~visible_under(block_mask, scores.shape), -torch.inf)


def by_definition(q, k, v, score_mod=None, block_mask=None, scale=None):
    scores = scores_by_definition(q, k, score_mod, block_mask, scale)
    weights = (scores - scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)).exp()
    # Dividing last, as every flash kernel does, leaves a rounding error in the sum of each row of dS.
    sums = weights.to(v.dtype) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    return (sums / weights.sum(-1, keepdim=True).clamp(min=1)).to(v.dtype)


def ours(q, k, v, score_mod=None, block_mask=None, scale=None):
    return flex_attention(q, k, v, score_mod, block_mask, scale, enable_gqa=True)


def results(attend, inputs, learned=(), **arguments):
    out = attend(*inputs, **arguments)
    if not out.requires_grad:
        return [out]
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(DTYPE).to(out)
    return [out.detach(), *torch.autograd.grad(out, [*inputs, *learned], dout)]


def assert_right(inputs, learned=(), attend=ours, **arguments):
    """The output and every gradient, the learned tensors' too, by the usual rule for errors."""
    __tracebackhide__ = True
    actual = results(attend, inputs, learned, **arguments)
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    exact, plain = (results(by_definition, each, learned, **arguments) for each in (wide, inputs))
    names = ["out", "dq", "dk", "dv", *(f"learned tensor {place}" for place in range(len(learned)))]
    factors = [compare.OUTPUT_FACTOR, *[compare.GRADIENT_FACTOR] * (len(actual) - 1)]
    rows = zip(names, actual, exact, plain, factors, strict=False)
    compare.report(*(compare.accuracy_fault(name, a, e.double(), p, factor) for name, a, e, p, factor in rows))
