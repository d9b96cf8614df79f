"""Checks that need two gloo ranks. test_distributed.py runs this under torchrun."""

import sys
import types

import torch
import torch.distributed as dist
import torch.nn.functional as F

from flash_attn import flash_attn_func, flash_attn_varlen_func
from flash_attn.ops.triton.cross_entropy import cross_entropy_loss
from flash_attn.utils.distributed import all_gather
from tests.support.ranks import leave


def with_gradients(function, inputs, dout):
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, dout)


def check_against_one_process(sharded, whole, shape, share):
    q, k, v, dout = torch.randn(4, *shape, 2, 32).bfloat16()
    expected = with_gradients(whole, (q.float(), k.float(), v.float()), dout.float())
    actual = with_gradients(sharded, [share(x) for x in (q, k, v)], share(dout))
    torch.testing.assert_close([x.float() for x in actual], [share(x) for x in expected], atol=2e-2, rtol=2**-6)


def ring_flash_attn(rank):
    # Its adapter for transformers, which is not used here, does not import under transformers 5.
    unused = types.SimpleNamespace(substitute_hf_flash_attn=None, update_ring_flash_attn_params=None)
    sys.modules["ring_flash_attn.adapters"] = unused
    import ring_flash_attn as ring

    def causal(function, *batch):
        return lambda *inputs: function(*inputs, *batch, causal=True)

    def half(x):
        return x.chunk(2, 1)[rank].contiguous()

    def zigzag(x):
        return torch.cat((x.chunk(4, 1)[rank], x.chunk(4, 1)[3 - rank]), 1)

    def half_of_each(x):
        return torch.cat([sequence.chunk(2)[rank] for sequence in x.split([24, 72])])

    check_against_one_process(ring.ring_flash_attn_func, flash_attn_func, (2, 96), half)
    check_against_one_process(causal(ring.ring_flash_attn_func), causal(flash_attn_func), (2, 96), half)
    check_against_one_process(causal(ring.zigzag_ring_flash_attn_func), causal(flash_attn_func), (2, 96), zigzag)
    cu_seqlens = torch.tensor([0, 24, 96], dtype=torch.int32)
    whole = causal(flash_attn_varlen_func, cu_seqlens, cu_seqlens, 72, 72)
    check_against_one_process(causal(ring.ring_flash_attn_varlen_func, cu_seqlens // 2, 36), whole, (96,), half_of_each)


def collectives(rank):
    logits, labels, weights = torch.randn(6, 10), torch.tensor([0, 4, 5, 9, -100, 7]), torch.randn(6)

    def sharded(share):
        return cross_entropy_loss(share, labels, label_smoothing=0.1, process_group=dist.group.WORLD)[0]

    losses, gradient = with_gradients(
        lambda x: F.cross_entropy(x, labels, label_smoothing=0.1, reduction="none"), [logits], weights
    )
    actual = with_gradients(sharded, [logits.chunk(2, 1)[rank]], weights)
    torch.testing.assert_close(actual, (losses, gradient.chunk(2, 1)[rank]))

    share = logits.chunk(2)[rank]
    actual = with_gradients(lambda x: all_gather(x, dist.group.WORLD), [share], logits * (rank + 1))
    torch.testing.assert_close(actual, (logits, 3 * share))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    for check in (collectives, ring_flash_attn):
        check(dist.get_rank())
        print(f"{check.__name__} agrees", flush=True)
    leave()
