"""The training functions on DTensors. test_dtensor.py runs this on two gloo ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import flash_attn
from flash_attn import flash_attn_func, v3
from tests.support.ranks import leave


def check(mesh, function, tensors, dims, out_dim, communicates=False):
    """Both passes on tensors that are sharded along `dims` (None: replicated), against one process."""

    def placed(dim):
        return [Replicate() if dim is None else Shard(dim)]

    def passes(run, leaves):
        out = run(*[leaf.requires_grad_() for leaf in leaves])
        return out, *torch.autograd.grad(out, leaves, out.detach())

    expected = passes(function, [x.clone() for x in tensors])
    sharded = [distribute_tensor(x, mesh, placed(dim)) for x, dim in zip(tensors, dims, strict=True)]
    with CommDebugMode() as traffic:
        actual = passes(function, sharded)
    assert list(actual[0].placements) == placed(out_dim)
    assert communicates or traffic.get_total_counts() == 0
    torch.testing.assert_close([x.full_tensor() for x in actual], list(expected), atol=1e-4, rtol=1e-4)


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    q, (k, v), qkv = torch.randn(2, 20, 4, 16), torch.randn(2, 2, 28, 2, 16), torch.randn(2, 20, 3, 4, 16)
    slopes, sink, used = torch.rand(2, 4), torch.randn(4), torch.tensor([9, 28], dtype=torch.int32)
    cu = torch.tensor([0, 7, 20], dtype=torch.int32)

    def attend(q, k, v, sink=None):
        return flash_attn_func(q, k, v, causal=True, alibi_slopes=slopes, seqused_k=used, learnable_sink=sink)

    for dim in (0, 2, None):
        check(mesh, attend, (q, k, v), [dim] * 3, dim)
        check(mesh, attend, (q, k, v, sink), [dim] * 3 + [0 if dim == 2 else None], dim, communicates=dim == 0)
    for shape, dim, mask_dim in (((4, 20, 28), 2, 0), ((4, 20, 28), 0, None), ((2, 1, 1, 28), 0, 0)):
        tensors, dims = (q, k, v, torch.randn(shape)), [dim] * 3 + [mask_dim]
        check(mesh, lambda *x: flash_attn_func(*x[:3], attn_mask=x[3]), tensors, dims, dim, mask_dim is None)
    check(mesh, lambda *x: flash_attn_func(*x, return_attn_probs=True)[1], (q, k, v), [2] * 3, 1)
    check(mesh, lambda *x: v3.flash_attn_func(*x, attention_chunk=8), (q, k, v), [0] * 3, 0)
    check(mesh, flash_attn.flash_attn_qkvpacked_func, [qkv], [3], 2)
    check(mesh, flash_attn.flash_attn_kvpacked_func, (q, qkv[:, :, :2, :2]), [2, 3], 2)
    check(mesh, lambda *x: flash_attn.flash_attn_varlen_func(*x, cu, cu, 13, 13), (q[0], q[1], q[0]), [1] * 3, 1)
    # One KV head serves every rank. Any other placement is gathered first.
    check(mesh, attend, (q, k[:, :, :1], v[:, :, :1]), [2, None, None], 2, communicates=True)
    check(mesh, attend, (q, k, v), [1] * 3, None, communicates=True)
    check(mesh, attend, (q, k, v), [2, 0, None], 2, communicates=True)
    check(mesh, flash_attn_func, (q[:, :, :3], q[:, :, 1:], q[:, :, :3]), [2] * 3, None, communicates=True)

    sharded = [distribute_tensor(x, mesh, [Shard(2)]) for x in (q, k, v)]
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*sharded).full_tensor(), attend(q, k, v))
    with pytest.raises(RuntimeError, match="must all be DTensors"):
        flash_attn_func(sharded[0], k, v)

    # Dropout: shards that hold the same values differ, and replicas agree whatever the ranks' seeds.
    twice = q[:1].expand(2, -1, -1, -1)
    assert not torch.equal(*flash_attn_func(*[distribute_tensor(twice, mesh, [Shard(0)])] * 3, 0.5).full_tensor())
    torch.manual_seed(dist.get_rank())
    own = flash_attn_func(*[distribute_tensor(q, mesh)] * 3, 0.5).to_local()
    assert torch.equal(own, distribute_tensor(own.clone(), mesh).to_local())
    print("DTensors agree")
    leave()


if __name__ == "__main__":
    main()
